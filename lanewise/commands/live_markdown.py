"""Markdown on a terminal, drawn while it is being written."""

import time
from itertools import dropwhile
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.text import Text

# Rich draws nothing for HTML or for a link's definition, so those are left as text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")
_FRAME_S = 0.05
_REST = 10  # times as long as a drawing took, since the round loop shares this interpreter


class _Code(CodeBlock):
    """Without margins or a background, and wrapped only by the terminal, so that it can be copied as it was written."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = Syntax("", self.lexer_name, theme="ansi_dark").highlight(self.text.plain)
        code.rstrip()
        if options.max_width < console.width:  # within a list or a quotation
            yield code
        else:
            yield from code.render(console, end="\n")


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str, style: str) -> None:
        super().__init__("", style=style, hyperlinks=False)  # a link's address is shown, not hidden behind its text
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":
                token.type = "hardbreak"


class LiveMarkdown:
    """Prints each block for good once the next has begun. The last is redrawn, as much of its end as fits."""

    def __init__(self, console: Console) -> None:
        self._console, self._pending, self._style, self._due = console, "", "none", 0.0
        self._live = Live(
            Text("...", "dim"), console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        console.print()
        self._live.start(refresh=True)

    def write(self, text: str, style: str = "none") -> None:
        """Text in another style starts a new block."""
        if not text:
            return
        if style != self._style:
            self._settle(len(self._pending))
        self._pending, self._style = self._pending + text, style
        if (start := time.monotonic()) >= self._due:
            self._settle(self._last_block())
            end = self._lines(self._pending)[-max(1, self._console.height - 2) :]
            # The cursor waits on an empty line, where the echo of a key cannot wrap and shift the drawing.
            self._live.update(SegmentLines([*end, []], new_lines=True), refresh=True)
            self._due = time.monotonic() + max(_FRAME_S, _REST * (time.monotonic() - start))

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
        self._settle(len(self._pending))

    def _last_block(self) -> int:
        """Where it starts. Only whole lines count, since half of one may look like the start of a block."""
        *lines, _ = self._pending.split("\n")
        starts = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
        return sum(len(line) + 1 for line in lines[: max(starts, default=0)])

    def _settle(self, end: int) -> None:
        settled, self._pending = self._pending[:end], self._pending[end:]
        if settled.strip():
            self._live.update("", refresh=True)
            self._console.print(SegmentLines([*self._lines(settled), []], new_lines=True), crop=False)

    def _lines(self, text: str) -> list[list[Segment]]:
        """Without the blank line that Rich puts before a list or a table, and the spaces that it pads lines with."""
        lines = Segment.split_lines(self._console.render(_Markdown(text, self._style)))
        return list(dropwhile(lambda line: not line, map(_unpadded, lines)))


def _unpadded(line: list[Segment]) -> list[Segment]:
    length = cell_len("".join(segment.text for segment in line).rstrip())
    return Segment.adjust_line_length(line, length) if length else []

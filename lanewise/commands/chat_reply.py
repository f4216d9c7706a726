"""A reply in `chat`. A terminal shows its reasoning dimmed and its content as Markdown; a pipe gets it as it is."""

import sys

from rich.console import Console

from lanewise.commands.live_markdown import LiveMarkdown
from lanewise.commands.terminal import Printer, printable
from lanewise.core.messages.request import Update
from lanewise.core.text.chat import Message
from lanewise.core.text.replies.parser import ReplyParser
from lanewise.core.text.replies.parts import Content, Reasoning


class ChatReply(Printer):
    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._reasoning = self._content = ""
        self._screen = LiveMarkdown(Console()) if sys.stdout.isatty() else None

    @property
    def message(self) -> Message:
        return {"role": "assistant", "content": self._content, "reasoning_content": self._reasoning or None}

    def write(self, update: Update) -> None:
        parts = self._parser.feed(update.text) if update.text else []
        if finish := update.finish:
            parts += self._parser.finish(cut=finish.reason == "length" or finish.stop is not None)
        reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
        content = "".join(part.text for part in parts if isinstance(part, Content))
        self._reasoning += reasoning
        self._content += content
        if self._screen:
            self._screen.write(printable(reasoning), "dim")
            self._screen.write(printable(content))
        else:
            super().write(update)

    def close(self) -> None:
        if self._screen:
            self._screen.close()
        else:
            super().close()

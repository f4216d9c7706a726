"""Follows Markdown's code spans and fences, within which the markup of calls is only quoted."""

import re

_PIECES = re.compile(r"`+|~+|\n|[^`~\n]+")
_FENCE = 3  # marks, at the least
_LONGEST_RUN = 16  # of marks that is told from a longer one


class Quotes:
    """Tracks whether text is inside Markdown's code. Give it any pieces, and ask it where a tag comes next."""

    def __init__(self) -> None:
        self._run = ""  # of backticks or tildes, which may still grow
        self._fence = ""
        self._span = ""  # it ends with its line
        self._may_be_fence = False  # the span follows text on its line, and only a word follows it
        self._blank = True

    @property
    def at_line_start(self) -> bool:
        return self._blank and not self._run

    def closer(self, *, after_line: bool) -> str:
        """The marks that would end the quote that is open here, or once this line has ended; empty if none is."""
        self._end_run()
        return self._fence or (self._span if self._may_be_fence or not after_line else "")

    def add(self, text: str) -> None:
        for piece in _PIECES.findall(text):
            if piece[0] != self._run[:1]:
                self._end_run()
            if piece[0] in "`~":
                self._run = (self._run + piece)[:_LONGEST_RUN]
            elif piece == "\n":
                self._fence = self._span if self._may_be_fence else self._fence
                self._span, self._may_be_fence, self._blank = "", False, True
            else:
                self._blank &= piece.isspace()
                self._may_be_fence &= " " not in piece

    def _end_run(self) -> None:
        run, self._run = self._run, ""
        if not run:
            return
        if self._fence:
            self._fence = "" if run.startswith(self._fence) else self._fence
        elif self._span:
            self._span, self._may_be_fence = "" if run == self._span else self._span, False
        elif self._blank and len(run) >= _FENCE:
            self._fence = run
        elif run[0] == "`":
            self._span, self._may_be_fence = run, len(run) >= _FENCE
        self._blank = False

"""Reads text that arrives in pieces as if it were all there. Its methods are generators that yield to wait for more."""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from lanewise.core.text.markup import Marker

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"
_LONGEST_GAP = 64  # of whitespace within markup; with it, nothing is ever looked at from far away
_REREADINGS = 4  # of the text so far; with it, going back keeps the work linear


class Scanner:
    """A cursor in text that is still arriving.

    No answer depends on where the text was cut: a method waits until more text could not change it.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._past: list[str] = []  # what came before `_text`
        self._start = 0  # the position of `_text`
        self._reread = 0
        self.ended = False
        self.cut = False  # it ended before its writer was done

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def may_rewind(self) -> bool:
        """Whether reading ahead and going back is still affordable."""
        return self._reread <= _REREADINGS * (self.position + 1024)

    def add(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
        self._text, self._start, self._at = self._text[self._at :] + text, self.position, 0

    def end(self, *, cut: bool) -> None:
        self.ended, self.cut = True, cut

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        return taken

    def rewind(self, position: int) -> None:
        self._reread += self.position - position
        self._go_back(position)

    def since(self, position: int) -> str:
        """The text taken from that position on."""
        length = self.position - position
        self._go_back(position)
        return self.take(length)

    def peek(self, offset: int = 0) -> Reading[str]:
        """The character so far ahead; empty past the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def common(self, literal: str, offset: int = 0) -> Reading[int]:
        """How many of the literal's characters come next."""
        for count, expected in enumerate(literal):
            if (yield from self.peek(offset + count)) != expected:
                return count
        return len(literal)

    def gap(self, offset: int = 0) -> Reading[int]:
        """The offset past any whitespace."""
        end = offset
        if self._text[self._at + end : self._at + end + 1] not in WHITESPACE:
            return end
        while end < offset + _LONGEST_GAP and (character := (yield from self.peek(end))) and character in WHITESPACE:
            end += 1
        return end

    def match(self, literal: str, offset: int = 0, *, or_end: bool = False) -> Reading[int | None]:
        """The offset past a literal, whatever whitespace stands between its characters. None if it is not there."""
        for expected in "".join(literal.split()):
            if not self._text.startswith(expected, self._at + offset):
                offset = yield from self.gap(offset)
                if (character := (yield from self.peek(offset))) != expected:
                    return offset if or_end and not character else None
            offset += 1
        return offset

    def first_of(self, literals: Iterable[str], offset: int = 0) -> Reading[tuple[str, int] | None]:
        """The first of these that matches, and the offset past it."""
        offset = yield from self.gap(offset)
        character = yield from self.peek(offset)
        for literal in literals:
            if literal[0] == character and (end := (yield from self.match(literal, offset))) is not None:
                return literal, end
        return None

    def ahead(self, stops: re.Pattern[str], offset: int, limit: int) -> Reading[str]:
        """The text up to one of a class of characters, the limit or the end."""
        while True:
            text = self._text[self._at + offset : self._at + offset + limit]
            if found := stops.search(text):
                return text[: found.start()]
            if self.ended or len(text) == limit:
                return text
            yield

    def ends(self, offset: int = 0) -> Reading[bool]:
        """Whether only whitespace is left."""
        return not (yield from self.peek((yield from self.gap(offset))))

    def done(self, offset: int = 0) -> Reading[bool]:
        """Whether only whitespace is left of a text that was not cut."""
        return (yield from self.ends(offset)) and not self.cut

    def skip(self, framing: str) -> Reading[None]:
        """Drop as much of this whitespace as is there."""
        self.take((yield from self.common(framing)))

    def until(self, markers: Sequence[Marker], sink: Sink, tail: str = "") -> Reading[tuple[Marker | None, str]]:
        """Pass text on up to the next marker's tag, or the end. Returns the marker, and its framing that came first.

        `tail` is the framing of the end.
        """
        whole, partial, reach = _patterns(tuple(markers))
        while True:
            found = whole.search(self._text, self._at)
            held = None if self.ended else partial.search(self._text, max(self._at, len(self._text) - reach))
            if found and not (held and held.start() <= found.start()):
                break
            framing = next(size for size in range(len(tail), -1, -1) if self._text.endswith(tail[:size], self._at))
            sink(self.take(min(held.start() if held else len(self._text), len(self._text) - framing) - self._at))
            if self.ended:
                return None, self.take(framing)
            yield
        marker = markers[(found.lastindex or 1) - 1]
        sink(self.take(found.start() - self._at))
        return marker, self.take(len(found[0]) - len(marker.tag))

    def span(self, stops: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Pass text on up to one of a class of characters, which is returned and not taken."""
        while not (found := stops.search(self._text, self._at)):
            sink(self.take(len(self._text)))
            if self.ended:
                return ""
            yield
        sink(self.take(found.start() - self._at))
        return found[0]

    def _go_back(self, position: int) -> None:
        pieces = []
        while self._start > position:
            pieces.append(self._past.pop())
            self._start -= len(pieces[-1])
        if pieces:
            self._text = "".join([*reversed(pieces), self._text])
        self._at = position - self._start


@lru_cache(maxsize=256)
def _patterns(markers: tuple[Marker, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """The patterns for any of the markers, for an end that may grow into one, and the most that they can take."""
    forms = [[marker.before[cut:] + marker.tag for cut in range(len(marker.before) + 1)] for marker in markers]
    whole = "|".join(f"({'|'.join(map(re.escape, texts))})" for texts in forms)
    starts = {text[:length] for texts in forms for text in texts for length in range(1, len(text))}
    partial = "|".join(map(re.escape, sorted(starts)))
    return re.compile(whole or "(?!)"), re.compile(rf"(?:{partial or '(?!)'})\Z"), max(map(len, starts), default=0)

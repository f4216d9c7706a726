"""Finds the end of a tagged argument's value, which is not escaped and so may hold tags of its own.

A value ends at its closing tag, if another argument, another call or the end of the reply comes after the tags there.
Other places only may be its end: a damaged tag, the next argument, closing tags with text after them. All from such a
place on is held back. If the value proves to go on, that is part of it, so a well-formed call keeps what it holds. If
the turn ends first, the value ended there.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lanewise.core.text.replies.call_writer import CallWriter
from lanewise.core.text.replies.calls import Argument, CallSyntax, Closer
from lanewise.core.text.replies.quotes import Quotes
from lanewise.core.text.replies.scanner import Reading, Sink

_LONGEST_RUN = 8  # of closing tags
_LONGEST_REMARK = 512  # of text after what seemed the end of a call; with more, the doubt is settled
_LONGEST_INDENT = 64
_NOT_BLANK = re.compile(r"[^ \t]")


class Ending(Enum):
    """How a tagged value ended."""

    CLOSED = auto()  # by its own tag, which has been taken
    MENDED = auto()  # by something else, which has not
    BROKEN = auto()  # by the end of the reply


class _Next(Enum):
    KEY = auto()
    END = auto()  # of the reply, or another call
    TEXT = auto()


@dataclass
class _Doubt:
    """A place where the value may have ended."""

    position: int
    kept: int  # characters from there on that are still the value's
    depth: int  # of the arguments opened within the value
    key: str  # of the argument that seemed to start there, until its call ends
    sound: Closer | None  # the value's own tag, if the call closes there as it should. Then it takes proof to go on
    remark: int | None = None  # the length of the text that has followed the calls, were they over


class TaggedValue:
    """Reads one value. A model may close it with a tag named for its argument or its tool, which are the `names`.

    A grammar has seen to it that an `exact` value ends at its first closing tag.
    """

    def __init__(
        self, syntax: CallSyntax, writer: CallWriter, names: Sequence[str], form: Argument, sink: Sink, exact: bool
    ) -> None:
        self._syntax, self._scanner, self._writer, self._sink = syntax, syntax.scanner, writer, sink
        self._form, self._names, self._exact = form, names, exact
        self._closer = form.closer
        self._newline = "\n" if "\n" in self._closer.before + self._closer.after else ""  # before the next tag
        self._own_lines = False  # the value starts on a line of its own, so its closing tag should too
        self._quotes = Quotes()
        self._opened: list[bool] = []  # for each argument opened within the value, whether that was in its place
        self._holds_call = False
        self._doubt: _Doubt | None = None

    def read(self) -> Reading[Ending]:
        scanner, initials = self._scanner, self._syntax.initials
        if self._exact:
            return (yield from self._read_exact())
        yield from self._skip_framing()
        stops, beginning = re.compile(f"[{re.escape(initials + self._newline[:1])}]"), scanner.position
        while (yield from scanner.span(stops, self._add)):
            if self._doubt and self._doubt.sound and scanner.position - self._doubt.position > _LONGEST_REMARK:
                return self._end_at(self._doubt)
            start = yield from self._framing()
            end, ending = start, None
            if not (character := (yield from scanner.peek(start))):
                ending = None if scanner.cut else self._suspect()
            elif character in initials:
                placed = bool(start) or not self._own_lines or scanner.position == beginning
                end, ending = yield from self._tag(start, placed)
            if ending:
                return ending
            self._add(scanner.take(end or 1))
        if self._doubt and (self._doubt.sound or not scanner.cut):
            return self._end_at(self._doubt)
        self._go_on()
        return Ending.BROKEN

    def _read_exact(self) -> Reading[Ending]:
        yield from self._scanner.skip(self._form.middle.after)
        if not (yield from self._scanner.until([self._closer], self._sink))[0]:
            return Ending.BROKEN
        self._scanner.take(len(self._closer.tag))
        return Ending.CLOSED

    def _skip_framing(self) -> Reading[None]:
        if not (framing := self._form.middle.after).startswith("\n"):
            yield from self._scanner.skip(framing)
            return
        blanks = len((yield from self._scanner.ahead(_NOT_BLANK, 0, _LONGEST_INDENT)))
        for newline in ("\n", "\r\n"):
            if (yield from self._scanner.common(newline, blanks)) == len(newline):
                self._scanner.take(blanks + len(newline))
                self._newline, self._own_lines = newline, bool(self._closer.before)
                return

    def _framing(self) -> Reading[int]:
        """The length of a line break here, with the next line's indent."""
        if not self._newline or (yield from self._scanner.common(self._newline)) < len(self._newline):
            return 0
        indent = yield from self._scanner.ahead(_NOT_BLANK, len(self._newline), _LONGEST_INDENT)
        return len(self._newline) + len(indent)

    def _tag(self, start: int, placed: bool) -> Reading[tuple[int, Ending | None]]:
        """Weigh what stands at this offset. Returns the offset past it, and how the value ends if it does so here.

        A tag is `placed` if it starts a line, or need not.
        """
        syntax, ending = self._syntax, None
        if (key := (yield from syntax.key(start))) and key.form.closer.tag == self._closer.tag:
            self._after_the_calls()
            framed = not self._own_lines or (yield from self._scanner.gap(key.end)) > key.end
            alike = key.form.opener == self._form.opener and not key.mended
            if placed and framed and alike and self._writer.awaits(key.name) and not self._holds_call:
                ending = None if self._is_quoted(start) else self._suspect(key=key.name)
            self._opened.append(placed)
            return key.end, ending
        if head := (yield from syntax.head(start)):
            self._holds_call = True
            if self._doubt:
                self._doubt.key, self._doubt.remark = "", None
            if placed and head.name in syntax.tools and not self._is_quoted(start):
                ending = self._end_at(self._doubt) if self._doubt and self._doubt.sound else self._suspect()
            return head.end, ending
        if closer := (yield from syntax.closer(start, self._names)):
            self._after_the_calls()
            return (yield from self._closing(closer, start, placed))
        return start + 1, None

    def _closing(self, first: Closer, start: int, placed: bool) -> Reading[tuple[int, Ending | None]]:
        """Weigh a closing tag, by those after it and by what follows them."""
        own, call_closers = self._closer.tag, self._syntax.call_closers
        tags, end = yield from self._run(first)
        follower, key = yield from self._follower(end)
        ends_call = any(tag in call_closers for tag in tags)
        fits = follower is not _Next.TEXT or (ends_call and (placed or own in tags))

        if first.tag != own:
            if own in tags and follower is not _Next.KEY and placed and self._is_out_of_order(tags, follower):
                self._go_on()
                return first.end, Ending.MENDED
            fits = fits and own not in tags and (not key or self._writer.awaits(key))
        elif self._opened:
            if fits or placed or not self._opened[-1]:
                self._opened.pop()
            if own in tags[1:]:
                return first.end, None
            if self._doubt and key and key == self._doubt.key:  # so it had not started before
                return first.end, self._close(start, first)
        elif own in tags[1:] and not placed and (yield from self._scanner.gap(first.end)) > first.end:
            return first.end, None  # the value's last word, and not a doubled tag
        elif follower is not _Next.TEXT:
            return first.end, self._close(start, first)
        elif ends_call and placed and start <= len(self._newline):
            self._go_on()
            return end, self._suspect(kept=0 if self._closer.before else start, sound=first)

        unframed = first.tag not in call_closers and not self._closer.before
        ending = self._suspect(kept=start * unframed) if fits else None
        if self._doubt and not self._doubt.sound and ends_call and len(self._opened) <= self._doubt.depth:
            self._doubt.key = ""
            if follower is _Next.TEXT and len(tags) == 1:
                self._doubt.remark = 0
        return first.end, ending

    def _run(self, first: Closer) -> Reading[tuple[list[str], int]]:
        """The closing tags in a row, and the offset past them."""
        tags, end = [first.tag], first.end
        while len(tags) < _LONGEST_RUN and (closer := (yield from self._syntax.closer(end, self._names))):
            tags.append(closer.tag)
            end = closer.end
        return tags, end

    def _follower(self, offset: int) -> Reading[tuple[_Next, str]]:
        """What comes next, with its name if it is an argument."""
        if (yield from self._scanner.ends(offset)) or (yield from self._syntax.head(offset)):
            return _Next.END, ""
        key = yield from self._syntax.key(offset)
        begun = yield from self._scanner.match(self._form.opener, offset, or_end=True)
        if begun is not None or (key and self._writer.awaits(key.name)):
            return _Next.KEY, key.name if key else ""
        return _Next.TEXT, ""

    def _is_out_of_order(self, tags: list[str], follower: _Next) -> bool:
        """Whether the call is closed before this value, by tags that it needs and that do not come again."""
        closers, later = self._form.call_closers, tags[tags.index(self._closer.tag) :]
        over = not self._scanner.cut and (follower is _Next.END or set(closers) <= set(tags))
        return over and not self._opened and tags[0] in closers and tags[0] not in later

    def _is_quoted(self, start: int) -> bool:
        return bool(self._quotes.closer(after_line=start > 0))

    def _suspect(self, key: str = "", kept: int = 0, sound: Closer | None = None) -> Ending | None:
        """The value may end here. It does, if the reply has been too sloppy to read on and see."""
        if self._doubt:
            return None
        self._doubt = _Doubt(self._scanner.position, kept, len(self._opened), key, sound)
        return None if self._scanner.may_rewind else self._end_at(self._doubt)

    def _end_at(self, doubt: _Doubt) -> Ending:
        self._scanner.rewind(doubt.position)
        self._sink(self._scanner.take(doubt.sound.end if doubt.sound else doubt.kept)[: doubt.kept])
        return Ending.CLOSED if doubt.sound else Ending.MENDED

    def _after_the_calls(self) -> None:
        """Whether the text has gone past the calls.

        No tag but that of a call follows a remark on calls that are over.
        """
        if self._doubt and self._doubt.remark is not None:
            self._go_on()

    def _go_on(self) -> None:
        """What was in doubt is part of the value."""
        if self._doubt:
            self._sink(self._scanner.since(self._doubt.position))
            self._doubt = None

    def _close(self, start: int, closer: Closer) -> Ending:
        self._go_on()
        self._sink(self._scanner.take(closer.end)[: 0 if self._closer.before else start])
        return Ending.CLOSED

    def _add(self, text: str) -> None:
        self._quotes.add(text)
        if not self._doubt:
            self._sink(text)
        elif self._doubt.remark is not None:
            self._doubt.remark += len(text)
            if self._doubt.remark > _LONGEST_REMARK:
                self._go_on()

"""Reads a reply in channels."""

import re
from collections.abc import Callable

from lanewise.core.text.channels import AS_JSON, CHANNEL, END, MESSAGE, START, TO_TOOL
from lanewise.core.text.chat import Chat
from lanewise.core.text.markup import Calls, Marker, Opening
from lanewise.core.text.replies.call_reader import CallReader
from lanewise.core.text.replies.calls import CallSyntax, Head
from lanewise.core.text.replies.parts import Content, Part, Reasoning
from lanewise.core.text.replies.prose import Terms
from lanewise.core.text.replies.scanner import Reading, Scanner

Kind = type[Reasoning | Content]

_MESSAGE, _END = Marker.of(MESSAGE), Marker.of(END)
_HEADER_STARTS = (CHANNEL, MESSAGE, AS_JSON, TO_TOOL.strip())
_RECIPIENT = re.compile(r"to=(?!assistant\b)(?:functions\.)?([^\s<]+)")
_HEADER = re.compile(r"(?:\s|<\|(?:channel|constrain)\|>\w*|to=[^\s<]*)*")


class Channels:
    """Passes each message on as reasoning, content or a call. Text without a header is content."""

    def __init__(self, scanner: Scanner, form: Calls, chat: Chat, terms: Terms, emit: Callable[[Part], object]) -> None:
        self._scanner, self._syntax, self._emit = scanner, CallSyntax(scanner, form, chat.tools), emit
        self._may_call = bool(chat.callable_tools)
        self._constrained = not terms.free and not chat.must_call  # its answer may hold any text, even a tag
        self._said: set[Kind] = set()

    def read(self, opening: Opening) -> Reading[None]:
        if opening.part != "either":
            yield from self._text(Reasoning if opening.part == "reasoning" else Content)
        while (yield from self._scanner.peek()):
            yield from self._message()

    def _message(self) -> Reading[None]:
        scanner, pieces = self._scanner, list[str]()
        start = yield from scanner.match(START, or_end=True)
        scanner.take(start or 0)
        if not (yield from scanner.first_of(_HEADER_STARTS)):
            if not (yield from self._is_cut_in_header()):
                yield from self._text(Content)
            return
        marker, _ = yield from scanner.until([_MESSAGE, _END], pieces.append)
        scanner.take(len(marker.tag) if marker else 0)
        header = "".join(pieces)
        kind = Reasoning if f"{CHANNEL}analysis" in header else Content
        if marker is not _MESSAGE:  # the model went on to its text without the tag
            self._sink(kind)("" if scanner.cut and not marker else _HEADER.sub("", header, count=1))
        elif (recipient := _RECIPIENT.search(header)) and self._may_call:
            yield from CallReader(self._syntax, Head(recipient[1], 0, wrapped=True, in_json=True), self._emit).read()
            scanner.take((yield from scanner.gap()))
            yield from self._text(Content)
        else:
            yield from self._text(kind)

    def _is_cut_in_header(self) -> Reading[bool]:
        """Take the start of a header, if the reply ends with that."""
        for start in _HEADER_STARTS:
            if (end := (yield from self._scanner.match(start, or_end=True))) is not None and self._scanner.cut:
                self._scanner.take(end)
                return True
        return False

    def _text(self, kind: Kind) -> Reading[None]:
        ends = [] if kind is Content and self._constrained else [_END]
        marker, _ = yield from self._scanner.until(ends, self._sink(kind))
        self._scanner.take(len(marker.tag) if marker else 0)

    def _sink(self, kind: Kind) -> Callable[[str], None]:
        """For one message's text, which an empty line parts from an earlier one of its kind."""
        gap = "\n\n" * (kind in self._said)

        def say(text: str) -> None:
            nonlocal gap
            if text:
                self._emit(kind(gap + text))
                self._said.add(kind)
                gap = ""

        return say

"""Reads one tool call, from its head to its closing tags."""

from collections.abc import Callable
from dataclasses import dataclass

from lanewise.core.text.replies.call_writer import CallWriter, RawValue
from lanewise.core.text.replies.calls import FENCE, CallSyntax, Head
from lanewise.core.text.replies.json_arguments import JsonArguments, write_object
from lanewise.core.text.replies.parts import CallArguments, CallStart, Part
from lanewise.core.text.replies.scanner import Reading
from lanewise.core.text.replies.tagged_value import Ending, TaggedValue

_AFTER_JSON = ("}", "]", '"}')
_SEPARATORS = (",", ";")


@dataclass
class Outcome:
    """How a call was written."""

    name: str
    whole: bool = False
    mended: bool = False  # one of its values lacks its closing tag
    closed: bool = False  # by a tag of any spelling
    sealed: bool = False  # by the last tag of its form


class CallReader:
    """Reads one call, and emits its parts. An `exact` call is one that a grammar has shaped."""

    def __init__(self, syntax: CallSyntax, head: Head, emit: Callable[[Part], object], exact: bool = False) -> None:
        self._syntax, self._scanner, self._head, self._emit, self._exact = syntax, syntax.scanner, head, emit, exact
        self._json = JsonArguments(syntax)
        self._outcome = Outcome(head.name)

    def read(self) -> Reading[Outcome]:
        scanner, outcome = self._scanner, self._outcome
        scanner.take(self._head.end)
        if outcome.name:
            outcome.whole = yield from self._arguments(self._start())
        else:
            text, whole = yield from self._json.value()
            outcome.name, end = yield from self._syntax.labels()
            scanner.take(end)
            outcome.whole = whole and bool(outcome.name) and write_object(self._start(), text)
        if outcome.whole:
            self._emit(CallArguments("}"))
            yield from self._close()
        return outcome

    def _start(self) -> CallWriter:
        tool = self._syntax.tools.get(self._outcome.name)
        self._emit(CallStart(self._outcome.name))
        self._emit(CallArguments("{"))
        return CallWriter(tool.parameters if tool else {}, lambda text: self._emit(CallArguments(text)))

    def _arguments(self, writer: CallWriter) -> Reading[bool]:
        """Read the arguments. False if they break off."""
        if self._head.flat:
            return (yield from self._json.members(writer))
        if not (yield from self._syntax.key()) and (self._head.in_json or (yield from self._scanner.match("{"))):
            return (yield from self._json.read(writer))
        return (yield from self._tagged_arguments(writer))

    def _tagged_arguments(self, writer: CallWriter) -> Reading[bool]:
        syntax, scanner, names = self._syntax, self._scanner, [self._outcome.name]
        ending = Ending.CLOSED
        while True:
            if key := (yield from syntax.key()):
                scanner.take(key.end)
                writer.key(key.name)
                value, names = RawValue(writer, key.name, key.form.is_string), [key.name, self._outcome.name]
                ending = yield from TaggedValue(syntax, writer, names, key.form, value.add, self._exact).read()
                value.end(whole=ending is not Ending.BROKEN)
                if ending is Ending.BROKEN:
                    return False
                self._outcome.mended |= ending is Ending.MENDED
            elif ending is Ending.CLOSED and (yield from scanner.first_of(syntax.call_closers)):
                return True
            elif closer := (yield from syntax.closer(0, names)):
                scanner.take(closer.end)
                self._note(closer.tag)
            elif (yield from scanner.ends()):
                return not scanner.cut
            else:
                begun = yield from syntax.key_begins()
                return not begun and not scanner.cut and (self._outcome.closed or bool((yield from syntax.head())))

    def _close(self) -> Reading[None]:
        """Take what is left of the call, in any order and however often."""
        syntax, scanner = self._syntax, self._scanner
        in_json, leftovers = self._head.in_json, _AFTER_JSON + (FENCE,) * self._head.fenced
        while True:
            if in_json and (end := (yield from syntax.labels())[1]):
                scanner.take(end)
            elif not self._outcome.closed and (brace := (yield from scanner.first_of(leftovers))):
                scanner.take(brace[1])
            elif closer := (yield from syntax.closer(0, [self._outcome.name])):
                scanner.take(closer.end)
                self._note(closer.tag)
                in_json = False
            else:
                break
        if (separator := (yield from scanner.first_of(_SEPARATORS))) and (yield from syntax.head(separator[1])):
            scanner.take(separator[1])

    def _note(self, tag: str) -> None:
        self._outcome.closed = True
        self._outcome.sealed |= tag in self._syntax.last_closers

"""Reads tool calls in a family's form, and writes their arguments as JSON while they arrive."""

import json
import re
from collections.abc import Callable, Sequence

from lanewise.core.text.chat import Tool
from lanewise.core.text.markup import Calls, Marker, between_placeholders
from lanewise.core.text.parts import CallArguments, CallStart, Part
from lanewise.core.text.scanner import Reading, Scanner, Sink
from lanewise.core.text.schemas import Typing

LONGEST_NAME = 256  # of a tool or an argument
_LONGEST_SCALAR = 64  # a longer value that may be a string, and is no array or object, is one

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
_IN_VALUE = re.compile(r'["\[\]{},]')


class CallReader:
    def __init__(self, scanner: Scanner, form: Calls, tools: Sequence[Tool], emit: Callable[[Part], object]) -> None:
        self._scanner, self._form, self._emit = scanner, form, emit
        self._tools = {tool.name: tool for tool in tools}
        self._opener, self._after_name, self._closer = between_placeholders(form.call)
        self._block_closer = between_placeholders(form.block)[1]
        # For each form of an argument: what comes before its key, between its key and its value, and after that.
        self._arguments = [between_placeholders(text) for text in (form.argument, form.json_argument) if text]
        self._typing = Typing({})
        self._written = 0  # arguments of this call

    def head(self, opener: str) -> Reading[tuple[str, int] | None]:
        """If a call to a declared tool starts here, its name and the offset of its arguments. Takes nothing."""
        scanner = self._scanner
        if (start := (yield from scanner.match(opener))) is None:
            return None
        tags = [opener for opener, _, _ in self._arguments]
        followers = [*tags, self._closer.split()[0]] if tags else ['{"', "{}"]
        stops = {(self._after_name + follower).strip()[0] for follower in followers}
        name, end = yield from self._word(start, stops)
        if name not in self._tools or (body := (yield from scanner.match(self._after_name, end))) is None:
            return None
        for follower in followers:
            if (yield from scanner.match(follower, body)) is not None:
                return name, body
        return None

    def read(self) -> Reading[bool | None]:
        """Take the calls that start here. Returns whether they were well formed; None if there was none."""
        sound, opener = None, self._form.opener
        while head := (yield from self.head(opener)):
            name, body = head
            self._scanner.take(body)
            self._emit(CallStart(name))
            self._typing, self._written = Typing(self._tools[name].parameters), 0
            self._write("{")
            if not (yield from self._tagged_arguments() if self._arguments else self._json_arguments()):
                return False
            self._write("}")
            sound, opener = (yield from self._close(self._closer)), self._opener
        return sound and (yield from self._close(self._block_closer))

    def _tagged_arguments(self) -> Reading[bool]:
        """False if they break off."""
        while found := (yield from self._tagged_key()):
            key, index = found
            _, middle, closer = self._arguments[index]
            yield from self._scanner.skip(Marker.of(middle).after)
            self._write_key(key)
            told = self._form.json_argument is not None  # whether the value is a string
            value = _RawValue(self._typing, key, self._write, quoted=told and index == 1, text=told and index == 0)
            whole = yield from self._tagged_value(Marker.of(closer), value.add)
            value.end(whole=whole)
            if not whole:
                return False
        return (yield from self._closes())

    def _closes(self, offset: int = 0) -> Reading[bool]:
        """Whether the call's end is next, or as much of it as the reply holds."""
        for tag in self._closer.split():
            if (yield from self._scanner.match(tag, offset, or_end=True)) is not None:
                return True
        return False

    def _tagged_key(self) -> Reading[tuple[str, int] | None]:
        for index, (opener, middle, _) in enumerate(self._arguments):
            if (start := (yield from self._scanner.match(opener))) is not None:
                key, end = yield from self._word(start, {middle.strip()[0]})
                if (value := (yield from self._scanner.match(middle, end))) is not None:
                    self._scanner.take(value)
                    return key, index
        return None

    def _tagged_value(self, closer: Marker, sink: Sink) -> Reading[bool]:
        """A value is not escaped, so its closing tag counts only where more of the call follows."""
        while True:
            marker, framing = yield from self._scanner.until([closer], sink)
            if marker is None:
                return False
            followed = yield from self._closes(len(closer.tag))
            for opener, _, _ in self._arguments:
                followed = (
                    followed or (yield from self._scanner.match(opener, len(closer.tag), or_end=True)) is not None
                )
            tag = self._scanner.take(len(closer.tag))
            if followed:
                return True
            sink(framing + tag)

    def _json_arguments(self) -> Reading[bool]:
        scanner = self._scanner
        yield from self._close("{")
        while (start := (yield from scanner.match('"'))) is not None:
            scanner.take(start - 1)
            spelt: list[str] = []
            if not (yield from self._json_string(spelt.append)):
                self._write(", " * bool(self._written) + "".join(spelt))
                return False
            self._write_key(key := json.loads("".join(spelt)))
            yield from self._close(":")
            scanner.take((yield from scanner.gap()))
            if not (yield from self._json_value(key)):
                return False
            yield from self._close(",")
        return (yield from self._close("}"))

    def _json_value(self, key: str) -> Reading[bool]:
        scanner, schema = self._scanner, self._typing.argument(key)
        if (yield from scanner.peek()) == '"' and "string" in self._typing.types(schema):
            return (yield from self._json_string(self._write))
        spelt: list[str] = []
        depth = 0
        while (stop := (yield from scanner.span(_IN_VALUE, spelt.append))) and (depth or stop not in ",}"):
            if stop == '"':
                yield from self._json_string(spelt.append)
            else:
                depth = max(0, depth + (stop in "[{") - (stop in "]}"))
                spelt.append(scanner.take(1))
        text = "".join(spelt)
        self._write(self._typing.read(text.strip(), schema, quoted=True) if stop else text)
        return bool(stop)

    def _json_string(self, sink: Sink) -> Reading[bool]:
        """Passes a string on with its quotes, and escapes what the model should have."""
        scanner = self._scanner
        sink(scanner.take(1))
        while stop := (yield from scanner.span(_IN_STRING, sink)):
            if stop == '"':
                sink(scanner.take(1))
                return True
            length = (yield from self._escape()) if stop == "\\" else 0
            sink(scanner.take(length) if length else _escaped(scanner.take(1)))
        return False

    def _escape(self) -> Reading[int]:
        """The length of the escape that starts here; 0 if JSON has none such."""
        if (letter := (yield from self._scanner.peek(1))) != "u":
            return 2 if letter and letter in '"\\/bfnrt' else 0
        for offset in range(2, 6):
            if not (digit := (yield from self._scanner.peek(offset))) or digit not in "0123456789abcdefABCDEF":
                return 0
        return 6

    def _word(self, start: int, stops: set[str]) -> Reading[tuple[str, int]]:
        """A name, and the offset past it."""
        word = ""
        while len(word) <= LONGEST_NAME and (character := (yield from self._scanner.peek(start + len(word)))):
            if character in stops:
                break
            word += character
        return word.strip(), start + len(word)

    def _close(self, literal: str) -> Reading[bool]:
        """Take each of a literal's tags that is there. Returns whether all were."""
        whole = True
        for tag in literal.split():
            end = yield from self._scanner.match(tag)
            self._scanner.take(end or 0)
            whole &= end is not None
        return whole

    def _write_key(self, key: str) -> None:
        self._write(f'{", " * bool(self._written)}"{_escaped(key)}": ')
        self._written += 1

    def _write(self, text: str) -> None:
        if text:
            self._emit(CallArguments(text))


class _RawValue:
    """A value whose strings have no quotes. It is passed on as it comes once it can only be a string."""

    def __init__(self, typing: Typing, key: str, write: Sink, *, quoted: bool, text: bool) -> None:
        self._typing, self._schema, self._write, self._quoted = typing, typing.argument(key), write, quoted
        types = typing.types(self._schema)
        self._may_stream = "string" in types and not quoted
        self._brackets = "[" * ("array" in types) + "{" * ("object" in types)
        self._held: list[str] | None = []
        self._length = 0
        if self._may_stream and (text or types == {"string"}):
            self._stream()

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(_escaped(text))
            return
        self._held.append(text)
        self._length += len(text)
        if self._may_stream and self._length > _LONGEST_SCALAR:
            self._may_stream = False
            if "".join(self._held)[:_LONGEST_SCALAR].lstrip()[:1] not in list(self._brackets):
                self._stream()

    def end(self, *, whole: bool) -> None:
        if self._held is None:
            self._write('"' * whole)
        else:
            text = "".join(self._held)
            self._write(self._typing.read(text, self._schema, quoted=self._quoted) if whole else text)

    def _stream(self) -> None:
        self._write('"' + _escaped("".join(self._held or ())))
        self._held = None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()

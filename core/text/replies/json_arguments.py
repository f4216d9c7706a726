"""Reads a call's arguments in JSON, or in what models write for it."""

import json
import re

from lanewise.core.text.markup import Marker
from lanewise.core.text.replies.call_writer import CallWriter, escaped
from lanewise.core.text.replies.calls import LONGEST_NAME, QUOTES, CallSyntax
from lanewise.core.text.replies.scanner import Reading, Sink

_IN_STRING = {quote: re.compile(rf'["{quote}\\}}\x00-\x1f]') for quote in QUOTES}
_IN_VALUE = re.compile(r"""["'\[\]{},<]""")
_NOT_IN_WORD = re.compile(r"\W")
_NOT_IN_BARE_KEY = re.compile(r"[:{}<\n]")
_CLOSING = {"[": "]", "{": "}"}


class JsonArguments:
    """Reads arguments that are written as JSON, and mends what is plainly a slip."""

    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax, self._scanner, self._quote = syntax, syntax.scanner, syntax.form.quote

    def read(self, writer: CallWriter) -> Reading[bool]:
        """An object, a string that holds one, or null. False if it breaks off."""
        scanner = self._scanner
        if brace := (yield from scanner.first_of(('"{"', "{"))):
            needless_quotes = brace[0] != "{"
            if not needless_quotes or (yield from scanner.peek(brace[1])).isalpha():
                scanner.take(brace[1] - needless_quotes)
                return (yield from self.members(writer))
        text, whole = yield from self.value()
        if not whole:
            writer.broken(text)
        return whole and write_object(writer, text)

    def members(self, writer: CallWriter) -> Reading[bool]:
        """The rest of an object, after its opening brace."""
        scanner, comma = self._scanner, None
        while (key := (yield from self._key())) is not None:
            writer.key(key)
            scanner.take((yield from scanner.match(":")) or 0)
            scanner.take((yield from scanner.gap()))
            if not (yield from self._member_value(writer, key)):
                return False
            scanner.take((comma := (yield from scanner.match(","))) or 0)
        if brace := (yield from scanner.first_of(("}", "]"))):
            scanner.take(brace[1])
            return True
        return (yield from self._call_ends()) or (not comma and (yield from scanner.done()))

    def value(self) -> Reading[tuple[str, bool]]:
        """Any value, with its strings and brackets mended, and whether it is whole."""
        scanner, spelt, open_brackets = self._scanner, list[str](), list[str]()
        while stop := (yield from scanner.span(_IN_VALUE, spelt.append)):
            if (yield from self._string_starts()):
                if not (yield from self._string(spelt.append)):
                    return "".join(spelt), False
            elif (stop in ",]}" and not open_brackets) or (stop == "<" and (yield from self._call_ends())):
                break
            elif stop in "]}":
                spelt.append(open_brackets.pop())
                scanner.take(stop == spelt[-1])
            else:
                open_brackets += _CLOSING.get(stop, "")
                spelt.append(scanner.take(1))
                keyed = self._quote and stop in "{," and open_brackets[-1] == "}"
                if keyed and (key := (yield from self._key())) is not None:
                    spelt.append(f'"{escaped(key)}"')
        text = "".join(spelt).strip()
        if stop:
            return text + "".join(reversed(open_brackets)), True
        return text, bool(text) and not open_brackets and not scanner.cut

    def _key(self) -> Reading[str | None]:
        scanner = self._scanner
        start = yield from scanner.gap()
        if (yield from self._string_starts(start)):
            scanner.take(start)
            spelt: list[str] = []
            whole = yield from self._string(spelt.append)
            return str(json.loads("".join(spelt) + '"' * (not whole)))
        word = yield from scanner.ahead(_NOT_IN_BARE_KEY if self._quote else _NOT_IN_WORD, start, LONGEST_NAME)
        if word and (yield from scanner.match(":", start + len(word))):
            scanner.take(start + len(word))
            return word
        return None

    def _member_value(self, writer: CallWriter, key: str) -> Reading[bool]:
        typing = writer.typing
        schema = typing.argument(key)
        if (yield from self._string_starts()) and "string" in typing.types(schema):
            return (yield from self._string(writer.write))
        text, whole = yield from self.value()
        if whole:
            writer.write(typing.read(text, schema, quoted=True))
        else:
            writer.broken(text)
        return whole

    def _string_starts(self, offset: int = 0) -> Reading[bool]:
        if (yield from self._scanner.peek(offset)) in QUOTES:
            return True
        return bool(self._quote) and (yield from self._scanner.common(self._quote, offset)) == len(self._quote)

    def _raw_string(self, sink: Sink) -> Reading[bool]:
        """The rest of one that stands between the form's own quotes, and has no escapes."""
        scanner = self._scanner
        closed, _ = yield from scanner.until([Marker.of(self._quote)], lambda text: sink(escaped(text)))
        if closed:
            scanner.take(len(self._quote))
            sink('"')
        return bool(closed)

    def _string(self, sink: Sink) -> Reading[bool]:
        """Passes a string on in double quotes, and escapes what the model should have."""
        scanner = self._scanner
        quote = scanner.take(1)
        sink('"')
        if quote not in QUOTES:
            scanner.take(len(self._quote) - 1)
            return (yield from self._raw_string(sink))
        while stop := (yield from scanner.span(_IN_STRING[quote], sink)):
            if stop == quote or (stop == "}" and (yield from self._lacks_quote())):
                scanner.take(stop == quote)
                sink('"')
                return True
            if stop == "\\" and quote == "'" == (yield from scanner.peek(1)):
                sink(scanner.take(2)[1])
                continue
            length = (yield from self._escape()) if stop == "\\" else 0
            sink(scanner.take(length) if length else escaped(scanner.take(1)))
        return False

    def _escape(self) -> Reading[int]:
        """The length of the escape that starts here; 0 if JSON has none such."""
        if (letter := (yield from self._scanner.peek(1))) != "u":
            return 2 if letter and letter in '"\\/bfnrt' else 0
        for offset in range(2, 6):
            if not (digit := (yield from self._scanner.peek(offset))) or digit not in "0123456789abcdefABCDEF":
                return 0
        return 6

    def _lacks_quote(self) -> Reading[bool]:
        """Whether the call's two braces are next, and then its closing tag and the end of the turn or another call."""
        scanner = self._scanner
        if (yield from scanner.common("}}")) < 2:
            return False
        if not (closer := (yield from scanner.first_of(self._syntax.last_closers, 2))):
            return False
        return (yield from scanner.done(closer[1])) or bool((yield from self._syntax.head(closer[1])))

    def _call_ends(self) -> Reading[bool]:
        closer = yield from self._syntax.closer()
        return bool(closer and (closer.tag or not self._scanner.cut)) or bool((yield from self._syntax.head()))


def write_object(writer: CallWriter, text: str) -> bool:
    """Write arguments that were read whole. False if they are no object."""
    typing = writer.typing
    if text in ("null", "None", '""'):
        return True
    if not (text := typing.read(text, {"type": "object"}, quoted=True)).startswith("{"):
        writer.write(text)
        return False
    writer.write(typing.read(text, typing.root, quoted=True)[1:-1])
    return True

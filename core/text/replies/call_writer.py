"""Writes a call's arguments as one JSON object, typed by the tool's schema, while they arrive."""

import json
from typing import Any

from lanewise.core.text.chat import Schema
from lanewise.core.text.replies.scanner import Sink
from lanewise.core.text.schemas import Typing

_LONGEST_SCALAR = 64  # a longer value that may be a string, and is no array or object, is one
_CHECKED = {  # the keywords that `Typing` holds a value to
    *("type", "enum", "const", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


class CallWriter:
    """Writes all that stands between the object's braces."""

    def __init__(self, schema: Schema, sink: Sink) -> None:
        self.typing, self._sink = Typing(schema), sink
        self._declared = {
            key
            for branch in self.typing.branches(schema)
            if isinstance(properties := branch.get("properties"), dict)
            for key in properties
        }
        self._given: set[str] = set()

    def awaits(self, key: str) -> bool:
        """Whether an argument of this name is still to come. Any may be, if the schema names none."""
        return key not in self._given and (key in self._declared or not self._declared)

    def key(self, key: str) -> None:
        self.write(f'{", " * bool(self._given)}"{escaped(key)}": ')
        self._given.add(key)

    def write(self, text: str) -> None:
        if text:
            self._sink(text)

    def broken(self, text: str) -> None:
        """A value that broke off. No brace of its own may close the call."""
        self.write(f'"{escaped(text)}' if text.rstrip().endswith("}") else text)


class RawValue:
    """A value whose strings have no quotes. It is passed on as it comes once it can only be a string."""

    def __init__(self, writer: CallWriter, key: str, is_string: bool | None) -> None:
        self._writer, self._schema, self._quoted = writer, writer.typing.argument(key), is_string is False
        types = writer.typing.types(self._schema)
        self._may_stream = "string" in types and not self._quoted
        self._brackets = "[" * ("array" in types) + "{" * ("object" in types)
        self._held: list[str] | None = []
        self._length = 0
        if self._may_stream and (is_string or types == {"string"}):
            self._stream()

    def add(self, text: str) -> None:
        if self._held is None:
            self._writer.write(escaped(text))
            return
        self._held.append(text)
        self._length += len(text)
        if self._may_stream and self._length > _LONGEST_SCALAR:
            self._may_stream = False
            if "".join(self._held)[:_LONGEST_SCALAR].lstrip()[:1] not in list(self._brackets):
                self._stream()

    def end(self, *, whole: bool) -> None:
        if self._held is None:
            self._writer.write('"' * whole)
        elif whole:
            self._writer.write(self._writer.typing.read("".join(self._held), self._schema, quoted=self._quoted))
        else:
            self._writer.broken("".join(self._held))

    def _stream(self) -> None:
        self._writer.write('"' + escaped("".join(self._held or ())))
        self._held = None


class Proof(Typing):
    """Tells whether arguments that no grammar has shaped are sure to suit their schema."""

    def _inner(self, node: Schema, parts: bool) -> list[Any]:
        """A node that asks for more than is checked takes no value."""
        asked = node.keys() - _NOTES
        return super()._inner(node, parts) if asked <= _CHECKED or asked in ({"$ref"}, {"anyOf"}) else [False]

    def holds(self, arguments: str) -> bool:
        return bool(self._fits([json.loads(arguments)], self.root, cast=False))


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()

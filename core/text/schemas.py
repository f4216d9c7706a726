"""What a JSON Schema says of a value's type, for arguments that a model writes without one."""

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Schema

MAX_DEPTH = 64  # of a schema's objects and arrays
MAX_KEYS = 1000  # of one object
MAX_BYTES = 1 << 18  # of one schema, as JSON

TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
    "string": (str,),
}

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")  # with the leading zeros that JSON forbids
_PYTHON = {"True": True, "False": False, "None": None}  # as templates print them
_LONGEST_LITERAL = 1 << 16  # Python's parser takes hundreds of bytes for each character
_BOUNDS: dict[str, tuple[tuple[type, ...], Callable[[Any, Any], bool]]] = {
    "minimum": ((int, float), operator.ge),
    "maximum": ((int, float), operator.le),
    "exclusiveMinimum": ((int, float), operator.gt),
    "exclusiveMaximum": ((int, float), operator.lt),
    "minItems": ((list,), lambda value, bound: len(value) >= bound),
    "maxItems": ((list,), lambda value, bound: len(value) <= bound),
}
_LISTED = ("type", "enum", "required", "patternProperties")  # keywords that are read from end to end
_READ = (*_LISTED, "const", "nullable", "properties", "additionalProperties", "prefixItems", "items", *_BOUNDS)
_STEPS = 200_000  # for one value: alternatives within alternatives multiply


def check_schema(field: str, subject: str, schema: object) -> None:
    if not isinstance(schema, Mapping):
        raise RequestError(field, f"{subject} must be a JSON Schema object")
    for depth, level in enumerate(_levels(schema)):
        if depth == MAX_DEPTH:
            raise RequestError(field, f"{subject} is nested more than {MAX_DEPTH} deep")
        if any(isinstance(node, Mapping) and len(node) > MAX_KEYS for node in level):
            raise RequestError(field, f"{subject} holds an object with more than {MAX_KEYS:,} keys")
    try:
        size = len(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise RequestError(field, f"{subject} is not JSON: {error}") from None
    if size > MAX_BYTES:
        raise RequestError(field, f"{subject} has {size:,} bytes, and the limit is {MAX_BYTES:,}")


def _levels(value: object) -> Iterator[list[Any]]:
    """Its objects and arrays at each depth."""
    inner: Iterable[Any] = [value]
    while level := [item for item in inner if isinstance(item, Mapping | list | tuple)]:
        yield level
        inner = [item for node in level for item in (node.values() if isinstance(node, Mapping) else node)]


class Typing:
    """Reads values by the parts of one schema. It is lenient: whatever it cannot follow allows any value."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps = 0

    def argument(self, key: str) -> Any:
        """The schema of one of the root's properties."""
        named = [branch for branch in self.branches(self.root, parts=True) if key in _table(branch, "properties")]
        return {"anyOf": [_member(branch, key) or {} for branch in named or self.branches(self.root)]}

    def types(self, schema: Any) -> set[str]:
        return {name for branch in self.branches(schema) for name in own_types(branch)} or set(TYPES)

    def branches(self, schema: Any, *, parts: bool = False) -> list[Schema]:
        """The alternatives that a schema offers, with references followed. `parts` lists those of an `allOf` too."""
        found: list[Schema] = []
        waiting: list[tuple[Any, Schema]] = [(schema, {})]  # each with the keywords around it
        seen, limit = set(), self._steps + _STEPS
        while waiting:
            if self._steps > limit:
                return [{}]
            node, outer = waiting.pop()
            self._steps += 1
            if node is False or id(node) in seen:
                continue
            if not isinstance(node, Mapping):
                node = {}
            elif node:
                seen.add(id(node))
            inner = self._inner(node, parts)
            merged = {**outer, **{key: node[key] for key in _READ if key in node}}
            if inner:
                waiting += [(option, merged) for option in reversed(inner)]
            else:
                found.append(merged)
                self._steps += sum(len(merged[key]) for key in _LISTED if isinstance(merged.get(key), list | Mapping))
        return found

    def read(self, text: str, schema: Any, *, quoted: bool) -> str:
        """An argument as JSON. In `text` a string stands as it is, or in quotes if `quoted`."""
        self._steps = 0
        readings = list(_readings(text))
        exact = readings if quoted else [*(value for value in readings if not isinstance(value, str)), text]
        with suppress(RecursionError):
            if fits := self._fits(exact, schema, cast=False) or self._fits(readings or [text], schema, cast=True):
                return _spelt(fits[0], text)
        return _spelt(readings[0] if readings and (quoted or "string" not in self.types(schema)) else text, text)

    def _fits(self, values: list[Any], schema: Any, *, cast: bool) -> list[Any]:
        """The first of the values that the schema takes, if any, converted where `cast` allows."""
        for value in values:
            for branch in self.branches(schema) if self._steps < _STEPS else ():
                for option in (value, *(_conversions(value) if cast else ())):
                    if _admits(branch, option) and (fitted := self._within(option, branch, cast=cast)):
                        return fitted
        return []

    def _within(self, value: Any, branch: Schema, *, cast: bool) -> list[Any]:
        if not isinstance(value, dict | list):
            return [value]
        items = {}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            schema = _member(branch, key)
            fitted = self._fits([item], schema, cast=False) or (cast and self._fits([item], schema, cast=True))
            if not fitted and not cast:
                return []
            items[key] = fitted[0] if fitted else item
        return [items if isinstance(value, dict) else list(items.values())]

    def _inner(self, node: Schema, parts: bool) -> list[Any]:
        if isinstance(reference := node.get("$ref"), str):
            return [pointed_at(self.root, reference[1:]) if reference.startswith("#") else None]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(options := node.get(keyword), list):
                if keyword != "allOf" or len(options) == 1:
                    return options
                if parts:
                    return [{}, *options]  # the first is the node's own keywords
        return []


def pointed_at(root: Any, pointer: str) -> Any:
    """What a JSON Pointer, the part of a reference after its `#`, leads to; None if nothing."""
    start, *steps = unquote(pointer).split("/")
    try:
        for step in steps:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return None if start else root


def own_types(branch: Schema) -> list[str]:
    """The types of a schema that has no alternatives."""
    declared = branch.get("type")
    names = [name for name in TYPES if name in (declared if isinstance(declared, list) else [declared])] or list(TYPES)
    if branch.get("nullable") is True and "null" not in names:  # as OpenAPI has it
        names.insert(0, "null")
    if (values := own_values(branch)) is not None:
        return [name for name in names if any(type(value) in TYPES[name] for value in values)]
    return names


def own_values(branch: Schema) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def _admits(branch: Schema, value: Any) -> bool:
    """Whether a value suits a schema that has no alternatives, leaving aside what it holds."""
    kind = int if type(value) is float and value.is_integer() else type(value)
    if not any(kind in TYPES[name] for name in own_types(branch)):
        return False
    if (values := own_values(branch)) is not None and value not in values:
        return False
    if kind is dict and isinstance(required := branch.get("required"), list):
        return all(key in value for key in required if isinstance(key, str))
    return all(
        holds(value, branch[keyword])
        for keyword, (kinds, holds) in _BOUNDS.items()
        if kind in kinds and type(branch.get(keyword)) in (int, float)
    )


def _member(branch: Schema, key: str | int) -> Any:
    if isinstance(key, str):
        others = branch.get("additionalProperties")
        if patterns := _table(branch, "patternProperties"):  # which are not run here, as nothing would bound that
            others = {"anyOf": [*patterns.values(), others or False]}
        return _table(branch, "properties").get(key, others)
    leading = branch.get("prefixItems")
    return leading[key] if isinstance(leading, list) and key < len(leading) else branch.get("items")


def _table(branch: Schema, keyword: str) -> Mapping[str, Any]:
    return table if isinstance(table := branch.get(keyword), Mapping) else {}


def _conversions(value: Any) -> Iterator[Any]:
    if isinstance(value, str):
        yield from [int(value)] if _INTEGER.fullmatch(value) else _readings(value)
    elif type(value) in (int, float, bool):
        yield json.dumps(value)


def _readings(text: str) -> Iterator[Any]:
    """What the text means as JSON, or failing that in Python; nothing if it is neither, or is nested too deeply."""
    text = text.strip()
    try:
        try:
            value = _loads(text)
        except ValueError:
            value = _python(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return
    if sum(1 for _ in _levels(value)) <= MAX_DEPTH:
        yield value


def _number(kind: Callable[[str], object], text: str) -> object:
    """One that no double holds stays text: clients could neither read it as a number nor send it back as one."""
    return kind(text) if math.isfinite(float(text)) else text


_loads = json.JSONDecoder(
    parse_int=partial(_number, int),
    parse_float=partial(_number, float),
    parse_constant=int,  # NaN and Infinity are no JSON, and no int
    strict=False,
).decode


def _python(text: str) -> Any:
    if text in _PYTHON:
        return _PYTHON[text]
    if not text.startswith(("[", "{")) or len(text) > _LONGEST_LITERAL:
        raise ValueError(text)
    return _loads(json.dumps(ast.literal_eval(text), allow_nan=False))


def _spelt(value: Any, text: str) -> str:
    """The model's own spelling if it is JSON for this value, which keeps every digit of a number."""
    spelt = json.dumps(value, ensure_ascii=False)
    with suppress(ValueError, RecursionError):
        if json.dumps(json.loads(text, parse_constant=int), ensure_ascii=False) == spelt:
            return text.strip()
    return spelt.encode(errors="backslashreplace").decode()  # half a surrogate pair goes back to being an escape

"""A JSON Schema as plain alternatives: references followed, and `allOf`, `anyOf`, `oneOf` and lists of types spread."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import urldefrag, urljoin, urlsplit

from lanewise.core.text.chat import Schema
from lanewise.core.text.grammars.lark import Unsupported
from lanewise.core.text.grammars.numerals import Bound
from lanewise.core.text.schemas import TYPES, own_values, pointed_at

Schemas = tuple[Any, ...]  # that all hold for one value

_UNSUPPORTED = (
    *("$dynamicRef", "$recursiveRef", "contains", "dependencies", "dependentRequired", "dependentSchemas", "if"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_NUMBER = (int, float)
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys([end + of for end in ("min", "max") for of in ("Length", "Items", "Properties")], _NUMBER),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], _NUMBER),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (*_NUMBER, bool)),
    "type": (str, list),
}
_SCALAR = {"type": ["null", "boolean", "number", "string"]}


@dataclass(frozen=True, eq=False)
class Shape:
    """The values of one type that suit the plain keywords of all its nodes."""

    type: str
    nodes: tuple[Schema, ...]
    picks: dict[int, int] = field(default_factory=dict)  # which option it takes of each `oneOf`

    def all(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def count(self, of: str) -> tuple[int, float]:
        """Its least and its most of "Length", "Items" or "Properties"."""
        return int(max([0, *self.all(f"min{of}")])), min([math.inf, *map(int, self.all(f"max{of}"))])

    @cached_property
    def values(self) -> list[Any] | None:
        """The values that its `enum` and `const` leave, if it has any and is no array or object."""
        lists = [*self.all("enum"), *([value] for value in self.all("const"))]
        if not lists or self.type in ("array", "object"):
            return None
        first, *others = ({value: None for value in values if _is(value, self.type)} for values in lists)
        return [value for value in first if all(value in other for other in others)]

    @property
    def bounds(self) -> list[Bound]:
        bounds = []
        for node in self.nodes:
            for upper, keyword in ((False, "minimum"), (True, "maximum")):
                exclusive = node.get(f"exclusive{keyword.title()}")  # a flag in OpenAPI, and else a bound of its own
                if keyword in node:
                    bounds.append(Bound(Decimal(repr(node[keyword])), upper, exclusive is True))
                if type(exclusive) in _NUMBER:
                    bounds.append(Bound(Decimal(repr(exclusive)), upper, True))
        return bounds

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.all("required") for key in keys)

    @property
    def leading(self) -> int:
        """How many items have schemas of their own."""
        return max((len(_items(node)[0]) for node in self.nodes), default=0)

    def item(self, index: int) -> Schemas:
        return tuple(first[index] if index < len(first) else rest for first, rest in map(_items, self.nodes))

    def rivals(self, other: "Shape") -> "Shape | None":
        """What suits both, if they are different options of a `oneOf`."""
        if all(other.picks.get(choice, pick) == pick for choice, pick in self.picks.items()):
            return None
        kinds = {self.type, other.type}
        return (
            Shape(min(kinds), self.nodes + other.nodes) if len(kinds) == 1 or kinds == {"integer", "number"} else None
        )


class Shapes:
    """Reads the parts of one schema."""

    def __init__(self, root: Schema) -> None:
        self.circular = False  # whether a part was found to need itself
        self._named: dict[str, Any] = {"": root}
        self._bases: dict[int, str] = {}
        self._shapes: dict[tuple[int, ...], list[Shape]] = {}
        self._constants: dict[int, Schema] = {}
        self._index(root, "")

    def of(self, schemas: Schemas) -> list[Shape]:
        if (key := identity(schemas)) not in self._shapes:
            ways = self._spread([(schema, ()) for schema in reversed(schemas)], (), {})
            self._shapes[key] = [Shape(kind, nodes, picks) for nodes, picks in ways for kind in _types(nodes)]
        return self._shapes[key]

    def _spread(
        self, waiting: list[tuple[Any, tuple[int, ...]]], nodes: tuple[Schema, ...], picks: dict[int, int]
    ) -> Iterator[tuple[tuple[Schema, ...], dict[int, int]]]:
        """Each way to pick among alternatives. What waits is a schema or a choice, with the nodes that led to it."""
        while waiting:
            node, path = waiting.pop()
            if isinstance(node, _Choice):
                for pick, option in enumerate(node.options):
                    picked = picks | {id(node.options): pick} if node.exclusive else picks
                    yield from self._spread([*waiting, (option, path)], nodes, picked)
                return
            self.circular |= id(node) in path
            if id(node) in path or _is_false(node):
                return
            if node is not True and not any(node is other for other in nodes):
                nodes += (node,)
                waiting += [(part, (*path, id(node))) for part in reversed(self._parts(node))]
        yield nodes, picks

    def _parts(self, node: Schema) -> list[Any]:
        parts = [*([self._target(node)] if "$ref" in node else []), *node.get("allOf", ())]
        parts += [_Choice(node[keyword], keyword == "oneOf") for keyword in ("anyOf", "oneOf") if keyword in node]
        if (values := own_values(node)) is not None:
            exact = [self._constant(value) for value in values if isinstance(value, dict | list)]
            parts.append(_Choice([_SCALAR, *exact], False))
        return parts

    def _constant(self, value: dict[str, Any] | list[Any]) -> Schema:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            schema = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        else:
            members = {key: {"const": item} for key, item in value.items()}
            schema = {"type": "object", "properties": members, "required": [*value], "additionalProperties": False}
        return self._constants.setdefault(id(value), schema)

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(name := node.get("$id"), str):
                self._named[(named := _joined(base, name)).removesuffix("#")] = node
                base = urldefrag(named).url
            if isinstance(anchor := node.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = node
            self._bases[id(node)] = base
        for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            self._index(inner, base)

    def _target(self, node: Schema) -> Any:
        reference, base = node["$ref"], self._bases[id(node)]
        address = base + reference if reference.startswith("#") else _joined(base, reference)
        document, _, pointer = address.partition("#")
        if (target := self._named.get(address, pointed_at(self._named.get(document), pointer))) is None:
            raise Unsupported(f"the reference {reference:.80} leads to nothing in the schema")
        return target


@dataclass(frozen=True)
class _Choice:
    options: list[Any]
    exclusive: bool


def identity(schemas: Schemas) -> tuple[int, ...]:
    return tuple(dict.fromkeys(id(schema) for schema in schemas if schema is not True))


def _joined(base: str, address: str) -> str:
    try:
        urlsplit(joined := urljoin(base, address))  # without a base, nothing has parsed it yet
    except ValueError:
        raise Unsupported(f"{address!r:.80} is no address for $id or $ref") from None
    return joined


def _is_false(node: Any) -> bool:
    """Whether a schema bars every value outright. One with a keyword that cannot be enforced is refused."""
    if isinstance(node, bool):
        return not node
    if not isinstance(node, dict):
        raise Unsupported(f"{node!r:.40} stands where a schema should")
    for keyword, value in node.items():
        if keyword in _KINDS and type(value) not in _KINDS[keyword]:
            raise Unsupported(f"{keyword} has a value of the wrong type")
        if keyword in _UNSUPPORTED or (
            keyword in ("not", "uniqueItems") and value and (keyword, value) != ("not", True)
        ):
            raise Unsupported(f"{keyword} is not supported")
    if not all(isinstance(key, str) for key in node.get("required", ())):
        raise Unsupported("required has a value of the wrong type")
    return node.get("not", False) is not False


def _types(nodes: Iterable[Schema]) -> list[str]:
    kinds = set(TYPES)
    for node in nodes:
        if "type" in node:
            names = node["type"] if isinstance(node["type"], list) else [node["type"]]
            if unknown := [name for name in names if not isinstance(name, str) or name not in TYPES]:
                raise Unsupported(f"there is no type {unknown[0]!r:.40}")
            kinds &= {*names, *["integer"] * ("number" in names), *["null"] * (node.get("nullable") is True)}
    return [kind for kind in TYPES if kind in kinds and (kind != "integer" or "number" not in kinds)]


def _is(value: Any, kind: str) -> bool:
    return type(value) in TYPES[kind] or (kind == "integer" and type(value) is float and value.is_integer())


def _items(node: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest, in any draft's keywords."""
    if isinstance(items := node.get("items", True), list):
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", []), items

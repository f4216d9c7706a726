"""The grammar of the JSON values that suit a schema.

llguidance has a compiler for schemas too. It keeps properties to one order, rounds bounds to doubles and has no
look-ahead, all of which bar valid values, so only `multipleOf` is left to it.
"""

import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import combinations

from lanewise.core.text.chat import Schema
from lanewise.core.text.grammars.alphabets import Alphabet, JsonAlphabet
from lanewise.core.text.grammars.formats import FORMATS
from lanewise.core.text.grammars.lark import EMPTY, Rules, Unsupported, literal, repeated
from lanewise.core.text.grammars.members import Members, in_a_row
from lanewise.core.text.grammars.numerals import numbers_within
from lanewise.core.text.grammars.regexes import matching
from lanewise.core.text.grammars.shapes import Schemas, Shape, Shapes, identity

# Unbounded whitespace lets a model that has nothing to say fill its whole reply with it.
_INDENT = r"[ \t\n]{0,40}"
_CHARACTER = (  # in any of its spellings
    r'/(?u:[^"\\\x00-\x1f])|\\["\\\/bfnrt]|\\u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})/"
)
_QUOTE = literal('"')
_SAFE = 2**53 - 1  # the largest bound that llguidance keeps exact


class Values:
    """Writes the rules for the JSON values that suit the parts of one schema.

    A `document` may be indented, and keeps the schema's order of keys. Arguments have one line, and any order.
    """

    def __init__(self, rules: Rules, root: Schema, *, document: bool) -> None:
        self._rules, self._shapes, self._ordered = rules, Shapes(root), document
        self._alphabet: Alphabet = JsonAlphabet(rules)
        self._plain = Alphabet(rules)
        self._gap = _INDENT if document else ""
        self._comma, self._colon = (rules.lexeme(f"/{self._gap}{mark}{self._gap or ' ?'}/") for mark in ",:")
        self._names: dict[tuple[int, ...], str] = {}
        self._scalars: dict[Shape, str | None] = {}
        self._possible: set[Shape] = set()
        self._open: set[Shape] = set()

    def whole(self, schemas: Schemas) -> list[Shape]:
        """The shapes of a value that must be there."""
        if shapes := self.shapes(schemas):
            return shapes
        raise Unsupported("it requires itself" if self._shapes.circular else "Unsatisfiable: no value suits it")

    def shapes(self, schemas: Schemas) -> list[Shape]:
        """The shapes that some value has. Any other would lead a reply where it could not end."""
        shapes = [shape for shape in self._shapes.of(schemas) if self._has_value(shape)]
        for one, other in combinations([shape for shape in shapes if shape.picks], 2):
            if (both := one.rivals(other)) and self._has_value(both):
                raise Unsupported("oneOf is supported only where no value suits two of its options")
        return shapes

    def rule(self, schemas: Schemas) -> str:
        if (key := identity(schemas)) not in self._names:
            self._names[key] = self._rules.reserve()
            self._rules.define(self._names[key], *map(self.rule_of, self.whole(schemas)))
        return self._names[key]

    def rule_of(self, shape: Shape) -> str:
        if shape.type == "array":
            return self._bracketed(r"\[", self._items(shape), r"\]")
        if shape.type == "object":
            row = in_a_row(
                self._rules, self.members(shape, self._alphabet, self._member), self._comma, ordered=self._ordered
            )
            return self._bracketed(r"\{", row, r"\}")
        return self._scalar(shape) or EMPTY

    def members(self, shape: Shape, alphabet: Alphabet, write: Callable[[str, Schemas], str | None]) -> Members:
        """The members of an object's shape.

        `write` makes a member's rule from the expression of its keys and from its schemas, if it can be written.
        """
        keys = dict.fromkeys([*(key for table in shape.all("properties") for key in table), *shape.required])
        named = {}
        for key in keys:
            schemas = self._property(shape, key)
            if rule := self._any(schemas) and write(alphabet.text(key), schemas):
                named[key] = rule
            elif key in shape.required:
                raise Unsupported(f"the property {key!r:.40} cannot be written in this model's form")
        others = [write(names, schemas) for names, schemas in self._others(shape, alphabet, list(keys))]
        other = self._rules.rule(*filter(None, others)) if any(others) else None
        return Members([key in shape.required for key in named], [*named.values()], other, *shape.count("Properties"))

    def string_terms(self, shape: Shape, alphabet: Alphabet) -> list[str]:
        """Lexemes that each of a shape's strings matches, leaving its length aside.

        A pattern for the whole string says what its format means: Zod's `time`, for one, has no offset.
        """
        patterns = shape.all("pattern")
        terms = [matching(alphabet, pattern, anywhere=True) for pattern in patterns]
        if not any(pattern.startswith("^") and pattern.endswith("$") for pattern in patterns):
            terms += [matching(alphabet, FORMATS[name]) for name in shape.all("format") if name in FORMATS]
        if shape.values is not None:
            terms.append(self._rules.lexeme(*map(alphabet.text, shape.values)))
        return terms

    def _any(self, schemas: Schemas) -> bool:
        return any(map(self._has_value, self._shapes.of(schemas)))

    def _has_value(self, shape: Shape) -> bool:
        if shape.type not in ("array", "object"):
            return self._scalar(shape) is not None
        self._shapes.circular |= shape in self._open
        if shape not in self._possible and shape not in self._open:
            self._open.add(shape)
            if self._can_fill(shape):
                self._possible.add(shape)
            self._open.remove(shape)
        return shape in self._possible

    def _can_fill(self, shape: Shape) -> bool:
        if shape.type == "array":
            least, most = shape.count("Items")
            return least <= most and all(self._any(shape.item(at)) for at in range(min(least, shape.leading + 1)))
        least, most = shape.count("Properties")
        if max(least, len(shape.required)) > most or not all(
            self._any(self._property(shape, key)) for key in shape.required
        ):
            return False
        keys = list({key: None for table in shape.all("properties") for key in table} | shape.required)
        if least <= len(shape.required) or any(self._others(shape, self._plain, keys)):
            return True
        return least <= sum(self._any(self._property(shape, key)) for key in keys)

    def _property(self, shape: Shape, key: str) -> Schemas:
        def holds(lexeme: str | None) -> bool:
            return lexeme is not None and self._rules.possible(f"{literal(key)} & {lexeme}")

        if shape.all("propertyNames") and not holds(self._keys(shape, self._plain)):
            return (False,)
        patterns = {pattern for pattern in _patterns(shape) if holds(matching(self._plain, pattern, anywhere=True))}
        return _applying(shape, key, patterns)

    def _others(self, shape: Shape, alphabet: Alphabet, named: list[str]) -> Iterator[tuple[str, Schemas]]:
        """The keys that are not named, sorted by the patterns that they match, each sort with its schemas."""
        rules, patterns = self._rules, _patterns(shape)
        if (not patterns and not self._any(_applying(shape, None, set()))) or not (keys := self._keys(shape, alphabet)):
            return
        keys = rules.all_of([keys, f"~{rules.lexeme(*map(alphabet.text, named))}"]) if named else keys
        sorts = [(keys, set[str]())] if not shape.all("propertyNames") or rules.possible(keys) else []
        for pattern in patterns:
            lexeme = matching(alphabet, pattern, anywhere=True)
            halves = [(f"{keys} & {lexeme}", met | {pattern}) for keys, met in sorts]
            halves += [(f"{keys} & ~{lexeme}", met) for keys, met in sorts]
            sorts = [(rules.lexeme(keys), met) for keys, met in halves if rules.possible(keys)]
        yield from ((keys, schemas) for keys, met in sorts if self._any(schemas := _applying(shape, None, met)))

    def _keys(self, shape: Shape, alphabet: Alphabet) -> str | None:
        names = [name for name in self.shapes(tuple(shape.all("propertyNames"))) if name.type == "string"]
        return self._rules.lexeme(*(self._string(name, alphabet) for name in names)) if names else None

    def _member(self, keys: str, schemas: Schemas) -> str | None:
        return f"{self._rules.lexeme(f'{_QUOTE} {keys} {_QUOTE}')} {self._colon} {self.rule(schemas)}"

    def _items(self, shape: Shape) -> str:
        least, most = shape.count("Items")
        most = next((at for at in range(shape.leading + 1) if at >= most or not self._any(shape.item(at))), most)
        row, first = "", int(min(most, max(shape.leading, 1)))
        if most > first:
            row = repeated(f"({self._comma} {self.rule(shape.item(first))})", max(least - first, 0), most - first)
        for at in reversed(range(first)):
            row = self._rules.rule(f"{self._comma if at else ''} {self.rule(shape.item(at))} {row}")
            row += "?" * (at >= least)
        return row

    def _bracketed(self, opener: str, row: str, closer: str) -> str:
        return f"/{opener}{self._gap}/ {row} /{self._gap}{closer}/"

    def _scalar(self, shape: Shape) -> str | None:
        """The lexeme of a shape that is no array or object. None if it has no value."""
        if shape not in self._scalars:
            if shape.values == []:
                self._scalars[shape] = None
            elif shape.type == "string":
                self._scalars[shape] = self._quoted(shape)
            elif shape.type in ("null", "boolean"):
                values = shape.values or ([None] if shape.type == "null" else [True, False])
                self._scalars[shape] = self._rules.lexeme(*(literal(json.dumps(value)) for value in values))
            else:
                self._scalars[shape] = self._number(shape)
        return self._scalars[shape]

    def _quoted(self, shape: Shape) -> str | None:
        least, most = shape.count("Length")
        if least > most:
            return None
        terms = self.string_terms(shape, self._alphabet)
        text = self._string(shape, self._alphabet) if terms else repeated(_CHARACTER, least, most)
        plain = not terms or (shape.values and len(terms) == 1 and not least and most == math.inf)
        return self._rules.lexeme(f"{_QUOTE} {text} {_QUOTE}") if plain or self._rules.possible(text) else None

    def _string(self, shape: Shape, alphabet: Alphabet) -> str:
        terms, (least, most) = self.string_terms(shape, alphabet), shape.count("Length")
        counted = [repeated(alphabet.character, least, most)] * (not terms or least > 0 or most < math.inf)
        return self._rules.all_of(terms + counted)

    def _number(self, shape: Shape) -> str | None:
        rules, bounds, whole = self._rules, shape.bounds, shape.type == "integer"
        steps = [Decimal(repr(step)) for step in shape.all("multipleOf")]
        if not all(step > 0 for step in steps):
            raise Unsupported("multipleOf must be above 0")
        if shape.values:
            numbers = {value: Decimal(repr(value)) for value in shape.values}
            spellings = [
                literal(spelling)
                for value, number in numbers.items()
                if all(bound.holds(number) for bound in bounds)
                and not any(Fraction(number) % Fraction(step) for step in steps)
                for spelling in dict.fromkeys([repr(value), *[str(int(value))] * (value == int(value))])
            ]
            return rules.lexeme(*spellings) if spellings else None
        lexeme = numbers_within(rules, bounds, whole=whole)
        if bounds and not rules.possible(lexeme):
            return None
        if not steps:
            return lexeme
        parts = [{"multipleOf": step} for step in shape.all("multipleOf")]
        for bound in bounds:
            keyword = "maximum" if bound.upper else "minimum"
            value = max(-_SAFE, min(float(bound.value), _SAFE))
            parts.append({f"exclusive{keyword.title()}" if bound.exclusive else keyword: value})
        schema = {"type": shape.type, "allOf": parts, "x-guidance": {"whitespace_flexible": False}}
        return rules.rule(f"%json {json.dumps(schema)}")


def _patterns(shape: Shape) -> list[str]:
    return list(dict.fromkeys(pattern for table in shape.all("patternProperties") for pattern in table))


def _applying(shape: Shape, key: str | None, patterns: set[str]) -> Schemas:
    """The schemas of a member that has this key, if that is named anywhere, and that matches just these patterns."""
    schemas = []
    for node in shape.nodes:
        own = [schema for pattern, schema in node.get("patternProperties", {}).items() if pattern in patterns]
        own += [node["properties"][key]] if key in node.get("properties", ()) else []
        schemas += own or [node.get("additionalProperties", True)]
    return tuple(schemas)

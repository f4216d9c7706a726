"""The grammar of a call's arguments, be they one JSON object or a tag each. They come in any order."""

import math

from lanewise.core.text.chat import Schema
from lanewise.core.text.grammars.alphabets import Alphabet
from lanewise.core.text.grammars.lark import ANY, Rules, literal, repeated, without
from lanewise.core.text.grammars.members import in_a_row
from lanewise.core.text.grammars.shapes import Schemas, Shape
from lanewise.core.text.grammars.values import Values
from lanewise.core.text.markup import Calls, Marker, between_placeholders
from lanewise.core.text.replies.calls import LONGEST_NAME

_OBJECT = {"type": "object"}
_COLON = literal(":")
_CHARACTER = "/(?su:.)/"
_PYTHON = {True: '"True"', False: '"False"', None: '"None"'}  # some templates print these, and their models learnt to


def arguments_of(rules: Rules, form: Calls, schema: Schema) -> str:
    values = _Bare(rules, schema, form.quote) if form.quote else Values(rules, schema, document=False)
    if form.argument is None:
        return values.rule((schema, _OBJECT))
    return rules.rule(*map(_Tagged(rules, form, values).arguments, values.whole((schema, _OBJECT))))


class _Bare(Values):
    """JSON with bare keys, and with raw strings between quotes of the model's own."""

    def __init__(self, rules: Rules, root: Schema, quote: str) -> None:
        super().__init__(rules, root, document=False)
        self._alphabet, self._quote = self._plain, quote
        self._key = rules.lexeme(rf"""/[^:{{}}<,"'\x00-\x20\xff][^:{{}}<\x00-\x1f\xff]{{0,{LONGEST_NAME - 1}}}/""")

    def _member(self, keys: str, schemas: Schemas) -> str | None:
        keys = self._rules.all_of([keys, self._key])
        return f"{self._rules.lexeme(f'{keys} {_COLON}')} {self.rule(schemas)}" if self._rules.possible(keys) else None

    def _quoted(self, shape: Shape) -> str | None:
        least, most = shape.count("Length")
        string = _raw_string(self._rules, self, shape, Marker.of(self._quote)) if least <= most else None
        return string and self._rules.rule(f"{literal(self._quote)} {self._rules.shortest(string)}")


class _Tagged:
    def __init__(self, rules: Rules, form: Calls, values: Values) -> None:
        self._rules, self._form, self._values, self._alphabet = rules, form, values, Alphabet(rules)
        stop = between_placeholders(form.argument or "")[1].strip()[0]
        inner, outer = (rf"[^<>\x00-\x{last}\xff\x{ord(stop):x}]" for last in ("1f", "20"))
        self._key = rules.lexeme(f"/{outer}({inner}{{0,{LONGEST_NAME - 2}}}{outer})?/")  # that can stand in a tag

    def arguments(self, shape: Shape) -> str:
        members = self._values.members(shape, self._alphabet, self._argument)
        return in_a_row(self._rules, members, "", ordered=False)

    def _argument(self, keys: str, schemas: Schemas) -> str | None:
        rules, form, shapes = self._rules, self._form, self._values.shapes(schemas)
        keys = rules.all_of([keys, self._key])
        if not rules.possible(keys):
            return None
        start, middle, end = between_placeholders(form.argument or "")
        closer, ways = Marker.of(end), []
        spelt = [_raw_string(rules, self._values, shape, closer) for shape in shapes if shape.type == "string"]
        strings = list(filter(None, spelt))
        if strings:
            value = rules.shortest(" | ".join(f"({string})" for string in strings))
            ways.append(f"{rules.lexeme(f'{literal(start)} {keys} {literal(middle)}')} {value} {literal(closer.after)}")
        # Where only the text tells a string from other values, any text already covers them.
        if form.json_argument or _of_length(0, math.inf, closer) not in strings:
            start, middle, end = between_placeholders(form.json_argument or form.argument or "")
            others = [shape for shape in shapes if shape.type != "string"]
            if spellings := [*map(self._values.rule_of, others), *_python_literals(others)]:
                head = rules.lexeme(f"{literal(start)} {keys} {literal(middle)}")
                ways.append(f"{head} {rules.rule(*spellings)} {literal(end)}")
        return rules.rule(*ways) if ways else None


def _raw_string(rules: Rules, values: Values, shape: Shape, closer: Marker) -> str | None:
    """A shape's strings, without quotes and with their closing tag. None if each would hold that tag."""
    terms, (least, most) = values.string_terms(shape, Alphabet(rules)), shape.count("Length")
    if not terms:
        return _of_length(least, most, closer)
    terms += [_characters(least, most)] * (least > 0 or most < math.inf)
    terms += [without(closer.tag)] * bool(shape.all("pattern") or shape.values)
    text = rules.all_of(terms)
    return f"{text} {literal(closer.before + closer.tag)}" if rules.possible(text) else None


def _of_length(least: int, most: float, closer: Marker) -> str:
    """The lexeme of a tagged string with bounds on its length.

    Keeping the tag out of thousands of counted characters is too much for the lexer, so it is kept out of a string's
    head, where it would come too soon. After that, the first tag ends the lexeme.
    """
    tag, framed, untagged = literal(closer.tag), literal(closer.before + closer.tag), without(closer.tag)
    if not least:
        return f"{_characters(0, most)} ({framed} | {tag})"
    head = least + len(closer.before + closer.tag)
    if most <= head:
        return f"({_characters(least, most)} & {untagged}) {framed}"
    return (
        f"({_characters(least, head)} & {untagged}) {framed}"
        f" | ({_characters(least + len(closer.before), head)} & {untagged}) {tag}"
        f" | ({_characters(head, head)} & {untagged}) {_of_length(0, most - head, closer)}"
    )


def _characters(least: int, most: float) -> str:
    return ANY if not least and most == math.inf else repeated(_CHARACTER, least, most)


def _python_literals(shapes: list[Shape]) -> list[str]:
    allowed: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}
    return [
        _PYTHON[value] for shape in shapes if shape.type in allowed for value in shape.values or allowed[shape.type]
    ]

"""A schema, an expression or a grammar, however it is written, takes just its texts or is refused in one line."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator

from lanewise.core.errors import RequestError
from lanewise.core.text.grammars.lark import Unsupported
from lanewise.core.text.grammars.patterns import pattern_of
from tests.core.text.grammars.test_constraints import TEXTS, random_regex
from tests.core.text.grammars.test_patterns import PATCHES
from tests.core.text.grammars.test_schemas import SCALARS, has_whole_float, random_schema, random_value
from tests.server.bodies import SCHEMA
from tests.support.grammars import Language
from tests.support.mutation import CASES, assert_works_or_refuses, mutated, scrambled

SYNTAX = [*"()[]{}|*+?^$.,-/~#:&<>", "::=", "..", "->", "{2,1}", "{,2}", "(?i)", "(?=", "(?<!", r"\x", r"\u{", r"\p{L}"]
GBNF = 'root ::= (item "," ws?){1,3} | \'"\' # a list\nitem ::= [^\\n\\x41-\\u00e9] | "(" root ")"\nws ::= [ \\t]*'
LARK = 'start: (A | "b".."d" | /x+/i)~1..3 [n]\nA: "\\x41"i\nn: INT{2}\n%import common (INT, WS)\n%ignore WS'
KEYWORDS = ["type", "enum", "const", "anyOf", "allOf", "oneOf", "$ref", "format", "pattern", "multipleOf", "required"]
KEYWORDS += ["minProperties", "maxProperties", "patternProperties", "propertyNames", "items", "string", "integer"]
KEYWORDS += ["date", "$id", "$anchor", "//[", "#/properties/a", "#/required/0"]


def as_tool_grammar(syntax, definition):
    return Language("regex", pattern_of(syntax, definition))


def random_grammar(rng, depth=2):
    """The same language as a regular expression, and as the body of a rule in GBNF and in Lark."""

    def atom():
        if depth and rng.random() < 0.3:
            return [f"({each})" for each in random_grammar(rng, depth - 1)]
        if rng.random() < 0.5:
            return f"(?:{(text := rng.choice(['a', 'b', '1', 'ab']))})", f'"{text}"', f'"{text}"'
        return (members := rng.choice(["[ab]", "[^a]", "[0-9]", "."])), members, f"/{members}/"

    def repeated():
        count = rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}", "{0,1}", "{2,}"])
        return [each + count for each in atom()]

    def way():
        return map(" ".join, zip(*(repeated() for _ in range(rng.randint(1, 3))), strict=True))

    return [" | ".join(each) for each in zip(*(way() for _ in range(rng.randint(1, 2))), strict=True)]


def test_a_random_grammar_takes_the_texts_that_its_regular_expression_does():
    rng = random.Random(0)
    for _ in range(CASES // 10):
        regex, gbnf, lark = random_grammar(rng, 1)
        expected = [text for text in TEXTS if re.fullmatch(regex, text, re.VERBOSE)]
        for language in (
            Language("grammar", f"root ::= {gbnf}"),
            Language("grammar", f'root ::= {gbnf} | "(" root ")"'),
            as_tool_grammar("lark", f"start: {lark}"),
        ):
            assert [text for text in TEXTS if text in language] == expected, gbnf


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_damaged_regular_expression_is_refused_or_means_what_it_does_in_python():
    def attempt(regex):
        language = Language("regex", regex)
        try:
            theirs = re.compile(regex, re.ASCII)
        except (re.error, OverflowError, RecursionError):
            return
        if not re.search(r"\[\^?\]|\{,\}", regex):  # where JavaScript or Rust differs from Python
            assert [text for text in TEXTS if text in language] == [*filter(theirs.fullmatch, TEXTS)]

    rng = random.Random(0)
    assert_works_or_refuses(attempt, (scrambled(random_regex(rng, 1), rng, SYNTAX) for _ in range(CASES)))


@pytest.mark.parametrize("sound", [GBNF, LARK], ids=["gbnf", "lark"])
def test_a_damaged_grammar_is_followed_or_refused(sound):
    rng = random.Random(0)
    damaged = (scrambled(sound, rng, SYNTAX) for _ in range(CASES))
    assert_works_or_refuses(lambda text: Language("grammar", text), damaged)


@pytest.mark.parametrize(
    ("syntax", "sound"), [("lark", PATCHES), ("lark", LARK), ("regex", r"^(?P<a>[a-z]+)\$|\d{2}$")], ids=range(3)
)
def test_a_damaged_grammar_of_a_tool_is_followed_or_refused(syntax, sound):
    rng = random.Random(0)
    damaged = (scrambled(sound, rng, SYNTAX) for _ in range(CASES // 2))
    assert_works_or_refuses(lambda text: as_tool_grammar(syntax, text), damaged, (RequestError, Unsupported))


def test_a_damaged_schema_is_refused_or_takes_only_valid_values():
    def attempt(schema):
        language = Language("json", schema)
        if "format" not in json.dumps(schema) and schemas.is_valid(schema):
            validator = Draft202012Validator(schema)
            for value in values:
                assert (json.dumps(value, ensure_ascii=False) in language) <= validator.is_valid(value), value

    rng, schemas = random.Random(0), Draft202012Validator(Draft202012Validator.META_SCHEMA)
    values = [value for value in (*SCALARS, *(random_value(rng) for _ in range(40))) if not has_whole_float(value)]
    assert_works_or_refuses(
        attempt, (mutated(rng.choice([SCHEMA, random_schema(rng)]), rng, KEYWORDS) for _ in range(CASES))
    )

"""A schema's grammar against `jsonschema`: it takes the values that are valid, and no others."""

import json
import random
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator

from lanewise.core.errors import RequestError
from tests.support.grammars import Language, closed
from tests.support.mutation import CASES

KEYS = "abc"
SCALARS = [None, True, False, 0, 1, -1, 2, 7, -30, 2.5, -0.25, 1e-7, 1e21, "", "a", "ab", "-b", "\né", 'a"', "😀1"]
PATTERNS = ["^a", "b$", r"\d", "^(?!-)[a-z-]*$", "^.?.?$", '["\\n]']
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def random_value(rng, depth=2):
    kind = rng.random() if depth else 0
    if kind < 0.6:
        return rng.choice(SCALARS)
    if kind < 0.8:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in KEYS if rng.random() < 0.5}


def random_schema(rng, depth=2):
    def some(**keywords):
        return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.45}

    def inner():
        return random_schema(rng, depth - 1)

    count, bound = (lambda: rng.randrange(4)), (lambda: rng.choice([0, 1, -1, 2, 2.5, -0.25, 7, 1e21]))
    match rng.choice(["string", "number", "enum", "types", *["array", "object", "anyOf", "allOf"] * bool(depth)]):
        case "string":
            return {"type": "string"} | some(minLength=count(), maxLength=count(), pattern=rng.choice(PATTERNS))
        case "number":
            bounds = some(minimum=bound(), maximum=bound(), exclusiveMinimum=bound(), exclusiveMaximum=bound())
            return {"type": rng.choice(["integer", "number"])} | bounds
        case "enum":
            return {"enum": rng.sample(SCALARS, 3)}
        case "types":
            return {"type": rng.sample(["null", "boolean", "string", "number", "array", "object"], 2)}
        case "array":
            return {"type": "array"} | some(items=inner(), prefixItems=[inner()], minItems=count(), maxItems=count())
        case "object":
            properties = {key: inner() for key in KEYS}
            others = some(
                required=rng.sample(KEYS, rng.randrange(3)), additionalProperties=rng.choice([False, inner()])
            )
            return {"type": "object", "properties": properties} | others
        case combination:
            return {combination: [inner(), inner()]}


def has_whole_float(value):
    """`1e21` is an integer to JSON Schema. A grammar writes integers in digits, which is what clients can parse."""
    return "e+21" in json.dumps(value)


@pytest.mark.parametrize("seed", range(4))
def test_the_grammar_of_a_random_schema_takes_just_its_valid_values(seed):
    rng, taken, drawn = random.Random(seed), 0, 0
    values = [*SCALARS, *(random_value(rng) for _ in range(80))]
    for schema in (random_schema(rng) for _ in range(CASES * 3 // 20)):
        validator = Draft202012Validator(schema)
        valid = [value for value in values if validator.is_valid(value)]
        try:
            language = Language("json", schema)
        except RequestError as error:
            assert ("Unsatisfiable" in error.message, valid) == (True, []), schema  # noqa: PT017
            continue
        for value in values:
            found = json.dumps(value, ensure_ascii=False) in language
            assert found == validator.is_valid(value) or (not found and has_whole_float(value)), (schema, value)
            taken += found
        exact = Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
        for text in filter(None, (language.sample(rng) for _ in range(4))):
            assert exact.is_valid(json.loads(text, parse_float=Decimal)) or validator.is_valid(json.loads(text)), text
            drawn += 1
    assert taken > 100
    assert drawn > 40


@pytest.mark.parametrize(("least", "most"), [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (1 - 2**53, 2**53 - 1)])
def test_bounds_of_64_bits_are_exact(least, most):
    language = Language("json", {"type": "integer", "minimum": least, "maximum": most})
    edges = [least - 1, least, least + 1, 0, most - 1, most, most + 1]
    assert [number for number in edges if str(number) in language] == edges[1:-1]


def test_the_bounds_of_a_double_leave_every_number_free():
    language = Language(
        "json", {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}
    )
    assert all(text in language for text in ("0", "-12.5", "3e-9", "6.02e23"))


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"format": "uri"}, ["http://[::1]:80/a?b[]=1#c", "urn:isbn:1"], ["no scheme", "http://a/%zz"]),
        ({"format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-13-01"]),
        ({"format": "date-time"}, ["2024-02-29T23:59:01.5+01:00"], ["2024-02-29 23:59"]),
        ({"format": "duration"}, ["P1DT2H", "PT0.5S", "P2W"], ["P", "PT"]),
        ({"format": "ipv6"}, ["::", "::ffff:10.0.0.1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
        ({"format": "time", "pattern": r"^[0-2]\d:[0-5]\d$"}, ["09:30"], ["09:30:00Z"]),
        ({"format": "uri", "pattern": "^https"}, ["https://a"], ["https a"]),
        ({"format": "colour"}, ["anything"], []),
        ({"format": "email", "pattern": ZOD_EMAIL}, ["a.b+c@d.org"], [".a@d.org", "a..b@d.org", "a@d"]),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z]).{4,}$"}, ["a1Bc"], ["abcD", "a1B"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"], ["-", ".", ""]),  # pydantic's Decimal
        ({"pattern": r"^[\w-]+(?<!-)$"}, ["a-b"], ["a-"]),
        ({"pattern": r"^\p{Lu}\u00e9\/$"}, ["Äé/"], ["äé/"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_string_has_just_the_texts_of_its_format_and_pattern(keywords, valid, invalid):
    language = Language("json", {"type": "string", **keywords})
    assert [text for text in valid + invalid if json.dumps(text, ensure_ascii=False) in language] == valid


def test_a_schema_may_refer_to_itself_where_a_value_can_end():
    tree = Language("json", closed(children={"type": "array", "items": {"$ref": "#"}}))
    assert '{"children": [{"children": []}]}' in tree
    assert '{"children": [{}]}' not in tree


def chain(length, link):
    links = {f"n{n}": link({"$ref": f"#/$defs/n{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/n0", "$defs": links | {f"n{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    "schema",
    [closed(next={"$ref": "#"}), {"$ref": "#"}, {"type": "array", "minItems": 1, "items": {"$ref": "#"}}],
    ids=["property", "reference", "item"],
)
def test_a_schema_that_requires_itself_is_refused(schema):
    with pytest.raises(RequestError, match="requires itself"):
        Language("json", schema)


def test_a_long_chain_of_references_is_followed():
    assert "null" in Language("json", chain(600, lambda reference: reference))


@pytest.mark.parametrize(
    "schema",
    [
        chain(900, lambda reference: closed(a=reference)),
        {"allOf": [{"anyOf": [{"minLength": n}, {"maxLength": 99 + n}]} for n in range(40)]},
    ],
    ids=["deep", "wide"],
)
def test_a_schema_that_is_too_much_to_compile_is_refused_and_the_next_one_is_served(schema):
    with pytest.raises(RequestError, match=r"cannot be enforced: it (is nested too deeply|takes more|needs more)"):
        Language("json", schema)
    assert "true" in Language("json", {"type": "boolean", "title": str(len(str(schema)))})

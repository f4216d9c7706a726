"""Replies held to a regular expression, a choice or a grammar."""

import itertools
import random
import re

import pytest

from lanewise.core.errors import RequestError
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.enforcement import text_grammar
from lanewise.core.text.grammars.matcher import Matcher
from tests.support.chat_forms import asking, tokenizer_for
from tests.support.grammars import Language
from tests.support.mutation import CASES
from tests.support.requests import request_for
from tests.support.work import steps

TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("ab1", repeat=length)]


def random_regex(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.3:
            return f"({random_regex(rng, depth - 1)})"
        return rng.choice(["a", "b", "1", ".", r"\d", "[ab]", "[^a]"])

    def way():
        return "".join(atom() + rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}"]) for _ in range(rng.randint(1, 3)))

    return "|".join(way() for _ in range(rng.randint(1, 2)))


def test_a_random_regular_expression_takes_the_texts_that_python_does():
    rng, taken = random.Random(0), 0
    for _ in range(CASES * 3 // 10):
        look = rng.choice(["", "", f"(?={random_regex(rng, 0)})", f"(?!{random_regex(rng, 0)})"])
        regex = f"{look}(?:{random_regex(rng)})"
        if expected := [text for text in TEXTS if re.fullmatch(regex, text)]:
            language = Language("regex", regex)
            assert [text for text in TEXTS if text in language] == expected, regex
            taken += len(expected)
    assert taken > 500


def test_anchors_hold_wherever_they_do_in_python():
    rng, parts = random.Random(0), ["^", "^", "$", "a", "a?", "b*", "(^|1)", "(a?|$)", "(?!^b)", "(?=^)", "(^a)?", "|"]
    for regex in ("".join(rng.choices(parts, k=4)) for _ in range(CASES // 4)):
        whole, within = Language("regex", f"{regex}|x"), Language("json", {"pattern": f"{regex}|x", "type": "string"})
        assert [text for text in TEXTS if text in whole] == [t for t in TEXTS if re.fullmatch(regex, t)], regex
        assert [text for text in TEXTS if f'"{text}"' in within] == [t for t in TEXTS if re.search(regex, t)], regex


@pytest.mark.parametrize("digits", [20, 400, 5000])
def test_a_count_of_any_size_is_read(digits):
    language = Language("regex", f"(a+){{2,{'9' * digits}}}")
    assert [text for text in ("a", "aa", "a" * 99) if text in language] == ["aa", "a" * 99]


def test_a_choice_is_one_of_its_strings_as_they_are():
    choices = ["yes", "yes!", 'a"|/\\.*', "", "é\n"]
    language = Language("choice", choices)
    assert [text for text in [*choices, "ye", "yes!!", "a"] if text in language] == choices


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        ('root ::= word "ing" # a gerund\nword ::= [a-z]+', ["going", "singing"], ["go", "ing"]),
        ('root ::= "(" root ")" root |', ["", "(())()"], ["(", ")("]),
        ('root ::= (\n  "a" | "\\n"\n){2, 3}', ["a\n", "aaa"], ["a", "aaaa"]),
        ('start: NUMBER ("+" NUMBER)*\nNUMBER: /[0-9]+/', ["1+22"], ["1+", "x"]),
    ],
    ids=["flat", "recursive", "counted", "lark"],
)
def test_a_grammar_takes_just_its_texts(grammar, valid, invalid):
    language = Language("grammar", grammar)
    assert [text for text in valid + invalid if text in language] == valid


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", r"(a)\1", "not supported"),
        *(("regex", f"a{count}+a", "possessive") for count in ("+", "*", "?", "{1,2}")),
        ("json", {"type": "string", "pattern": "(ab)++"}, "possessive"),
        ("regex", "(?!a)a", "Unsatisfiable"),
        ("regex", "(?\n)", r"\\n is not closed"),
        ("json", {"$id": "http://[#a"}, "is no address"),
        ("json", {"$id": "a", "$ref": "//["}, "is no address"),
        ("regex", 7, "must be a string"),
        ("choice", [], "one or more strings"),
        ("choice", ["\ud800"], "surrogate"),
        ("grammar", "root ::= missing", "missing is not defined"),
        ("grammar", 'start: "a" }\nother: "b"', "cannot be enforced"),
        ("grammar", "start: <[1]>", "special tokens"),
        ("grammar", "a" * 300_000, "the limit is"),
    ],
    ids=lambda value: str(value)[:16].encode("ascii", "replace").decode(),
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(kind, source, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        Language(kind, source)
    assert refusal.value.field == "field"


def test_a_chat_reasons_freely_before_its_constraint():
    tokenizer = tokenizer_for("tagged")
    request = request_for(tokenizer, asking(tools=[], thinking=True), constraint=Constraint("regex", "yes|no", "regex"))
    matcher = Matcher(tokenizer, request.grammar)
    for token in tokenizer.encode_fragment("Maybe.\n</think>\n\n"):
        assert matcher.allows(token)
        matcher.push(token)
    assert [word for word in ("yes", "maybe") if matcher.allows(tokenizer.encode_fragment(word)[0])] == ["yes"]


def test_long_forced_text_is_drafted_a_little_at_a_time():
    tokenizer, work = tokenizer_for("plain"), []
    for length in (1_000, 100_000):
        matcher = Matcher(tokenizer, text_grammar(Constraint("regex", f"(ab){{{length}}}", "regex")))
        work.append(steps(matcher.forced))
        assert 100 < len(tokenizer.decode(matcher.forced())) <= 256
    assert work[1] <= work[0]

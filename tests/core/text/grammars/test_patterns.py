"""Tools whose text follows a grammar, in every form of markup."""

import random
import re

import pytest

from lanewise.core.text.chat import Tool
from lanewise.core.text.grammars.lark import Unsupported
from lanewise.core.text.grammars.patterns import _TOKEN, pattern_of
from tests.core.text.grammars.test_grammar import accepts, closed, walk
from tests.support.chat_forms import CALLING_FORMS, REASONING_FORMS, WEATHER, Said, as_the_template_writes, asking
from tests.support.work import steps

# The language of Codex's apply_patch, with each construct that its definition uses.
PATCHES = r"""start: opening section+ closing
opening: "*** Begin Patch" LF
closing: "*** End Patch" LF?

section: added | deleted | updated
added: "*** Add File: " path LF new_line+
deleted: "*** Delete File: " path LF
updated: "*** Update File: " path LF moved? edits?

path: /(.+)/
new_line: "+" /(.*)/ LF -> line

moved: "*** Move to: " path LF
edits: (place | edit)+ last?
place: ("@@" | "@@ " /(.+)/) LF
edit: ("+" | "-" | " ") /(.*)/ LF
last: "*** End of File" LF

%import common.LF
"""
PATCH = (
    '*** Begin Patch\n*** Add File: é.html\n+<a href="x">\\n\t中</a>\n+\n*** Delete File: b\n'
    "*** Update File: c\n*** Move to: d\n@@ def f():\n-    1\n+    2\n \n*** End of File\n*** End Patch"
)


def held_to(syntax, definition):
    text = {"type": "string", "pattern": pattern_of(syntax, definition)}
    return Tool("edit", "", closed(input={"type": "string"}), strict=True, narrowed=closed(input=text))


def taken(form, tool, texts):
    chat = asking(tools=[WEATHER, tool], thinking=True)
    replies = {text: as_the_template_writes(form, chat, Said("Hm.", "", [("edit", {"input": text})])) for text in texts}
    return [text for text, reply in replies.items() if accepts(form, chat, reply)]


@pytest.mark.parametrize("form", REASONING_FORMS)
def test_patches_are_taken_and_nothing_else_is(form):
    long = PATCH.replace("+\n", '+    return {"a": b[0]} # </p>\n' * 300)
    right = [PATCH, PATCH + "\n", long]
    wrong = [PATCH[:-1], PATCH + "\nDone", " " + PATCH, PATCH.replace("+<a", "<a"), "*** Begin Patch\n*** End Patch"]
    assert taken(form, held_to("lark", PATCHES), right + wrong) == right


@pytest.mark.parametrize("form", CALLING_FORMS)
def test_every_call_within_the_grammar_gives_the_tool_text_of_its_language(form):
    tool, rng = held_to("lark", 'start: "<" line~1..3 "\\n"?\nline: /[a"\\\\é\\n<]{1,4}/ ";"'), random.Random(0)
    for _ in range(12):
        for _, arguments in walk(form, asking(tools=[tool], tool_choice=tool), rng).calls:
            assert list(arguments) == ["input"]
            assert re.fullmatch(r'<([a"\\é\n<]{1,4};){1,3}\n?', arguments["input"])


@pytest.mark.parametrize("form", ["tagged", "laguna", "json"])
@pytest.mark.parametrize(
    ("syntax", "definition", "right", "wrong"),
    [
        ("regex", r"\d+|x/y", ["12", "x/y"], ["12x", "ax/y", ""]),
        ("regex", r"^(?P<word>[a-z]+)\$$", ["ab$"], ["ab", "Ab$"]),
        ("lark", r"start: /[\s\S]+/", ["a\n</b>\n"], [""]),
        ("lark", r'start: "(" /(.|\n)+/ ")"', ["(a)\n)"], ["(a", "()"]),
        ("lark", '?start: "a"i  // one\n  | "b".."d"+  # two\n  | ["x"] "\\x2e"', ["A", "bd", "x.", "."], ["e", "xa"]),
        ("lark", 'start: "a"~2 "b"{,2} "c"{1,} (/D\\/./is\n)?', ["aac", "aabbccd/\n"], ["ac", "aabbbc", "aab"]),
        (
            "lark",
            'start: N ("+" CNAME)*\n%import common.SIGNED_NUMBER -> N\n%import common (CNAME, WS)\n%ignore WS',
            ["-1.5e3 + a_1+b", " 2 "],
            ["1 2", "1 + a b"],
        ),
    ],
)
def test_a_definition_means_what_it_says(form, syntax, definition, right, wrong):
    assert taken(form, held_to(syntax, definition), right + wrong) == right


DOUBLING = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"'


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("regex", "a)|(b", "unopened group"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", r"\bword", "is wrong: lookarounds not supported"),
        ("regex", "a" * 70_000, "more than 65,536"),
        ("regex", "\ud83d", "surrogate"),
        ("lark", "", "start is not defined"),
        ("lark", 'start: "(" start? ")"', "start is recursive"),
        ("lark", 'start: "a"\nstart: "b"', "defined twice"),
        ("lark", 'start: ("a"', "ends too soon"),
        ("lark", 'start: "a', "not closed"),
        ("lark", 'start: "a"..', "ends too soon"),
        ("lark", 'start: "a" ->', "'->' is not supported"),
        ("lark", "start: %json {}", "%json"),
        ("lark", "start[lazy]: /a+/", "no plain rule"),
        ("lark", "%import common.NOTHING", "no terminal NOTHING"),
        ("lark", "start: " + "(" * 5000, "nested too deeply"),
        ("lark", "start: /b/ /a)|(b/", r'"a\)\|\(b" is wrong: unopened group'),
        ("lark", "start: " + "/a/ " * 10_000 + "/[/", "unclosed character class"),
        ("lark", "start: /a", "'/a' is not supported"),
        ("lark", "start: " + '"\\' * 30_000, "not closed"),
        ("lark", "start: " + "/\\" * 30_000, "not supported"),
        ("lark", DOUBLING, "expand to more than"),
        ("lark", 'A: "' + "." * 9000 + '"' + "\n%ignore A" * 5000, "expand to more than"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_cannot_be_enforced_is_refused_quickly_with_its_cause(syntax, definition, cause):
    def refuse():
        with pytest.raises(Unsupported, match=cause):
            pattern_of(syntax, definition)

    assert steps(refuse) < 200 + 10 * len(definition)


@pytest.mark.parametrize("opener", ['"', "/"])
def test_what_is_never_closed_is_one_token_so_that_no_text_is_searched_twice(opener):
    unclosed = f"{opener}\\" * 100 + "n"
    assert [found[0] for found in _TOKEN.finditer(unclosed)] == [unclosed]

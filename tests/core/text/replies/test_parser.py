import json
import random

import pytest

from lanewise.core.client.chats import reply_parser
from lanewise.core.text.chat import Tool
from lanewise.core.text.markup import between_placeholders
from lanewise.core.text.replies.parser import ReplyParser
from lanewise.core.text.replies.parts import CallArguments, CallStart, Content, Reasoning
from lanewise.core.text.replies.scanner import Scanner
from tests.support.chat_forms import (
    CALLING_FORMS,
    REASONING_FORMS,
    Said,
    as_the_template_writes,
    asking,
    parser_for,
    parts_of,
    tokenizer_for,
)
from tests.support.mutation import CASES
from tests.support.requests import request_for
from tests.support.work import steps

OSLO = ("weather", {"city": '  Os"lo\\\n\n<b>é😀 </parameter> </arg_value>.\n', "days": [1, 2]})
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
CALLED = [CallStart("weather"), CallArguments('{"city": "Oslo"}')]


def parsed(text, form="tagged", **fields):
    return parts_of(parser_for(form, asking(**fields)), text)


@pytest.mark.parametrize("form", REASONING_FORMS)
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(
    "said",
    [
        Said("Hm.\n\n a < b", "Yes.\n\nIt is."),
        Said("Hm.", "Let me look.", [OSLO, ("clock", {})]),
        Said("Hm.", "", [("clock", {}), ("weather", {"city": ""}), ("weather", {"city": "007"})]),
    ],
)
def test_a_reply_is_read_back_as_what_its_template_was_given(form, said, guided):
    chat = asking(thinking=True, parallel_calls=not guided)
    text = as_the_template_writes(form, chat, said)
    assert Said.of(parts_of(parser_for(form, chat), *text)) == said


def test_arguments_with_bare_keys_and_raw_strings_become_json():
    written = '{city:<|"|>a,b:{"\\n<|"|>,my key:{inner:[<|"|>}<|"|>,{n:-1.5}],"json":true},none:None}'
    given = {"city": 'a,b:{"\\n', "my key": {"inner": ["}", {"n": -1.5}], "json": True}, "none": None}
    tool = Tool("weather", parameters={"type": "object", "properties": {"none": {"type": "null"}}})
    said = Said.of(parsed(f"<|tool_call>call:weather{written}<tool_call|>", "quoted", tools=[tool]))
    assert said == Said(calls=[("weather", given)])


def test_only_the_framing_is_stripped_so_that_a_reply_renders_to_the_same_text():
    text = '<think>\n\n a \n\n</think>\n\n\n b \n\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    said = Said.of(parsed(text, "json"))
    assert said == Said("\n a \n", "\n b \n", [("clock", {})])
    assert as_the_template_writes("json", asking(), said) == text


@pytest.mark.parametrize("form", [*CALLING_FORMS, "channels"])
@pytest.mark.parametrize("guided", [False, True])
def test_any_text_gives_the_same_parts_wherever_it_is_cut(form, guided):
    markup, rng = tokenizer_for(form).markup, random.Random(0)
    forms = [text for part in (markup.thought, markup.calls) if part for text in vars(part).values()]
    scraps = [scrap for text in forms if isinstance(text, str) for scrap in between_placeholders(text)]
    scraps += ["weather", "days", "\n", " ", "<", '"', "\\", "\\u00", "[1", "}", ",", "é" * 70, " " * 70]
    chat = asking(thinking=True if markup.thought else None, parallel_calls=not guided)
    reply = as_the_template_writes(form, chat, Said("Hm." if markup.thought else "", "", [OSLO]))
    tokenizer = tokenizer_for(form)
    request = request_for(tokenizer, chat)
    for case in range(CASES // 15):
        text = reply
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice([*scraps, reply, reply[8:]]) + text[at + rng.choice([0, 0, 3, 999]) :]
        whole = parts_of(reply_parser(tokenizer, chat, request), text)
        assert parts_of(reply_parser(tokenizer, chat, request), *text) == whole
        for cut in range(len(text) + 1) if case % 5 == 0 else [rng.randrange(len(text) + 1)]:
            assert parts_of(reply_parser(tokenizer, chat, request), text[:cut], text[cut:]) == whole


def test_reasoning_is_opened_by_the_prompt_or_by_the_reply():
    assert parsed("hm</think>Yes") == parsed("<think>hm</think>Yes", "json") == [Reasoning("hm"), Content("Yes")]


@pytest.mark.parametrize(("form", "thinking"), [("json", None), ("tagged", False)])
def test_tags_further_into_the_content_are_text(form, thinking):
    assert parsed("Use <think>a</think>.", form, thinking=thinking) == [Content("Use <think>a</think>.")]


def test_a_reply_cut_off_in_its_reasoning_has_no_content():
    assert parsed("so the answer is\n</thi") == [Reasoning("so the answer is\n</thi")]


def test_a_thought_that_the_model_opens_and_ends_its_turn_in_is_also_its_answer():
    assert parsed("<think>\nThere are 417.", "json") == [Reasoning("There are 417."), Content("There are 417.")]
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert parsed(f"<think>\nHm.\n{call}", "json") == [Reasoning("Hm."), *CALLED]
    assert parsed("<think>\nHm.\n</think>", "json") == [Reasoning("Hm.")]
    parser = parser_for("json", asking())
    assert parser.feed("<think>\nThere are") + parser.finish(cut=True) == [Reasoning("There are")]


def test_a_whole_call_in_open_reasoning_is_a_call():
    assert parsed(f"Hm.\n\n{CALL}\n{CALL}") == [Reasoning("Hm."), *CALLED, *CALLED]
    assert parsed(f"{CALL}\nSo.\n</think>\n\nDone") == [*CALLED, Reasoning("So."), Content("Done")]


@pytest.mark.parametrize(
    "prose",
    [
        "I could use\n<tool_call> and </tool_call>.",
        f"Such as `{CALL}`.".replace("\n", ""),
        "As in <tool_call>\n<function=weather> and so on.",
    ],
)
def test_prose_that_mentions_the_tags_is_no_call(prose):
    assert parsed(f"{prose}</think>{prose}") == [Reasoning(prose), Content(prose)]


def test_half_a_call_does_not_swallow_the_end_of_the_reasoning():
    half = CALL.partition("\n</parameter>")[0]
    assert parsed(f"{half}\n</think>\n\n{CALL}") == [Reasoning(half), *CALLED]


def test_without_tools_their_markup_is_content():
    assert parsed(f"</think>\n\n{CALL}\n", tools=[]) == [Content(f"{CALL}\n")]


def test_a_raw_prompt_has_only_content():
    assert parts_of(ReplyParser(), "<think>", CALL) == [Content(f"<think>{CALL}")]


def test_bare_json_is_a_call_only_as_a_whole_reply_to_a_declared_tool():
    call = '{"name":"weather", "parameters": {"city": "Oslo"}}'
    assert parsed(call, "bare") == CALLED
    for text in (f"Like {call}", call.replace("weather", "Ada"), '{"name": "weather"}'):
        assert parsed(text, "bare") == [Content(text)]


@pytest.mark.parametrize("form", CALLING_FORMS)
def test_a_long_string_streams_as_it_comes_and_a_cut_leaves_it_open(form):
    chat = asking(thinking=None if form == "bare" else True)
    text = as_the_template_writes(form, chat, Said("Hm.", "", [("weather", {"city": "word " * 50 + "END"})]))
    parser = parser_for(form, chat)
    parts = parser.feed(text.partition("END")[0])
    assert parts[-2:] == [CallStart("weather"), CallArguments('{"city": "' + "word " * 50)]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("form", "rest", "parts"),
    [
        ("tagged", "<parameter=days>\n[1, 2", [CallArguments('{"days": [1, 2')]),
        ("tagged", "<parameter=city>\nA\n</parameter>\n", [CallArguments('{"city": "A"}')]),
        (
            "tagged",
            "<parameter=city>A</parameter><parameter=da",
            [CallArguments('{"city": "A"'), Content("<parameter=da")],
        ),
        ("tagged", "</function> Then more.", [CallArguments("{}"), Content("Then more.")]),
        ("json", '{"city": "A" oops}}', [CallArguments('{"city": "A"'), Content("oops}}")]),
        ("json", '{"city": "A\n\\d",}}', [CallArguments('{"city": "A\\n\\\\d"}')]),
    ],
)
def test_a_call_that_is_cut_off_or_malformed_loses_no_text(form, rest, parts):
    head = {"tagged": "<function=weather>\n", "json": '{"name": "weather", "arguments": '}[form]
    assert parsed(f"<tool_call>\n{head}{rest}", form, thinking=False) == [CallStart("weather"), *parts]


INTEGERS = {"type": "array", "items": {"type": "integer"}}
POINT = {"$ref": "#/$defs/point"}
DEFINITIONS = {
    "point": {"type": "object", "properties": {"x": {"type": "number"}, "id": {"type": "string"}, "to": POINT}}
}


def argument(schema, call, form="tagged"):
    tool = Tool("f", parameters={"type": "object", "properties": {"a": schema}, "$defs": DEFINITIONS})
    ((_, arguments),) = Said.of(parsed(call, form, tools=[tool], thinking=False)).calls
    return json.dumps(arguments["a"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGERS, '["10"]', [10]),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "1e308", 1e308),
        ({"type": "integer"}, "9" * 400, "9" * 400),
        ({"type": "integer"}, "9" * 300, int("9" * 300)),
        (INTEGERS, f'["1", -1e999, "1e999", {"9" * 5000}]', [1, "-1e999", "1e999", "9" * 5000]),
        (POINT, "{'x': " + "9" * 400 + "}", {"x": "9" * 400}),
        ({"type": "array"}, "[" * 200 + "]" * 200, "[" * 200 + "]" * 200),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
        ({"anyOf": [{"type": "string"}, INTEGERS]}, json.dumps([7] * 40), [7] * 40),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}, "3", "3"),
        ({"anyOf": [POINT, {"type": "null"}]}, '{"to": {"x": "1.5", "id": 7}}', {"to": {"x": 1.5, "id": "7"}}),
        (POINT, "{'x': 1, 'to': None}", {"x": 1, "to": None}),
        ({"$ref": "#/properties/a"}, "[" * 5000, "[" * 5000),
        ({"type": 5, "anyOf": "x", "$ref": "#/nowhere"}, "12", 12),
        ({}, "plain words", "plain words"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_schema_decides_an_arguments_type_at_any_depth(schema, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert argument(schema, call) == json.dumps(value)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "1e999", "1e999"),
        ({"type": "number"}, "-1e999", "-1e999"),
        (INTEGERS, '"[1, \\"2\\"]"', [1, 2]),
        ({"type": "string"}, "12", "12"),
        (POINT, '{"id": "},"}', {"id": "},"}),
    ],
)
def test_arguments_in_json_are_typed_too(schema, text, value):
    call = f'<tool_call>\n{{"name": "f", "arguments": {{"a": {text}}}}}\n</tool_call>'
    assert argument(schema, call, "json") == json.dumps(value)


@pytest.mark.parametrize("unit", [" ", "<tool_call>\n", CALL[:50], CALL[:40].replace("weather", "clock") + "days>[1,"])
@pytest.mark.parametrize("thinking", [False, True])
def test_work_grows_with_the_text_and_no_faster(unit, thinking, monkeypatch):
    def steps_and_characters(length):
        text, parser = unit * (length // len(unit)), parser_for("tagged", asking(thinking=thinking))
        scanned.clear()
        taken = steps(lambda: parts_of(parser, *(text[at : at + 4] for at in range(0, len(text), 4))))
        return taken, sum(scanned)

    def add(scanner, text, add=Scanner.add):
        add(scanner, text)
        scanned.append(len(scanner._text))

    scanned = []
    monkeypatch.setattr(Scanner, "add", add)
    for short, long in zip(steps_and_characters(2_000), steps_and_characters(16_000), strict=True):
        assert long < 9 * short

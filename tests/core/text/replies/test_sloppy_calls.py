import json
import random
from dataclasses import replace
from itertools import permutations

import pytest

from lanewise.core.text.replies.parts import CallArguments, CallStart, Content, Reasoning
from tests.support.chat_forms import Said
from tests.support.mutation import CASES
from tests.support.sloppy_calls import (
    CLOSERS,
    DAMAGES,
    MARKUPS,
    TAGGED_FORMS,
    TOOLS,
    damaged,
    parser_of,
    pieces,
    read,
    some_calls,
    written,
)
from tests.support.work import steps

TEA = ("save_file", {"path": "notes.txt", "text": "buy tea"})
STATUS = ("shell", {"command": "git status"})
WRAPPED_FORMS = [*TAGGED_FORMS, "json", "ricursive"]
ROUNDS = range(CASES // 25)


def said(form, text, **options):
    return Said.of(read(form, text, **options))


def is_whole(part):
    try:
        return isinstance(json.loads(part.text), dict)
    except ValueError:
        return False


@pytest.mark.parametrize("form", MARKUPS)
@pytest.mark.parametrize("guided", [False, True])
def test_well_formed_calls_are_read_in_every_form(form, guided):
    rng = random.Random(0)
    for _ in ROUNDS:
        calls = some_calls(form, rng)
        options = {"guided": True, "tool_choice": "required"} if guided else {}
        assert said(form, written(form, calls), **options) == Said(calls=calls)


@pytest.mark.parametrize("form", WRAPPED_FORMS)
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_call_is_the_call_that_it_was(form, damage):
    rng = random.Random(0)
    for _ in ROUNDS:
        calls, content = some_calls(form, rng), rng.choice(["", "Let me look."])
        text = content + MARKUPS[form].calls.before * bool(content) + damaged(form, calls, damage, rng)
        reply = said(form, text)
        assert (reply.content.strip(), reply.calls) == (content, calls), text


@pytest.mark.parametrize("form", WRAPPED_FORMS)
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_model_may_make_the_same_slip_everywhere(form, damage):
    rng = random.Random(1)
    for _ in ROUNDS[::2]:
        calls = [*some_calls(form, rng), ("clock", {})]
        text = damaged(form, calls, damage, rng, everywhere=True)
        reply = said(form, text)
        assert (reply.content.strip(), reply.calls) == ("", calls), text


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_closing_tags_may_come_in_any_order(form):
    found = pieces(form, [TEA])
    last = max(index for index, (role, _) in enumerate(found) if role == "value")
    gap = "\n" * ("\n" in found[last + 1][1])
    start = "".join(text for _, text in found[: last + 1]) + "\n" * (form == "tagged")
    for tags in permutations(text.strip() for role, text in found[last:] if role in CLOSERS):
        for rest, calls in [("", [TEA]), (gap + written(form, [STATUS]), [TEA, STATUS])]:
            assert said(form, start + gap.join(tags) + rest) == Said(calls=calls), tags


@pytest.mark.parametrize("form", MARKUPS)
@pytest.mark.parametrize("other", ["tagged", "laguna", "json", "bare", "function"])
def test_a_call_in_a_common_form_is_read_in_any_family(form, other):
    assert said(form, written(other, [TEA])) == Said(calls=[TEA])


@pytest.mark.parametrize("form", MARKUPS)
@pytest.mark.parametrize("name", ["Shell", "run_command"])
def test_a_name_that_was_not_declared_comes_back_as_it_was_written(form, name):
    for calls in ([(name, STATUS[1])], [TEA, (name, STATUS[1])], [(name, {}), TEA]):
        assert said(form, written(form, calls)) == Said(calls=calls)


@pytest.mark.parametrize("form", ["json", "tagged", "bare"])
@pytest.mark.parametrize(
    "call",
    [
        '{"name": "shell", "parameters": {"command": "a\\nb", "timeout": 5}}',
        '{"arguments": {"command": "a\\nb", "timeout": "5"}, "name": "shell"}',
        '{"name": "shell", "arguments": "{\\"command\\": \\"a\\\\nb\\", \\"timeout\\": 5}"}',
        '{"name": "shell", "arguments": "{"command": "a\\nb", "timeout": 5}"}',
        '{"name": "shell", "arguments": {"command": "a\nb", "timeout": 5,}}',
        '{\n  "name": "shell",\n  "arguments": {\n    "command": "a\\nb",\n    "timeout": 5\n  }\n}',
        '{"type": "function", "function": {"name": "shell", "arguments": {"command": "a\\nb", "timeout": 5}}}',
        '{"id": "1", "name": "shell", "arguments": {"command": "a\\nb", "timeout": 5}, "type": "function"}',
        "{'name': 'shell', 'arguments': {'command': 'a\\nb', 'timeout': 5}}",
        '{{"name": "shell", "arguments": {command: "a\\nb" "timeout": 5}}}}',
        '[{"name": "shell", "arguments": {"command": "a\\nb", "timeout": 5}}]',
        '{"name": "shell", "arguments": {"command": "a\\nb", "timeout": 5}',
        '{"name": "shell", "arguments": {"command": "a\\nb", "timeout": 5',
    ],
)
def test_json_that_is_a_little_off_is_read(form, call):
    for text in (f"<tool_call>\n{call}\n</tool_call>", f"<tool_call>{call}", f"{call}\n</tool_call>", call):
        assert said(form, text) == Said(calls=[("shell", {"command": "a\nb", "timeout": 5})]), text


@pytest.mark.parametrize(
    ("form", "text", "call"),
    [
        ("json", '<tool_call>{"name": "shell", "command": "git status"}</tool_call>', STATUS),
        ("json", '<tool_call>\n{"name": "shell", "arguments": {"command": "git status}}\n</tool_call>', STATUS),
        ("json", '<tool_call>\n{"name": "shell", "arguments": {"command": "git status"}}\n<tool_call>', STATUS),
        ("json", '<tool_call>\n{"name": "clock"}\n</tool_call>', ("clock", {})),
        ("json", '<tool_call>\n{"name": "clock", "arguments": null}\n</tool_call>', ("clock", {})),
        ("json", '<tool_call>{"name": "f", "arguments": {"a": [1, {"b": 2]}}</tool_call>', ("f", {"a": [1, {"b": 2}]})),
        ("json", "<tool_call>{'name': 'f', 'arguments': {'a': '\\'\"'}}</tool_call>", ("f", {"a": "'\""})),
        ("tagged", '<tool_call>\n<function=shell>\n{"command": "git status"}\n</function>\n</tool_call>', STATUS),
        ("tagged", "<tool_call>\n<function=shell>\n<parameter=command>\ngit status\n</command>\n</shell>", STATUS),
        ("tagged", "<tool_call>\n<function=shell\n<parameter=command\ngit status\n<parameter>\n</function>", STATUS),
        ("tagged", "<tool_call>\n<function=shell>\n<parameter=command>\ngit status\n", STATUS),
        ("tagged", "<function=shell>\r\n  <parameter=command> \r\ngit status\r\n  </parameter>\r\n</function>", STATUS),
        ("tagged", '<function="shell"><parameter name="command">git status</parameter></function>', STATUS),
        ("laguna", "<tool_call>shell<arg_key>command</arg_key>git status</arg_value></tool_call>", STATUS),
        ("laguna", "<tool_call>shell<arg_key>command<arg_value>git status</arg_value></tool_call>", STATUS),
        ("laguna", "<tool_call>shell<arg_key>command</arg_key></arg_key><arg_value>git status</tool_call>", STATUS),
        ("laguna-xs", '<tool_call>shell\n{"command": "git status"}\n</tool_call>', STATUS),
        ("deepseek4", written("deepseek4", [STATUS]).replace(' string="true"', ""), STATUS),
    ],
)
def test_other_slips_of_real_models_are_read(form, text, call):
    assert said(form, text) == Said(calls=[call])


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("cut", [False, True])
def test_a_well_formed_call_is_whole_whatever_comes_after_it(form, cut):
    for text in ("", "It ends in </function>.", "So <b>it</b> goes.\n" * 40 + "Done."):
        assert said(form, written(form, [STATUS]) + text, cut=cut) == Said("", text, [STATUS])
    reply = said(form, f"{written(form, [STATUS])}\nAnd:\n{written(form, [TEA])}", cut=cut)
    assert (reply.content.strip(), reply.calls) == ("And:", [STATUS, TEA])


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_text_after_a_damaged_call_is_content(form):
    text = "".join(text for role, text in pieces(form, [STATUS]) if role != "value closer")
    text = text.replace("status", "status" + "\n" * (form == "tagged"))
    assert said(form, f"{text}\nThat is all.") == Said("", "That is all.", [STATUS])


def texts_about_calls(form):
    call, unknown = written(form, [STATUS]), written(form, [("example_name", {"key": "value"})])
    half = call.partition("git status")[0]
    tags = [text.strip() for role, text in pieces(form, [STATUS]) if role in ("wrapper", *CLOSERS)]
    return [
        f"Write this:\n```xml\n{call}\n```\nand it runs.",
        f"Write this:\n\n~~~\n{call}\n{call}\n~~~",
        f"Write this: ```\n{half}\n```",
        f"Write `{call}` to run it.",
        f"Calls look like this:\n{unknown}\nEach has a name.",
        f"The tags are {' and '.join(tags)}, in a < b.",
        f"It ends in `{''.join(tags[1:])}`\n",
    ]


@pytest.mark.parametrize("form", WRAPPED_FORMS)
def test_text_that_talks_about_calls_stays_text_and_hides_no_call_after_it(form):
    for text in texts_about_calls(form):
        assert read(form, text + ".") == [Content(text + ".")]
        reply = said(form, f"{text}\n\n{written(form, [TEA])}")
        assert (reply.content.strip(), reply.calls) == (text.strip(), [TEA])
        closer = MARKUPS[form].thought.closer
        assert read(form, f"{text}.{closer}Yes", part="reasoning") == [Reasoning(text + "."), Content("Yes")]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", 'You would send:\n{"name": "shell", "arguments": {"command": "ls"}}'),
        ("json", '{"name": "shell", "arguments": {"command": "ls"}} is what I would send.'),
        ("json", '{"name": "Ada", "arguments": {"for": 1}}'),
        ("json", '{"name": "shell", "description": "Run a command.", "parameters": {}}'),
        ("json", '{"arguments": [1, 2], "result": 3}'),
        ("bare", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("tagged", "After <function=shell> comes <parameter=command> and the value."),
        ("tagged", "I would write <function=shell><parameter=command>ls</parameter></function> for that."),
        ("laguna", "The shell call goes between <tool_call> and </tool_call>"),
    ],
)
def test_json_answers_and_tags_in_a_sentence_stay_text(form, text):
    assert read(form, text) == [Content(text)]


@pytest.mark.parametrize("form", WRAPPED_FORMS)
@pytest.mark.parametrize("text", ["```python\nx = 1\n", "A stray ` mark.\n", "Use ``` for code.\n"])
def test_a_quote_that_is_never_closed_hides_no_call(form, text):
    assert said(form, text + written(form, [STATUS])).calls == [STATUS]


@pytest.mark.parametrize("form", WRAPPED_FORMS)
def test_a_value_keeps_the_tags_and_the_calls_that_it_holds(form):
    rng, call = random.Random(0), written(form, [TEA])
    scraps = [text.strip() for role, text in pieces(form, [TEA]) if role != "value" and text.strip()]
    values = [*texts_about_calls(form), call, f"{call}\n{call}\n", f"Like\n{call}\n" + "and so on " * 60]
    values += [f"A{gap}{scrap}{gap}B" for scrap in scraps for gap in " \n" if "path" not in scrap]
    values.append(call.partition("buy ")[2] + "\nends a call.")
    values += [f"A\n{tag}" for tag in MARKUPS[form].calls.closers]
    values += ["<api>\n  <function>\n    <parameter>\n    </parameter>\n  </function>\n</api>", "<text>\nhi\n</text>"]
    for value in values:
        given = rng.choice([{"path": "a", "text": value}, {"text": value, "path": "a"}])
        calls = [("save_file", given), STATUS][: rng.randint(1, 2)]
        assert said(form, written(form, calls)) == Said(calls=calls), value


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_a_value_may_name_an_argument_that_comes_later(form):
    key = next(text for role, text in pieces(form, [TEA]) if "path" in text)
    calls = [("save_file", {"text": f"Write\n{key}and so on", "path": "a"})]
    assert said(form, written(form, calls)) == Said(calls=calls)


@pytest.mark.parametrize("form", [*WRAPPED_FORMS, "bare", "list"])
def test_a_call_that_is_cut_short_never_looks_whole(form):
    rng = random.Random(0)
    call = ("save_file", {"lines": [1], "path": "a}", "text": f"Like\n{written(form, [STATUS])}\nEND"})
    for text in (written(form, [call]), *(damaged(form, [TEA], damage, rng) for damage in ("dropped", "no opener"))):
        last = "END" if "END" in text else "buy tea"
        for length in range(text.index(last) + len(last) + 1):
            parser = parser_of(form)
            parts = parser.feed(text[:length]) + parser.finish(cut=True)
            arguments = "".join(part.text for part in parts if isinstance(part, CallArguments))
            assert not is_whole(CallArguments(arguments)), text[:length]
            assert sum(isinstance(part, CallStart) for part in parts) <= 1


@pytest.mark.parametrize("cut", [False, True])
def test_a_brace_in_a_value_that_breaks_off_does_not_close_the_call(cut):
    assert not is_whole(read("tagged", "<function=save_file>\n<parameter=lines>\n[1]}", cut=cut)[-1])


@pytest.mark.parametrize("form", WRAPPED_FORMS)
@pytest.mark.parametrize("damage", ["dropped", "misspelt", "no opener"])
def test_a_damaged_call_in_reasoning_counts_if_the_turn_ends_with_it(form, damage):
    found = pieces(form, [TEA])
    roles, change = DAMAGES[damage]
    at = next(index for index, (role, _) in enumerate(found) if role in roles)
    text = "".join(change(text, random.Random(0)) if index == at else text for index, (_, text) in enumerate(found))
    assert said(form, f"Hm.\n{text}", part="reasoning").calls == [TEA]
    reply = said(form, f"Hm.\n{text}\nNo.</think>{written(form, [STATUS])}", part="reasoning")
    assert reply.calls == [STATUS]


@pytest.mark.parametrize("form", WRAPPED_FORMS)
def test_under_tool_choice_none_no_call_is_returned_and_none_is_left_as_markup(form):
    rng, starts = random.Random(0), MARKUPS[form].calls.starts
    for damage in DAMAGES:
        text = damaged(form, [TEA], damage, rng)
        assert any(start in text for start in starts)
        reply = said(form, f"Sorry.\n{text}", guided=True, tool_choice="none")
        assert (reply.content.strip(), reply.calls) == ("Sorry.", [])


@pytest.mark.parametrize("damage", ["dropped", "no opener"])
def test_a_reply_that_may_make_one_call_makes_no_more_by_slipping_past_its_grammar(damage):
    text = damaged("tagged", [TEA, STATUS], damage, random.Random(0), everywhere=True)
    assert said("tagged", text, guided=True, parallel_calls=False).calls == [TEA]


def test_a_sloppy_call_to_a_strict_tool_counts_only_if_it_is_sure_to_suit_the_schema():
    def calls(given, **keywords):
        tool = replace(TOOLS[1], strict=True, parameters={**TOOLS[1].parameters, **keywords})
        return said("tagged", written("json", [("shell", given)]), guided=True, tools=[tool]).calls

    assert calls(STATUS[1]) == [STATUS]
    assert not calls({"timeout": 5})
    assert not calls({"command": "ls", "other": 1}, additionalProperties=False)
    assert not calls({"command": "ls"}, properties={"command": {"type": "string", "pattern": "^git"}})


def test_json_that_a_schema_demands_is_never_read_as_a_call():
    text = json.dumps({"name": "shell", "arguments": {"command": "<function=clock></function></tool_call>"}})
    assert read("tagged", text, guided=True, schema={}, parallel_calls=False) == [Content(text)]


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_a_long_value_streams_without_an_opener_and_after_an_example(form):
    value = f"<p>{written(form, [STATUS])}</p>\n" + "word " * 200
    text = damaged(form, [("save_file", {"text": value + "END"})], "no opener", random.Random(0))
    assert (
        parser_of(form).feed(text.partition("END")[0])[-1].text == json.dumps({"text": value}, ensure_ascii=False)[:-2]
    )


@pytest.mark.parametrize("form", MARKUPS)
def test_any_scraps_of_calls_are_read_alike_however_they_are_cut(form):
    rng = random.Random(0)
    scraps = [text for other in (form, "tagged", "json") for _, text in pieces(other, [TEA, ("other", {})])]
    scraps += ["```", "`", "\n", "\r\n", " ", "'", "}", "[", ",", "</param", "</think>", '{"arguments": ', "shell"]
    for _ in range(CASES // 8):
        found = [text for _, text in pieces(form, some_calls(form, rng))]
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(found) + 1)
            found[at : at + rng.randrange(3)] = rng.choices(scraps, k=rng.randrange(3))
        options = {"part": rng.choice(["content", "reasoning"]), "cut": rng.random() < 0.3}
        options |= rng.choice([{}, {"guided": True, "tools": [replace(tool, strict=True) for tool in TOOLS]}])
        parts = read(form, "".join(found), **options)
        assert all(isinstance(part, CallStart) or part.text for part in parts)


@pytest.mark.parametrize("part", ["content", "reasoning"])
@pytest.mark.parametrize(
    "unit",
    [
        damaged("tagged", [TEA], "dropped", None, everywhere=True),
        written("tagged", [("other", {"a": "b"})]),
        "x <function=shell><parameter=command>",
        '{"arguments": [',
    ],
    ids=["dropped", "undeclared", "unclosed", "nameless"],
)
def test_work_stays_linear_when_every_call_is_in_doubt(unit, part):
    def work(repeats):
        parser = parser_of("tagged", part)
        return steps(lambda: (parser.feed(unit * repeats + "."), parser.finish()))

    assert work(3000 // len(unit) * 3) < 4 * work(3000 // len(unit))


@pytest.mark.parametrize("form", ["tagged", "json", "laguna", "deepseek4"])
def test_a_call_in_a_sentence_is_talk_unless_it_ends_the_line(form):
    call = written(form, [STATUS])
    for text in (f"I could send {call} but will not.", f"Never run {call}."):
        assert said(form, text) == Said("", text, [])
    assert said(form, f"Here it is: {call}").calls == said(form, f"Here it is: {call}\nDone.").calls == [STATUS]


@pytest.mark.parametrize("form", ["tagged", "json", "laguna", "deepseek4"])
def test_texts_before_and_after_a_call_stay_apart(form):
    reply = said(form, f"Let me look.\n\n{written(form, [STATUS])}\n\nThen I check.")
    assert (reply.content.splitlines()[-1], reply.calls) == ("Then I check.", [STATUS])


@pytest.mark.parametrize("form", ["tagged", "json"])
@pytest.mark.parametrize("fence", ["```json", "```"])
def test_json_that_is_fenced_within_the_tags_is_a_call(form, fence):
    call = json.dumps({"name": STATUS[0], "arguments": STATUS[1]})
    assert said(form, f"<tool_call>\n{fence}\n{call}\n```\n</tool_call>") == Said("", "", [STATUS])


def test_a_tagged_null_is_null_where_the_schema_is_nullable():
    tool = replace(TOOLS[1], parameters={"properties": {"command": {"type": "string", "nullable": True}}})
    assert said("tagged", written("tagged", [("shell", {"command": None})]), tools=[tool]).calls[0][1] == {
        "command": None
    }

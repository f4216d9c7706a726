import gc
import weakref

import pytest

from lanewise.core.client.chats import reply_parser
from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.replies.parts import Content, Reasoning
from lanewise.families.llama.chat import markup as llama_markup
from lanewise.families.qwen35.chat import markup as qwen35_markup
from tests.support import chat_templates as templates
from tests.support.chat_forms import (
    ASK,
    CALLING_FORMS,
    REASONING_FORMS,
    WEATHER,
    Said,
    asking,
    parser_for,
    parts_of,
    rendered,
    thought_tags,
    tokenizer_for,
)
from tests.support.chat_models import chat_tokenizer
from tests.support.requests import request_for

SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Sunny."}
NOTE = {"role": "developer", "content": "Mind the time."}
CALL = Said("Look it up.", "", [("weather", {"city": "0080"})]).message()
ANSWER = Said("So.", "It is sunny.").message()
QWEN = ["tagged", "qwen35"]


def request_in(form, *messages, **fields):
    return request_for(tokenizer_for(form), asking(messages=messages or [ASK], **fields))


def starts(longer, shorter):
    return longer[: len(shorter)] == shorter


@pytest.mark.parametrize("form", CALLING_FORMS)
def test_late_system_messages_stay_in_place_and_each_prompt_of_a_tool_loop_extends_the_last(form):
    messages, earlier = [SYSTEM, ASK, NOTE], ""
    for turn in range(1, 4):
        text = rendered(form, asking(messages=messages, thinking=None if form == "bare" else True))
        assert starts(text, earlier)
        assert text.count("Mind the time.") == turn
        assert text.rindex("Mind the time.") > text.rfind("Sunny.")
        messages, earlier = [*messages, CALL, RESULT, NOTE], text


@pytest.mark.parametrize("form", QWEN)
def test_a_note_after_a_result_is_not_put_in_the_tools_mouth(form):
    text = rendered(form, asking(messages=[ASK, CALL, RESULT, NOTE]))
    assert "<tool_response>\nSunny.\n</tool_response>\n\nMind the time.<|im_end|>" in text


@pytest.mark.parametrize("form", QWEN)
def test_a_template_that_demands_a_question_gets_an_empty_one(form):
    assert request_in(form, SYSTEM).prompt == request_in(form, SYSTEM, ASK | {"content": ""}).prompt


def test_a_template_that_wants_only_alternating_turns_gets_them():
    check = (
        "{% for m in messages %}{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    )
    tokenizer = chat_tokenizer(check + templates.PLAIN, llama_markup)
    text = tokenizer.decode(request_for(tokenizer, Chat([SYSTEM, ASK, NOTE])).prompt)
    assert text.startswith("<|im_start|>user\nBe brief.\n\nWhat is the weather?\n\nMind the time.<|im_end|>")


@pytest.mark.parametrize("form", CALLING_FORMS)
def test_markup_in_any_text_of_a_request_adds_no_token_of_the_structure(form):
    tokenizer = tokenizer_for(form)
    added = {token for text in tokenizer.structural_tokens for token in tokenizer.encode(text)}

    def structure(text):
        tool = Tool("f", text, {"type": "object", "properties": {text: {"description": text}}})
        turns = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        turns += [Said(text, text, [("f", {text: [text], "b": text})]).message()]
        turns += [{"role": role, "content": text} for role in ("tool", "system")]
        return [token for token in request_in(form, *turns, tools=[tool]).prompt if token in added]

    assert structure("x" + "".join(sorted(tokenizer.added_tokens)) + "\ufdd0\ufdd3") == structure("x")


@pytest.mark.parametrize("form", QWEN)
def test_reasoning_may_come_back_under_either_name_or_in_its_tags(form):
    replies = [{"reasoning_content": "So."}, {"reasoning": "So."}, {"content": "<think>\nSo.\n</think>\n\nYes"}]
    (text,) = {rendered(form, Chat([ASK, {"role": "assistant", "content": "Yes"} | reply])) for reply in replies}
    assert text.endswith("<think>\nSo.\n</think>\n\nYes<|im_end|>\n<|im_start|>assistant\n<think>\n")


def test_arguments_that_were_cut_off_do_not_end_the_conversation():
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Os'}}]}
    assert '{"city": "Os' in rendered("tagged", asking(messages=[ASK, cut, RESULT]))


@pytest.mark.parametrize("form", ["tagged", "qwen35", "json"])
@pytest.mark.parametrize(
    ("begun", "tail", "parts"),
    [
        ({"content": "It is "}, "<think>\n\n</think>\n\nIt is ", [Content("\na</think>b")]),
        ({"content": "It", "reasoning_content": "So."}, "<think>\nSo.\n</think>\n\nIt", [Content("\na</think>b")]),
        ({"content": "<think>\nSo"}, "<think>\nSo", [Reasoning("\na"), Content("b")]),
    ],
)
def test_a_reply_goes_on_from_where_the_final_message_stops(form, begun, tail, parts):
    chat = Chat([ASK, {"role": "assistant"} | begun], continued=True)
    assert rendered(form, chat).endswith(f"?<|im_end|>\n<|im_start|>assistant\n{tail}")
    assert parts_of(parser_for(form, chat), "\na</think>b") == parts


@pytest.mark.parametrize("form", REASONING_FORMS)
def test_thinking_is_turned_on_and_off_whether_or_not_the_template_has_a_switch(form):
    on, off, (opener, closer) = asking(thinking=True), asking(thinking=False), thought_tags(form)
    assert parts_of(parser_for(form, on), f"a{closer}b") == [Reasoning("a"), Content("b")]
    assert rendered(form, on).rstrip().endswith(opener)
    assert rendered(form, off).rstrip().endswith(closer)
    assert request_in(form, thinking=False).thinking is None
    assert request_in(form, effort="none").prompt == request_in(form, thinking=False).prompt


def test_whitespace_that_the_prompts_last_tag_is_owed_is_not_content():
    tokenizer, chat = tokenizer_for("laguna-xs"), Chat([ASK])
    assert parts_of(reply_parser(tokenizer, chat, request_for(tokenizer, chat)), "\n\nYes") == [Content("\nYes")]


def test_an_effort_goes_to_a_template_that_reads_it_and_is_otherwise_a_budget():
    budgets = [request_in("tagged", effort=effort).thinking.budget for effort in ("low", "high", "max", None)]
    assert budgets == [2048, 32768, None, None]
    assert request_in("tagged", effort="low", reasoning_budget=7).thinking.budget == 7
    assert request_in("deepseek4", effort="high").thinking.budget is None
    assert "Reasoning Effort" in rendered("deepseek4", asking(effort="high"))


def test_a_model_that_does_not_reason_keeps_within_any_effort_or_budget():
    assert request_in("plain", tools=[], effort="high", reasoning_budget=9).thinking is None


def test_a_text_that_ends_a_turn_stops_the_reply_as_a_token_or_spelt_out():
    assert request_in("laguna").ends == ("</assistant>",)
    assert set(tokenizer_for("laguna").encode("</assistant>")) <= tokenizer_for("laguna").stop_ids


def test_tools_that_may_not_be_called_leave_the_prompt_as_it_was():
    assert request_in("tagged", tool_choice="none").prompt == request_in("tagged").prompt
    assert request_in("plain", tool_choice="none").prompt == request_in("plain", tools=[]).prompt


def test_tools_are_refused_if_the_template_drops_them_though_the_family_knows_calls():
    with pytest.raises(RequestError, match="cannot call tools"):
        request_for(chat_tokenizer(templates.PLAIN, qwen35_markup), asking())


@pytest.mark.parametrize(
    ("form", "fields", "field"),
    [
        ("plain", {}, "tools"),
        ("tagged", {"tools": [WEATHER, WEATHER]}, "tools"),
        ("tagged", {"tools": [Tool("a>b")]}, "tools"),
        ("tagged", {"tools": [Tool("a", parameters=[])]}, "tools"),
        ("tagged", {"tools": [], "tool_choice": "required"}, "tool_choice"),
        ("tagged", {"tool_choice": Tool("other")}, "tool_choice"),
        ("tagged", {"tool_choice": "any"}, "tool_choice"),
        ("tagged", {"effort": "huge"}, "reasoning_effort"),
        ("tagged", {"effort": "none", "thinking": True}, "reasoning_effort"),
        ("tagged", {"reasoning_budget": -1}, "reasoning_budget"),
        ("tagged", {"continued": True}, "messages"),
        ("tagged", {"messages": [ASK, CALL | {"tool_calls": [{"id": "c"}]}]}, "messages[1].tool_calls[0]"),
        ("tagged", {"messages": [ASK, CALL | {"reasoning_content": 1}]}, "messages[1].reasoning_content"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_field(form, fields, field):
    with pytest.raises(RequestError) as refusal:
        request_for(tokenizer_for(form), asking(**fields))
    assert refusal.value.field == field


@pytest.mark.parametrize("form", QWEN)
def test_checkpoints_follow_the_system_turn_the_first_reply_to_the_question_and_this_replys_header(form):
    request = request_in(form, SYSTEM, ASK, ANSWER, ASK | {"content": "And now?"}, CALL, RESULT, NOTE)
    system, first, this = (
        tokenizer_for(form).decode(request.prompt[:checkpoint]) for checkpoint in request.checkpoints
    )
    assert system.endswith("Be brief.<|im_end|>\n<|im_start|>user\n")
    assert first.endswith("And now?<|im_end|>\n<|im_start|>assistant\n")
    assert this.endswith("Mind the time.<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("form", [*CALLING_FORMS, "channels"])
def test_later_prompts_share_what_each_checkpoint_promises(form):
    opening, call = [SYSTEM, ASK, ANSWER, ASK], CALL | {"reasoning_content": "Hm."}
    first, loop = request_in(form, *opening), request_in(form, *opening, call, RESULT, call, RESULT)
    system, question, reply = loop.checkpoints
    assert first.checkpoints == (system, question)
    assert len(first.prompt) - 8 <= question < len(first.prompt)
    assert len(loop.prompt) - 8 <= reply < len(loop.prompt)
    assert starts(request_in(form, SYSTEM, ASK | {"content": "Other."}).prompt, loop.prompt[:system])
    for content in ("Reworded.", "\n\nSpaced", "<b>", ""):
        later = request_in(form, *opening, {"role": "assistant", "content": content}, ASK)
        assert starts(later.prompt, first.prompt[:question])


def test_a_tokenizer_that_has_served_is_freed():
    tokenizer = chat_tokenizer(templates.TAGGED, qwen35_markup)
    tokenizer.warm_up()
    request_for(tokenizer, asking(tool_choice="required"))
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None

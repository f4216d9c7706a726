"""Templates of other kinds than their families' own: each gets tools, calls, results and reasoning as it takes them."""

import json
import random
from dataclasses import replace

import pytest

from lanewise.core.client.chats import reply_parser
from lanewise.core.text.chat import Chat
from lanewise.core.text.markup import FUNCTION_TAGS, JSON_IN_TAGS
from lanewise.families.llama.chat import markup as llama
from lanewise.families.qwen3 import markup as qwen3
from lanewise.families.smollm3 import markup as smollm3
from tests.support import chat_templates as templates
from tests.support.chat_forms import ASK, WEATHER, Said, asking, parts_of
from tests.support.chat_models import chat_tokenizer
from tests.support.mutation import CASES
from tests.support.requests import request_for

SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Sunny."}
TWO_CALLS = Said(calls=[("weather", {"city": "Oslo", "days": [2]}), ("clock", {})])
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def strict(call, start="", between="", end=""):
    """A template of Mistral's kind, with calls that are written so."""
    fields = {"NAME": "call.function.name", "ARGUMENTS": "call.function.arguments | tojson", "IDENT": "call.id"}
    for field, expression in fields.items():
        call = call.replace(field, "{{ " + expression + " }}")
    each = "{% for call in turn.tool_calls %}" + call + "{{ '" + between + "' if not loop.last }}{% endfor %}"
    return templates.STRICT.replace("CALLS", start + each + end)


_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}TEXT{% endfor %}"
_ONE_CALL = "{% for turn in messages if turn.tool_calls | length > 1 %}{{ raise_exception('One call.') }}{% endfor %}"
SHOWN = {
    "list with ids": strict('{"name": "NAME", "arguments": ARGUMENTS, "id": "IDENT"}', "[TOOL_CALLS][", ", ", "]"),
    "id in a tag": strict("[TOOL_CALLS]NAME[CALL_ID]IDENT[ARGS]ARGUMENTS"),
    "no closer": strict("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
    "text arguments": strict("<function=NAME>{{ '' + call.function.arguments }}</function>"),
    "tagged": strict(
        '<use name="NAME">' + _EACH_ARGUMENT.replace("TEXT", '<arg name="{{ key }}">{{ value }}</arg>') + "</use>",
        "<uses>",
        " ",
        "</uses>",
    ),
    "tools always": "{% for tool in tools %}{% endfor %}" + templates.JSON,
}
OTHERS = {
    "in content": templates.IN_CONTENT,
    "listed": templates.LISTED,
    "python": strict("NAME(" + _EACH_ARGUMENT.replace("TEXT", "{{ key }}={{ value }} ") + ")"),
    "results only": templates.PLAIN.replace("in messages", "in messages if turn.role in ['user', 'assistant', 'tool']"),
    "one call": _ONE_CALL + templates.BARE,
}
WITHOUT_TOOLS = {
    "plain": templates.PLAIN,
    "two roles": templates.PLAIN.replace("in messages", "in messages if turn.role in ['user', 'assistant']"),
}
ALL = SHOWN | OTHERS | WITHOUT_TOOLS | {"qwen35": templates.TAGGED}


def text_of(tokenizer, chat):
    return tokenizer.decode(request_for(tokenizer, chat).prompt)


def read(tokenizer, chat, reply):
    return Said.of(parts_of(reply_parser(tokenizer, chat, request_for(tokenizer, chat)), reply))


def after(chat, said):
    message = said.message()
    for index, call in enumerate(message["tool_calls"]):
        call["id"] = f"call_with_a_long_id_{index}"
    results = [RESULT | {"tool_call_id": call["id"]} for call in message["tool_calls"]]
    return replace(chat, messages=[*chat.messages, message, *results])


@pytest.mark.parametrize("kind", [*SHOWN, "in content", "listed", "python", "results only"])
def test_calls_are_read_as_the_next_prompt_shows_them(kind):
    tokenizer, chat = chat_tokenizer(ALL[kind], llama), asking()
    prompt, later = text_of(tokenizer, chat), text_of(tokenizer, after(chat, TWO_CALLS))
    assert WEATHER.description in prompt
    assert later.startswith(prompt)
    assert later.count("Sunny.") == 2
    assert read(tokenizer, chat, later.removeprefix(prompt).partition("<|im_end|>")[0]) == TWO_CALLS


@pytest.mark.parametrize("kind", ALL)
def test_only_a_template_whose_form_cannot_be_told_has_one_taught(kind):
    chat = asking(tools=[]) if kind in WITHOUT_TOOLS else asking()
    assert ("To call a tool" in text_of(chat_tokenizer(ALL[kind], llama), chat)) == (kind in ("python", "results only"))


def test_the_template_decides_the_form_whatever_the_family():
    assert chat_tokenizer(templates.JSON, qwen3).markup.calls == JSON_IN_TAGS
    assert chat_tokenizer(templates.TAGGED, qwen3).markup.calls == FUNCTION_TAGS


@pytest.mark.parametrize(
    ("thinking", "reply"),
    [
        (None, f"<think>\nLook it up.\n</think>\n\n{JSON_CALL}"),
        (True, f"Look it up.\n</think>\n\nOne moment.\n{JSON_CALL}\n{JSON_CALL}"),
        (False, JSON_CALL),
    ],
)
def test_a_reply_that_is_kept_in_content_comes_back_token_for_token(thinking, reply):
    tokenizer, chat = chat_tokenizer(templates.IN_CONTENT, smollm3), asking(messages=[SYSTEM, ASK], thinking=thinking)
    for _ in range(2):
        spoken = (*request_for(tokenizer, chat).prompt, *tokenizer.encode(reply + "<|im_end|>"))
        chat = after(chat, read(tokenizer, chat, reply))
        assert request_for(tokenizer, chat).prompt[: len(spoken)] == spoken


def test_ids_that_a_template_rejects_are_replaced_in_calls_and_results_alike():
    text = text_of(chat_tokenizer(SHOWN["list with ids"], llama), after(asking(), TWO_CALLS))
    ids = [call["id"] for call in json.loads(text.partition("[TOOL_CALLS]")[2].partition("<|im_end|>")[0])]
    assert text.endswith("".join(f"[RESULT]{call_id}: Sunny.[/RESULT]" for call_id in ids))
    assert len(set(ids)) == 2


def test_a_template_for_one_call_at_a_time_gets_each_with_its_result():
    text = text_of(chat_tokenizer(OTHERS["one call"], llama), after(asking(), TWO_CALLS)).partition(ASK["content"])[2]
    assert (
        text.index('{"name": "weather"') < text.index("Sunny.") < text.index('{"name": "clock"') < text.rindex("Sunny.")
    )


def test_a_question_may_follow_a_result_and_the_calls_keep_their_form():
    chat = after(asking(), TWO_CALLS)
    tokenizer = chat_tokenizer(SHOWN["no closer"], llama)
    assert text_of(tokenizer, replace(chat, messages=[*chat.messages, ASK])).startswith(text_of(tokenizer, chat))


@pytest.mark.parametrize("kind", ALL)
def test_no_order_of_messages_is_refused_or_loses_a_text(kind):
    tokenizer, rng = chat_tokenizer(ALL[kind], llama), random.Random(0)
    for _ in range(CASES // 8):
        messages, words = [], []
        for index in range(rng.randint(2, 6)):
            role, word = (
                rng.choice(["system", "user", "assistant", "call", "tool", "function", "critic", "empty"]),
                f"w{index}w",
            )
            if role == "call":
                messages.append(Said(calls=[("gone", {"a": word}), ("clock", {})]).message() | {"content": None})
            else:
                messages.append({"role": "assistant"} if role == "empty" else {"role": role, "content": word})
            words += [word] * (role != "empty")
        tools = [] if kind in WITHOUT_TOOLS else rng.choice([[], [WEATHER]])
        text = text_of(tokenizer, Chat([*messages, ASK, ASK], tools=tools))
        assert [word for word in words if word not in text] == []

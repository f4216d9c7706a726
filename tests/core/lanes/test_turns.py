"""Conversations through the real loop, on a random model with recurrent layers and a template that drops reasoning."""

import json

import jsonschema
import pytest

from lanewise.core.client.thread_client import ThreadClient
from lanewise.core.options import Options
from lanewise.core.startup.assembly import serving_loop
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.replies.parts import CallArguments, CallStart, Content, Reasoning
from tests.support.chat_models import chat_model
from tests.support.scripted_lanes import eventually

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "007"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = Tool("get_weather", "The weather.", SCHEMA)
SYSTEM = {"role": "system", "content": "You are a careful assistant. " * 8}
REPLY_START = "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def client(tmp_path_factory, device):
    options = Options(str(chat_model(tmp_path_factory.mktemp("model"))), device=device, context=2048)
    with ThreadClient(serving_loop, options) as client:
        yield client


def answer(client, chat, **controls):
    """The reply's parts and the text that was cached, once it is known to be the reply of a plain, fresh start."""
    controls = {"seed": 1, "max_tokens": 200} | controls
    request = client.prepare(chat, controls)
    updates = list(client.updates(request))
    plain = list(client.updates(client.prepare(chat, controls | {"cache": False, "draft": False})))
    assert [value for u in updates for value in u.logprobs] == [value for u in plain for value in u.logprobs]
    parser = client.parser(chat, request)
    parts = [*parser.feed("".join(update.text for update in updates)), *parser.finish()]
    return parts, client.tokenizer.decode(request.prompt[: updates[-1].finish.cached_tokens])


def text_of(parts, kind):
    return "".join(part.text for part in parts if isinstance(part, kind))


def user(text):
    return {"role": "user", "content": text}


def test_a_turn_after_a_reworded_reply_resumes_at_the_start_of_that_reply(client):
    asked = [SYSTEM, user("Which tool should I call?")]
    answer(client, Chat(asked), max_tokens=5)
    _, cached = answer(client, Chat([*asked, {"role": "assistant", "content": "Hello"}, user("Yes")]), max_tokens=5)
    assert cached.endswith(f"Which tool should I call?<|im_end|>\n{REPLY_START}")


def test_another_conversation_with_the_same_system_text_resumes_after_it(client):
    answer(client, Chat([SYSTEM, user("Hello world!")]), max_tokens=1)
    _, cached = answer(client, Chat([SYSTEM, user("Read the file.")]), max_tokens=1)
    assert cached.endswith("assistant.<|im_end|>\n<|im_start|>user\n")


def test_a_tool_loop_resumes_in_its_last_turn_and_the_next_question_where_reasoning_is_dropped(client):
    messages, controls = [SYSTEM, user("What is the weather?")], {"tools": [WEATHER], "parallel_calls": False}
    for turn in range(3):
        parts, cached = answer(client, Chat(messages, tool_choice=WEATHER, reasoning_budget=4, **controls), seed=turn)
        assert cached.count(REPLY_START) == turn
        assert [part.name for part in parts if isinstance(part, CallStart)] == ["get_weather"]
        jsonschema.validate(json.loads(arguments := text_of(parts, CallArguments)), SCHEMA)
        call = {"id": f"call{turn}", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
        messages.append({"role": "assistant", "reasoning_content": text_of(parts, Reasoning), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"call{turn}", "content": "Rain"})
    _, cached = answer(client, Chat([*messages, user("And then?")], **controls), max_tokens=1)
    assert cached.endswith(f"What is the weather?<|im_end|>\n{REPLY_START}")


def tool_loop(question, **reasoning):
    """The messages of each request."""
    messages, requests = [SYSTEM, user(question)], []
    for turn in range(3):
        requests.append(list(messages))
        call = {"id": f"call{turn}", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
        messages.append({"role": "assistant", "tool_calls": [call], **reasoning})
        messages.append({"role": "tool", "tool_call_id": f"call{turn}", "content": "Rain. " * 30})
    return requests


def test_without_thinking_the_next_question_resumes_at_the_end_of_a_tool_loop(client):
    for messages in (requests := tool_loop("Is it raining?")):
        answer(client, Chat(messages, tools=[WEATHER], thinking=False), max_tokens=1)
    messages = [*requests[-1], {"role": "assistant", "content": "Yes."}, user("And then?")]
    _, cached = answer(client, Chat(messages, tools=[WEATHER], thinking=False), max_tokens=1)
    assert (cached.count("Rain."), cached.endswith(REPLY_START)) == (60, True)


def test_idle_time_computes_a_tool_loop_without_the_reasoning_that_the_next_question_drops(client):
    chat = Chat(tool_loop("Will it rain?", reasoning_content="Let me think.")[-1], tools=[WEATHER])
    answer(client, chat, max_tokens=1)
    eventually(lambda: not client.stats.lanes)
    before = client.stats.cache.prefixes, client.stats.totals.rows
    client.expect_question(chat, client.prepare(chat, {}))
    eventually(lambda: client.stats.totals.rows > before[1] + 200 and client.stats.cache.prefixes > before[0])
    messages = [*chat.messages, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, user("And then?")]
    _, cached = answer(client, Chat(messages, tools=[WEATHER]), max_tokens=1)
    assert (cached.count("Rain."), "think" in cached) == (60, False)


@pytest.mark.parametrize("seed", range(4))
def test_content_follows_its_schema_after_reasoning_that_was_cut_short_anywhere(client, seed):
    parts, _ = answer(client, Chat([user("The weather?")], schema=SCHEMA, reasoning_budget=3 * seed), seed=seed)
    jsonschema.validate(json.loads(text_of(parts, Content)), SCHEMA)

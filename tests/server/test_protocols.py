import json

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from lanewise.core.text.prompts.messages import note_for
from tests.support.wire import call

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def streamed(client, path, **body):
    response = client.post(path, json={"stream": True, **body})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_the_model_is_listed_and_the_server_is_healthy(client):
    (listed,) = client.get("/v1/models").json()["data"]
    assert Model.model_validate(listed).id == "script"
    assert client.get("/v1/models/script").json() == listed
    assert client.get("/health").json() == {"status": "ok"}


def test_the_newer_limit_wins(client, lanes):
    client.post(CHAT, json={"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 2}).raise_for_status()
    assert lanes.requests[-1].max_tokens == 2


def test_nulls_unknown_fields_and_controls_that_ask_for_nothing_are_accepted(client):
    nulls = dict.fromkeys(["temperature", "stop", "stream", "logit_bias", "n", "tools", "stream_options", "seed"])
    idle = {"functions": [{"name": "f"}], "function_call": "none", "n": 1, "response_format": {"type": "text"}}
    for extra in (nulls, idle, {"model": "gpt-4", "user": "me", "novel": [1], "tools": []}):
        assert client.post(CHAT + "?beta=true", json={"messages": HELLO, "max_tokens": 1, **extra}).status_code == 200


def test_half_a_surrogate_pair_is_read_as_a_replacement_character(client, lanes):
    for text in ("cut \ud83d", "cut \ufffd"):
        body = json.dumps({"messages": [{"role": "user", "content": text}], "max_tokens": 1})
        client.post(CHAT, content=body, headers={"content-type": "application/json"}).raise_for_status()
    assert lanes.requests[-2].prompt == lanes.requests[-1].prompt


def test_a_reply_reports_its_usage_seed_and_drafts(client, lanes):
    reply = client.post(CHAT, json={"messages": HELLO, "max_tokens": 4}).json()
    usage, request = ChatCompletion.model_validate(reply).usage, lanes.requests[-1]
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(request.prompt), 4)
    assert usage.total_tokens == len(request.prompt) + 4
    assert reply["lanewise"] == {"seed": request.sampling.seed, "rounds": 4, "drafted": 3, "accepted": 2}


def test_chat_chunks_come_as_role_then_text_then_finish_then_usage(client):
    chunks = streamed(client, CHAT, messages=HELLO, max_tokens=4, stream_options={"include_usage": True})
    role, *texts, finish, usage = map(ChatCompletionChunk.model_validate, chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert role.choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in texts] == ["system", "\n", "You"]
    assert [chunk.choices[0].finish_reason for chunk in (role, *texts, finish)] == [None] * 4 + ["length"]
    assert (usage.choices, usage.usage.completion_tokens, finish.usage) == ([], 4, None)


def test_no_usage_chunk_comes_unasked(client):
    assert all(chunk["choices"] for chunk in streamed(client, CHAT, messages=HELLO, max_tokens=2))


def test_a_stop_string_is_left_out_whether_streamed_or_not(client):
    body = {"prompt": "one two three four", "stop": ["o thr"]}
    (choice,) = Completion.model_validate(client.post(COMPLETIONS, json=body).json()).choices
    assert (choice.text, choice.finish_reason) == ("one tw", "stop")
    assert "".join(chunk["choices"][0]["text"] for chunk in streamed(client, COMPLETIONS, **body)) == "one tw"


@pytest.mark.parametrize("prompt", ["a<|im_end|>", ["a<|im_end|>"], [81, 2], [[81, 2]]])
def test_a_raw_prompt_is_text_with_control_tokens_or_ids(client, lanes, prompt):
    client.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
    assert lanes.requests[-1].prompt == (81, 2)


def test_chat_logprobs_have_an_entry_for_every_token_streamed_or_not(client):
    body = {"messages": HELLO, "max_tokens": 2, "logprobs": True, "top_logprobs": 2}
    reply = client.post(CHAT, json=body).json()
    control, word = ChatCompletion.model_validate(reply).choices[0].logprobs.content
    assert (control.token, control.bytes) == ("<|im_start|>", None)
    assert (word.token, word.bytes, word.logprob) == ("system", list(b"system"), -0.5)
    assert [(top.token, top.logprob) for top in word.top_logprobs] == [("system", -0.5), ("<|endoftext|>", -9999)]
    parts = [chunk["choices"][0]["logprobs"] for chunk in streamed(client, CHAT, **body)]
    assert [entry for part in parts if part for entry in part["content"]] == reply["choices"][0]["logprobs"]["content"]


def test_completion_logprobs_give_offsets_in_characters(client):
    reply = client.post(COMPLETIONS, json={"prompt": "a日 b", "max_tokens": 4, "logprobs": 0}).json()
    logprobs = Completion.model_validate(reply).choices[0].logprobs
    assert logprobs.tokens == ["a", r"\xe6\x97", r"\xa5", " b"]
    assert logprobs.text_offset == [0, 1, 1, 2]
    assert logprobs.top_logprobs[0] == {"a": -0.5}


def test_tokenize_gives_the_ids_of_a_request_and_detokenize_their_text(client, lanes):
    for path, body in [(COMPLETIONS, {"prompt": "a日<|im_end|>"}), (CHAT, {"messages": HELLO})]:
        client.post(path, json=body | {"max_tokens": 1}).raise_for_status()
        counted = client.post("/tokenize", json=body).json()
        assert (tuple(counted["tokens"]), counted["count"]) == (lanes.requests[-1].prompt, len(counted["tokens"]))
    tokens = client.post("/tokenize", json={"content": "a日<|im_end|>"}).json()
    assert client.post("/detokenize", json=tokens).json() == {"prompt": "a日<|im_end|>", "content": "a日<|im_end|>"}


def test_a_final_assistant_message_is_a_finished_turn_unless_it_is_to_be_continued(client, lanes):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Good"}], "max_tokens": 1}
    client.post(CHAT, json=body).raise_for_status()
    assert lanes.prompt.endswith("Good<|im_end|>\n<|im_start|>assistant\n")
    client.post(CHAT, json=body | {"continue_final_message": True, "add_generation_prompt": False}).raise_for_status()
    assert lanes.prompt.endswith("assistant\nGood")


def test_only_allowed_tools_are_shown_and_none_gives_no_call(chatting, model):
    tools = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    narrowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    model.say(*["</think>" + call("second")] * 2)
    body = {"messages": HELLO, "tools": tools}
    assert '"tool_calls"' in chatting[0].post(CHAT, json=body | {"tool_choice": narrowed}).text
    assert '"first"' not in model.prompt
    assert '"tool_calls"' not in chatting[0].post(CHAT, json=body | {"tool_choice": "none"}).text


def test_an_image_in_a_tool_message_becomes_a_note(chatting, model):
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    chatting[0].post(CHAT, json={"messages": [*HELLO, result], "max_tokens": 1}).raise_for_status()
    assert note_for("image_url") in model.prompt


def test_prompts_are_not_logged(client, caplog):
    with caplog.at_level("DEBUG", "lanewise"):
        client.post(COMPLETIONS, json={"prompt": "swordfish", "max_tokens": 3})
    assert "3 reply tokens" in caplog.text
    assert "3 rounds, 2 of 3 drafts accepted" in caplog.text
    assert "sword" not in caplog.text

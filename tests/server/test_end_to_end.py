"""The official SDKs against `lanewise serve` with real weights. LANEWISE_TEST_MODEL can name another SmolLM2."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.models import smollm2
from tests.support.wire import WIRES, MessagesWire

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
REPETITIVE = "red green blue yellow, " * 6


@pytest.fixture(scope="module")
def server(device):
    target = os.environ.get("LANEWISE_TEST_MODEL") or str(smollm2())
    flags = ["--target", target, "--device", device, "--port", "0", "--context", "4096"]
    command = [sys.executable, "-m", "tests.support.uncalibrated", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            log = [""]
            while not log[-1].startswith("Serving"):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            assert f" on {device}" in log[-1]
            yield process, log[-1].split()[-1]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=server[1], api_key="local", max_retries=0, timeout=120) as client:
        yield client


def ask(sdk, **controls):
    raw = sdk.chat.completions.with_raw_response.create(model="any", messages=QUESTION, **controls)
    return ChatCompletion.model_validate_json(raw.text)


def complete(sdk, prompt, **controls):
    raw = sdk.completions.with_raw_response.create(model="any", prompt=prompt, **controls)
    return Completion.model_validate_json(raw.text)


def test_the_model_answers_and_its_tokens_are_counted_exactly(sdk):
    reply = ask(sdk, temperature=0, max_tokens=32000, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert reply.model == sdk.models.list().data[0].id
    *words, end = choice.logprobs.content
    assert ("".join(word.token for word in words), end.token) == (choice.message.content, "<|im_end|>")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, len(words) + 1)
    assert all(
        (word.token, word.logprob) == (word.top_logprobs[0].token, word.top_logprobs[0].logprob) for word in words
    )


def test_a_stream_with_the_reported_seed_repeats_the_reply(sdk):
    reply = ask(sdk, max_tokens=12, temperature=1.5, extra_body={"cache": False})
    controls = {"max_tokens": 12, "temperature": 1.5, "seed": reply.lanewise["seed"], "extra_body": {"cache": False}}
    stream = sdk.chat.completions.create(
        model="any", messages=QUESTION, stream=True, stream_options={"include_usage": True}, **controls
    )
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    assert last.usage == reply.usage


def test_drafts_save_rounds_and_change_nothing(sdk):
    controls = {"temperature": 0, "max_tokens": 16, "logprobs": 1}
    drafted = complete(sdk, REPETITIVE, **controls)
    plain = complete(sdk, REPETITIVE, extra_body={"draft": False}, **controls)
    assert drafted.choices == plain.choices
    assert (plain.lanewise["drafted"], plain.lanewise["rounds"]) == (0, 16)
    assert drafted.lanewise["rounds"] < 16


def test_concurrent_replies_are_the_solo_replies(sdk):
    def reply(seed):
        return complete(sdk, "Once upon a time" + "," * seed, seed=seed, max_tokens=6, logprobs=0).choices

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reply, range(3))) == [reply(seed) for seed in range(3)]


def test_a_stop_string_ends_a_streamed_completion(sdk):
    stream = sdk.completions.create(
        model="any", prompt="1, 2, 3, 4,", temperature=0, stop=", 7", max_tokens=30, stream=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (" 5, 6", "stop")


def test_the_sdk_sees_an_overflow_as_a_bad_request(sdk):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(sdk, [5] * 5000)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("kind", WIRES)
def test_a_schema_gives_valid_json_and_drafts_do_not_change_it(server, kind):
    properties = {"city": {"type": "string", "maxLength": 12}, "is_on_the_coast": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    wire = kind(server[1].removesuffix("/v1"), stream=True)
    body = wire.question(QUESTION[0]["content"]) | wire.schema(schema) | {"seed": 3, wire.limit: 64}
    drafted, plain = wire.send(body), wire.send(body | {"draft": False})
    jsonschema.validate(json.loads(drafted.content), schema)
    assert (drafted.content, drafted.end) == (plain.content, wire.stopped)


def test_a_second_turn_resumes_after_the_first_reply_and_equals_a_fresh_one(sdk):
    controls = {"model": "any", "temperature": 0, "max_tokens": 16, "logprobs": True}
    messages = [{"role": "user", "content": "What is the capital of Norway?"}]
    first = sdk.chat.completions.create(messages=messages, **controls)
    messages += [first.choices[0].message.to_dict(), {"role": "user", "content": "And of Spain?"}]
    resumed = sdk.chat.completions.create(messages=messages, **controls)
    fresh = sdk.chat.completions.create(messages=messages, extra_body={"cache": False}, **controls)
    assert resumed.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert fresh.usage.prompt_tokens_details.cached_tokens == 0
    assert resumed.choices == fresh.choices


def test_requests_that_differ_only_in_their_attribution_share_the_whole_prompt(server):
    wire = MessagesWire(server[1].removesuffix("/v1"), stream=True)

    def ask_as(code, max_tokens):
        texts = (f"x-anthropic-billing-header: cc_version=2.1; cch={code};", "Answer in one word.")
        return wire.ask(system=[{"type": "text", "text": text} for text in texts], max_tokens=max_tokens)

    warming, second = ask_as("1a2b3", 0), ask_as("9f8e7", 2)
    assert (warming.reply_tokens, warming.end) == (0, "max_tokens")
    assert second.cached_tokens == second.prompt_tokens - 1 == warming.prompt_tokens - 1


def test_ctrl_c_fails_open_streams_and_ends_every_process_quietly(server, sdk):
    """Last, since it ends the server."""
    process, _ = server
    stream = sdk.completions.create(
        model="any", prompt="Once", stream=True, extra_body={"ignore_eos": True, "draft": False}
    )
    next(stream)
    os.killpg(process.pid, signal.SIGINT)
    with pytest.raises(openai.APIError, match="closed"):
        list(stream)
    log = process.communicate(timeout=30)[1]  # returns once the loop's process has let go of the pipe too
    assert process.returncode == 0
    assert "Traceback" not in log

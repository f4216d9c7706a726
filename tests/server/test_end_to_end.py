"""The official SDK against `lanewise serve` with real weights. LANEWISE_TEST_MODEL can name another SmolLM2."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.models import smollm2

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
REPETITIVE = "red green blue yellow, " * 6


@pytest.fixture(scope="module")
def server(device):
    target = os.environ.get("LANEWISE_TEST_MODEL") or str(smollm2())
    flags = ["--target", target, "--device", device, "--port", "0", "--context", "4096"]
    command = [sys.executable, "-m", "lanewise", "serve", *flags]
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
    reply = ask(sdk, max_tokens=12, temperature=1.5)
    controls = {"max_tokens": 12, "temperature": 1.5, "seed": reply.lanewise["seed"]}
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

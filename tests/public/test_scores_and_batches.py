"""`Engine`'s scores, batches, async calls and chats."""

import asyncio
import json
from contextlib import aclosing

import numpy as np
import pytest
import torch

from lanewise import Engine, GenerationError, RequestError, ToolCall
from lanewise.families.qwen35.chat import markup
from tests.support.chat_models import chat_model, chat_tokenizer
from tests.support.chat_templates import TAGGED
from tests.support.operation import scripted
from tests.support.scripted_lanes import FAILS_ALONE, NEVER_SPEAKS, eventually
from tests.support.wire import call

ASKED = [{"role": "user", "content": "Read the file"}]
SAMPLED = {"temperature": 1.0, "max_tokens": 6, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, device):
    target = chat_model(tmp_path_factory.mktemp("model"), "llama")
    with Engine(target, device=device, context=np.int64(256), parallel=3, no_drafts=True) as engine:
        yield engine


@pytest.fixture
def script(monkeypatch):
    """An engine that can reason and call tools, and the script behind it."""
    lanes = scripted(chat_tokenizer(TAGGED, markup), parallel=2)
    monkeypatch.setattr("lanewise.engine.serving_loop", lambda options, report: lanes)
    monkeypatch.setattr("lanewise.engine.download", lambda options: None)
    with Engine(synthetic="script") as engine:
        yield engine, lanes


def test_a_score_has_the_logprobs_of_the_reply_that_it_scores(engine):
    reply = engine.generate(ASKED, seed=1, top_logprobs=2, **SAMPLED)
    score = engine.score((ASKED, reply.token_ids), top_logprobs=2)
    assert (score.token_ids, score.logprobs, score.top_logprobs) == (
        reply.token_ids,
        reply.logprobs,
        reply.top_logprobs,
    )
    assert score.cached_tokens == len(reply.prompt_token_ids) - 1
    whole = engine.score(ids := reply.prompt_token_ids + reply.token_ids)
    assert (whole.token_ids, whole.logprobs[-6:], whole.top_logprobs) == (ids[1:], reply.logprobs, [])
    greedy = engine.generate("Hello", max_tokens=4, ignore_eos=True)
    assert engine.score(("Hello", greedy.token_ids)).ranks == [1] * 4


def test_a_list_of_texts_ids_or_pairs_gives_a_list_of_scores(engine):
    ids = engine.tokenizer.encode("Hello world")
    whole = engine.score("Hello world")
    texts = ["Hello world", ids, np.array(ids), ("Hello", " world"), ["Hello w", "orld"], (ids[:1], " world")]
    assert [(s.token_ids, s.logprobs) for s in engine.score(texts)] == [(ids[1:], whole.logprobs)] * 6
    assert engine.score(torch.tensor([ids, ids])) == engine.score(["Hello world"] * 2) == [whole] * 2
    assert (engine.score([]), engine.score([5]).logprobs, engine.score(("Hello", "")).logprobs) == ([], [], [])


@pytest.mark.parametrize(
    ("texts", "more", "cause"),
    [
        (("", "Hello"), {}, "a context must hold"),
        (["a", ""], {}, r"texts\[1\]: prompt must hold at least one token"),
        (ASKED, {}, "scored as a pair"),
        (("a", ASKED), {}, "a continuation must be"),
        ([1] * 257, {}, "prompt is too long"),
        (None, {}, "prompt must be"),
        ("a", {"top_logprobs": 21}, "^top_logprobs must be"),
        ("a", {"tools": TOOLS}, "tools needs a prompt of chat messages"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_its_cause(engine, texts, more, cause):
    with pytest.raises(RequestError, match=cause):
        engine.score(texts, **more)


def test_a_batch_gives_each_prompt_its_own_reply_in_order_and_shows_progress_if_asked(engine, capsys):
    prompts = ["Hello", ASKED, np.array([1, 2, 3])] * 3
    controls = [{"seed": index, "max_tokens": 9 - index} for index in range(9)]
    replies = engine.generate_batch(iter(prompts), controls, **SAMPLED, cache=False)
    assert capsys.readouterr().err == ""
    assert replies == [engine.generate(p, **SAMPLED | c, cache=False) for p, c in zip(prompts, controls, strict=True)]
    engine.generate_batch(prompts[:2], max_tokens=1, progress=True)
    assert "100%" in capsys.readouterr().err


def test_a_batch_is_checked_whole_fed_as_streams_end_and_cancelled_by_a_failure(script):
    engine, lanes = script
    for prompts, controls, cause in [
        (["a", []], None, r"prompts\[1\]"),
        ("ab", None, "a list"),
        (["a"], [], "1 dicts"),
        (["a"], 5, "1 dicts"),
    ]:
        with pytest.raises(RequestError, match=cause):
            engine.generate_batch(prompts, controls)
    assert not lanes.requests
    engine.generate_batch(["a"] * 12, max_tokens=20)
    assert lanes.widest_round == 2 * lanes.summary.parallel  # the script runs all that is submitted
    with pytest.raises(GenerationError, match="not finite"):
        engine.generate_batch(["a", "b"], [{"seed": NEVER_SPEAKS}, {"seed": FAILS_ALONE}])
    eventually(lambda: not lanes.busy)


def test_async_calls_give_the_replies_of_plain_ones(engine):
    async def both():
        replies = asyncio.gather(*(engine.agenerate("a", seed=seed, **SAMPLED) for seed in range(4)))
        return "".join([piece async for piece in engine.astream("a", seed=0, **SAMPLED)]), await replies

    text, replies = asyncio.run(both())
    assert replies == [engine.generate("a", seed=seed, **SAMPLED) for seed in range(4)]
    assert text == replies[0].text


def test_cancelling_a_task_or_closing_an_async_stream_cancels_the_reply(script):
    engine, lanes = script

    async def give_up():
        task = asyncio.create_task(engine.agenerate("a", seed=NEVER_SPEAKS))
        await asyncio.to_thread(eventually, lambda: lanes.busy)
        task.cancel()
        async with aclosing(engine.astream("a", max_tokens=None)) as pieces:
            await anext(pieces)
        await asyncio.to_thread(eventually, lambda: not lanes.busy, 2)
        return task.cancelled()

    assert asyncio.run(give_up())


def test_a_chat_with_tools_gives_reasoning_and_calls_that_go_back_into_the_chat(script):
    engine, lanes = script
    said = "Hm.\n</think>\n\nSo.\n\n" + call("weather", city="oslo")
    lanes.say(said, said, "Rain.")
    reply = engine.generate(ASKED, tools=TOOLS, thinking=True)
    (made,) = reply.tool_calls
    assert (reply.text, reply.reasoning, reply.content) == (said, "Hm.", "So.")
    assert made == ToolCall(made.id, "weather", {"city": "oslo"})
    assert reply.prompt_token_ids == engine.tokenizer.encode(ASKED, tools=TOOLS, thinking=True)
    assert engine.generate(ASKED, tools=TOOLS, thinking=True, stop="oslo").tool_calls == []

    history = [*ASKED, reply.message, {"role": "tool", "tool_call_id": made.id, "content": "Wet"}]
    assert engine.generate(history, tools=TOOLS, chat_template_kwargs={"enable_thinking": False}).content == "Rain."
    assert said in lanes.prompt


def test_a_schema_holds_a_reply(engine):
    assert json.loads(engine.generate(ASKED, json_schema=SCHEMA, max_tokens=200).content) == {"city": "oslo"}


def test_the_tokenizer_decodes_what_it_encodes_and_refuses_other_ids(engine):
    assert engine.tokenizer.decode(np.array(engine.tokenizer.encode("é<|im_end|>"))) == "é<|im_end|>"
    with pytest.raises(RequestError, match="token_ids must be a list of integers"):
        engine.tokenizer.decode([-1])


def test_numpy_numbers_and_arrays_stand_for_pythons(engine):
    ours = {"seed": 3, "max_tokens": 5, "top_k": 9, "temperature": 0.5, "stop_token_ids": [7], "top_logprobs": 1}
    theirs = {name: np.array(value)[()] for name, value in ours.items()}
    reply = engine.generate([1], **theirs, logit_bias={np.int32(4): np.float32(2)})
    assert reply == engine.generate([1], **ours, logit_bias={4: 2})


def test_an_argument_that_a_call_would_drop_is_refused(engine):
    with pytest.raises(RequestError, match="top_logprobs needs a whole reply"):
        engine.stream("a", top_logprobs=1)
    with pytest.raises(RequestError, match=r"tools\[0\].function"):
        engine.generate(ASKED, tools=[{"type": "function"}])
    with pytest.raises(TypeError, match="temperature"):
        engine.score("a", temperature=1)

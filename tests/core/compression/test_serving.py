"""Compression from end to end, on tiny models whose context is far shorter than the prompts."""

import json
import logging
import threading
from dataclasses import asdict, replace
from queue import SimpleQueue

import httpx
import pytest

from lanewise import Engine, GenerationError, ModelError, RequestError, SetupError
from lanewise.cluster.client import ClusterClient
from lanewise.core.compression import reading, scorer
from lanewise.core.options import Options
from lanewise.core.text.chat import Chat
from lanewise.server.listener import base_url, listen
from lanewise.server.web import WebServer
from tests.cluster.test_client import HASTY, Wire, rest, start, tokens_of
from tests.core.compression.test_compressor import BYTES, filler, user
from tests.families.qwen3.models import tiny_qwen3
from tests.support.chat_models import chat_model
from tests.support.scripted_lanes import eventually

TEXT = filler(2500)
CHAT = [user(TEXT)]
GREEDY = {"max_tokens": 6, "temperature": 0.0, "ignore_eos": True}


@pytest.fixture(scope="module")
def settings(device, tmp_path_factory):
    small = tiny_qwen3(tmp_path_factory.mktemp("scorer"))
    BYTES.save(str(small / "tokenizer.json"))
    target = chat_model(tmp_path_factory.mktemp("target"), "llama")
    lossy = {"prefill_compression": "auto", "prefill_threshold": 500, "prefill_keep_ratio": 0.15}
    sizes = {"context": 512, "parallel": 2, "no_drafts": True}
    return {"target": str(target), "prefill_drafter": str(small), "device": device, **lossy, **sizes}


@pytest.fixture(scope="module")
def engine(settings):
    with Engine(**settings) as engine:
        yield engine


@pytest.fixture
def endless(monkeypatch):
    """Prompts are scored for ever. The list holds those that have begun, and not been freed."""
    held = []

    def read(model, tokens, bos):
        held.append(tokens)
        try:
            while True:
                yield
        finally:
            held.remove(tokens)

    monkeypatch.setattr(scorer, "read", read)
    monkeypatch.setattr(scorer, "_TURN_S", 0)
    return held


@pytest.mark.parametrize("prompt", [CHAT, TEXT], ids=["chat", "text"])
def test_the_context_limit_applies_afterwards_and_the_same_text_is_kept_again(engine, prompt):
    first, again = (engine.generate(prompt, **GREEDY) for _ in range(2))
    assert first.compression.prompt_tokens == len(engine._client.encode(TEXT if prompt is TEXT else Chat(CHAT)))
    assert first.compression.kept_tokens < 512 < first.compression.prompt_tokens
    assert (again.logprobs, again.compression) == (first.logprobs, first.compression)
    assert again.cached_tokens == first.compression.kept_tokens - 1


def test_a_reply_is_the_same_beside_others(engine):
    prompts = [Chat(CHAT), filler(2000, 1), "Hello"]
    alone = [rest(start(engine._client, prompt, **GREEDY)[1]) for prompt in prompts]
    together = [rest(inbox) for _, inbox in [start(engine._client, prompt, **GREEDY) for prompt in prompts]]
    logprobs = [[[p for update in reply for p in update.logprobs] for reply in run] for run in (alone, together)]
    assert logprobs[0] == logprobs[1]
    assert [bool(reply[-1].compression) for reply in together] == [True, True, False]


def test_token_ids_are_left_alone_and_what_would_not_fit_is_refused_unscored(engine, endless):
    assert engine.generate([1] * 505, max_tokens=1).compression is None
    for prompt in ([1] * 600, filler(9000), [user("a" * (reading.LONGEST + 1))]):
        with pytest.raises(RequestError, match="prompt is too long"):
            engine.generate(prompt)


def test_streams_decode_while_a_prompt_is_scored_and_a_cancel_frees_it(engine, endless):
    stream_id, inbox = start(engine._client, TEXT)
    eventually(lambda: endless and engine._client.stats.waiting == 1)
    assert len(engine.generate("Hello", **GREEDY).token_ids) == 6
    engine._client.cancel(stream_id)
    eventually(lambda: not endless and not engine._client.stats.waiting)
    assert inbox.empty()


def test_a_cancel_while_the_text_is_cut_starts_no_stream(engine):
    client, inbox, cutting, cancelled = engine._client, SimpleQueue(), threading.Event(), threading.Event()
    request = client.prepare(TEXT, GREEDY)

    def shorten(scores):
        cutting.set()
        assert cancelled.wait(30)
        return request.shorten(scores)

    before = client.stats.totals.prompt_tokens
    stream_id = client.submit(replace(request, shorten=shorten), inbox.put)
    assert cutting.wait(30)
    client.cancel(stream_id)
    cancelled.set()
    kept = engine.generate(TEXT, **GREEDY).compression.kept_tokens
    eventually(lambda: client.stats.totals.prompt_tokens == before + kept)
    assert inbox.empty()


@pytest.mark.parametrize(("step", "words"), [("reading._layer", "scoring"), ("compressor.ranked", "cutting")])
def test_a_failure_ends_that_request_alone(engine, monkeypatch, step, words):
    with monkeypatch.context() as patched:
        patched.setattr(f"lanewise.core.compression.{step}", lambda *_: 1 / 0)
        with pytest.raises(GenerationError, match=f"{words} the prompt failed.*division by zero"):
            engine.generate(TEXT)
    assert engine.generate(TEXT, **GREEDY).compression


@pytest.fixture(scope="module")
def client(engine):
    server = WebServer(engine._client)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(base_url=base_url(listener), timeout=60, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def compressions(engine):
    return [engine.generate(prompt, max_tokens=1).compression for prompt in (CHAT, TEXT)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": CHAT, "max_tokens": 1}),
        ("completions", {"prompt": TEXT, "max_tokens": 1}),
        ("responses", {"input": CHAT, "max_output_tokens": 1}),
        ("messages", {"messages": CHAT, "max_tokens": 1}),
    ],
)
def test_every_protocol_and_the_log_report_it(compressions, client, caplog, path, body, stream):
    expected = compressions["prompt" in body]
    with caplog.at_level(logging.INFO, "lanewise"):
        answer = client.post(path, json={"model": "any", "stream": stream, **body})
    assert f'"compression":{json.dumps(asdict(expected), separators=(",", ":"))}' in answer.text
    assert f"compressed from {expected.prompt_tokens} to {expected.kept_tokens} tokens" in caplog.text
    if not stream:
        usage = answer.json()["usage"]
        fields = "prompt_tokens", "input_tokens", "cache_read_input_tokens"
        assert sum(usage.get(field, 0) for field in fields) == expected.kept_tokens


def test_a_disconnect_frees_the_scorer(client, endless):
    with client.stream("POST", "chat/completions", json={"messages": CHAT, "stream": True}):
        eventually(lambda: endless)
    eventually(lambda: not endless)


def test_a_replica_in_another_process_gives_the_same_reply(engine, settings):
    wire = Wire()
    wire.replica._assemble = "lanewise.core.startup.assembly:serving_loop"
    with ClusterClient([wire], Options(**settings), patience=replace(HASTY, silence_s=60)) as client:
        updates = rest(start(client, Chat(CHAT), **GREEDY)[1])
    reply = engine.generate(CHAT, **GREEDY)
    assert (tokens_of(updates), updates[-1].compression) == (reply.token_ids, reply.compression)


def test_the_scorer_counts_in_the_memory_plan(engine, settings):
    with Engine(**settings | {"prefill_compression": "off", "prefill_drafter": "unused"}) as plain:
        own, other = engine._client.summary, plain._client.summary
    assert own.weight_bytes > other.weight_bytes
    assert own.workspace_bytes - other.workspace_bytes > 4 * 128 * reading.LONGEST


def test_a_scorer_that_is_missing_or_unfit_is_refused_by_name(settings, tmp_path):
    with pytest.raises(SetupError, match="--prefill-compression always needs a --prefill-drafter"):
        Engine("no such target", prefill_compression="always")
    with pytest.raises(
        ModelError, match=r"the qwen35 family cannot be a --prefill-drafter \(supported: llama, qwen2, qwen3, smollm3\)"
    ):
        Engine("no such target", prefill_compression="always", prefill_drafter=chat_model(tmp_path / "hybrid"))
    with pytest.raises(ModelError, match="needs a tokenizer"):
        Engine(**settings | {"prefill_drafter": tiny_qwen3(tmp_path / "mute")})

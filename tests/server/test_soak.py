"""Many clients, well and badly behaved, under two keys, against real rounds with a drafter and too little cache.

SOAK_REQUESTS sets how many requests are sent. With `-s`, the process's memory is printed after each tenth of them.
"""

import gc
import json
import logging
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from socket import create_connection

import anthropic
import httpx
import openai
import psutil
import pytest

from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.server.access import Access
from tests.families.qwen35.drafters import tiny_dflash
from tests.server.bodies import BODIES
from tests.support.chat_models import CHAT_VOCAB, chat_model
from tests.support.mutation import mutated
from tests.support.operation import COMPLETIONS, answer, post, serving
from tests.support.scripted_lanes import eventually
from tests.support.wire import WIRES

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 200))
CLIENTS, STREAMS, QUEUE, CONTEXT = 9, 3, 3, 768
KEYS = ("local", "other")  # the SDKs have the first
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bergen"]}}, "required": ["city"]}
WORDS = ["Read", "the", "file", "and", "tell", "me", "what", "weather", "is", "中文", "é", "\n"]


class Clients:
    """Each method that takes a generator is one kind of client, and returns what became of it."""

    def __init__(self, served, rng):
        self._served, count = served, max(REQUESTS // 40, 12)
        self._wires = {(kind, stream): kind(served.url, stream) for kind in WIRES for stream in (False, True)}
        starts = [" ".join(rng.choices(WORDS, k=size)) for size in (0, 40, 90, 150)]
        texts = [rng.choice(starts) + " ".join(rng.choices(WORDS, k=rng.randrange(1, 30))) for _ in range(count)]
        chats = [self._chat(rng.choice(WIRES), text, rng) for text in texts]
        prompts = [
            {
                "prompt": text,
                "max_tokens": rng.choice([30, 30, 300]),
                "ignore_eos": True,
                "logprobs": 2,
                **controls(rng),
            }
            for text in texts
        ]
        plain = {"draft": False, "cache": False}
        self._chats = [(kind, body, gist(self._wires[kind, False].send(body | plain))) for kind, body in chats]
        self._prompts = [(body, served.client.post(COMPLETIONS, json=body | plain).json()) for body in prompts]

    def _chat(self, kind, text, rng):
        wire = self._wires[kind, False]
        demand = rng.choice(
            [{}, {}, wire.schema(CITY), wire.tools({"name": "weather", "parameters": CITY}, forced="weather")]
        )
        return kind, wire.question(text) | demand | controls(rng) | {wire.limit: rng.randrange(1, 40)}

    def chats(self, rng):
        kind, body, plain = rng.choice(self._chats)
        try:
            said = self._wires[kind, rng.random() < 0.5].send(body | {"draft": rng.random() < 0.8})
        except (openai.RateLimitError, anthropic.RateLimitError):
            return "turned away"
        assert gist(said) == plain
        return "finished, cached" if said.cached_tokens else "finished"

    def reads_slowly(self, rng):
        body, plain = rng.choice(self._prompts)
        with self._send(post(COMPLETIONS, body | {"stream": True}, bearer(rng))) as connection:
            if (response := answer(connection)).status == 429:
                return "turned away"
            text = b"".join(iter(lambda: time.sleep(0.002) or response.read(300), b"")).decode()
        choices = [json.loads(line[6:])["choices"][0] for line in text.split("\n\n")[:-2]]
        logprobs = [logprob for each in choices if each["logprobs"] for logprob in each["logprobs"]["token_logprobs"]]
        (expected,) = plain["choices"]
        assert "".join(each["text"] for each in choices) == expected["text"]
        assert logprobs == expected["logprobs"]["token_logprobs"]
        return "read slowly"

    def leaves(self, rng):
        data = post(
            COMPLETIONS, rng.choice(self._prompts)[0] | {"stream": rng.random() < 0.7, "max_tokens": 300}, bearer(rng)
        )
        with self._send(data[: rng.choice([None, None, None, rng.randrange(len(data))])]):
            time.sleep(rng.random() / 20)
        return "left"

    def sends_a_bad_body(self, rng):
        path = rng.choice([*BODIES])
        body = json.dumps(mutated(BODIES[path], rng, WORDS))
        status = self._served.client.post(path, content=body[: rng.choice([None, len(body) // 2])]).status_code
        assert status in (200, 400, 429)
        return {200: "was not so bad", 400: "refused", 429: "turned away"}[status]

    def _send(self, data):
        connection = create_connection(self._served.address, timeout=60)
        connection.sendall(data)
        return connection


def bearer(rng):
    return f"Authorization: Bearer {rng.choice(KEYS)}"


def controls(rng):
    sampling = rng.choice([{"temperature": 0}, {"top_k": 5}, {"top_p": 0.9, "presence_penalty": 1}, {"stop": ["e"]}])
    return {"seed": rng.randrange(1000), **sampling}


def gist(said):
    return replace(said, raw=None, events=[], cached_tokens=0)


def visit(clients, number):
    """Tries again while the queue is full."""
    rng = random.Random(number)
    kinds = [clients.chats, clients.reads_slowly, clients.leaves, clients.sends_a_bad_body]
    (kind,) = rng.choices(kinds, [6, 1, 1.5, 1.5])
    outcomes = [kind(rng)]
    while outcomes[-1] == "turned away":
        time.sleep(0.3)
        outcomes.append(kind(rng))
    return outcomes


@pytest.fixture
def lanes(tmp_path, device, monkeypatch):
    """All streams share the pages of one context, so they are paused now and then."""
    monkeypatch.setattr("lanewise.core.memory.plan.bisect_left", lambda *_, **__: 1)
    target, drafter = chat_model(tmp_path / "target"), tiny_dflash(tmp_path / "drafter", vocab_size=CHAT_VOCAB)
    small = {"context": CONTEXT, "parallel": STREAMS, "kv_cache_dir": str(tmp_path / "prefixes"), "kv_cache_budget": 4}
    return assemble(
        Options(str(target), drafter=str(drafter), device=device, snapshot_memory=0.002, offload_memory=0.001, **small)
    )


@pytest.mark.timeout(max(900, REQUESTS))
def test_every_finished_reply_is_the_solo_plain_one_and_nothing_leaks(lanes, caplog):
    outcomes, pools = Counter(), (lanes.runner.pool, lanes.scheduler.drafters[-1].pool)
    caplog.set_level(logging.ERROR)
    with serving(lanes, Access(KEYS), queue=QUEUE) as served, ThreadPoolExecutor(CLIENTS) as threads:
        served.client.headers["Authorization"] = f"Bearer {KEYS[1]}"
        clients = Clients(served, random.Random(0))
        for tenth in range(10):
            for some in threads.map(partial(visit, clients), range(tenth, REQUESTS, 10)):
                outcomes.update(some)
            gc.collect()
            print(f"{outcomes.total():6} requests: {psutil.Process().memory_info().rss / 2**20:.1f} MiB")
        eventually(lambda: not lanes.busy)
        # Whether the traffic paused a stream depends on its timing. These cannot all fit, so one must.
        crowd = {"prompt": "a", "n": STREAMS, "max_tokens": CONTEXT // 2, "temperature": 0, "ignore_eos": True}
        assert len({each["text"] for each in served.client.post(COMPLETIONS, json=crowd).json()["choices"]}) == 1
        eventually(lambda: not lanes.busy)
    print(dict(outcomes))
    assert outcomes.keys() >= {"finished", "finished, cached", "read slowly", "left", "refused", "turned away"}
    assert caplog.records == []
    assert min(lanes.stats().totals.pauses, lanes.stats().totals.evictions) > 0
    lanes.cache.clear()
    assert lanes.cache.offload.nbytes == 0
    for pool in pools:
        assert {book.held_tokens for book in pool.allocators.values()} == {0}
        assert (sorted(pool._free_slots), pool._free_tokens) == ([*range(STREAMS)], lanes.summary.cache_tokens)


@contextmanager
def killed_server(target, folder, device):
    """A function that completes a prompt. The server and its engine end by SIGKILL."""
    flags = ["--target", target, "--device", device, "--port", "0", "--context", "1024", "--kv-cache-dir", folder]
    command = [sys.executable, "-m", "lanewise", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]

            def complete(prompt, **controls):
                body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 1, **controls}
                reply = httpx.post(f"{url}/completions", json=body, timeout=60, trust_env=False).json()
                return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

            yield complete
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_after_a_kill_in_the_midst_of_traffic_the_disk_gives_only_fresh_replies(tmp_path, device):
    target, folder, rng = chat_model(tmp_path / "target"), tmp_path / "prefixes", random.Random(0)
    prompts = [rng.choices(range(500), k=600) for _ in range(24)]
    with ThreadPoolExecutor(4) as threads, killed_server(target, folder, device) as complete:
        sent = [threads.submit(complete, prompt) for prompt in prompts]
        sent[8].result()
        eventually(lambda: len(list(folder.glob("*.safetensors"))) > 8)
    with killed_server(target, folder, device) as complete:
        resumed = [complete(prompt) for prompt in prompts[:12]]
        assert [reply for reply, _ in resumed] == [complete(prompt, cache=False)[0] for prompt in prompts[:12]]
    assert any(cached for _, cached in resumed)

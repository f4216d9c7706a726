"""Scripted agents that work against any OpenAI server, over HTTP.

All have one long system prompt. Each then takes turns: it sends its whole history, reads the reply, pauses as if a tool
ran, and adds that tool's output. Outputs are user messages, which every chat template takes.
"""

import json
import math
import random
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from statistics import median
from typing import Any
from urllib.error import HTTPError

from lanewise.core.errors import GenerationError, SetupError

_OUTPUT_WORDS = (50, 50, 100, 100, 300, 300, 1500)
_LONGEST_PAUSE_S = 2.0
_PATIENCE_S = 1800
_WORDS = """the file line test code read write open close name value list call return error path check build run time
    first last next new old data type class method field table index key order count size start end""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Script:
    agents: int
    turns: int  # of each
    system_words: int
    reply_tokens: int


@dataclass(frozen=True)
class _Turn:
    reply: str
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int | None  # if the server says


class Server:
    """An OpenAI server, by the URL that its clients are given."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"--url must start with http:// or https://, not {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be timed too
        with self._asking("models") as response:
            self.model = str(json.load(response)["data"][0]["id"])

    def chat(self, messages: list[dict[str, str]], tokens: int) -> _Turn:
        body = {"model": self.model, "messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        start, first, reply, usage = time.perf_counter(), None, "", None
        with self._asking(
            "chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
        ) as lines:
            for chunk in (json.loads(line[5:]) for line in lines if line.startswith(b"data:") and b"{" in line):
                if "error" in chunk:
                    raise GenerationError(f"{self.url} failed in a reply: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    said = {name: text for name, text in (choice.get("delta") or {}).items() if text and name != "role"}
                    first = first or (time.perf_counter() if said or choice.get("finish_reason") else None)
                    reply += said.get("content", "")
            if first is None or usage is None:
                raise GenerationError(f"{self.url} ended a reply without its tokens or its usage")
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            return _Turn(reply, first - start, int(usage["prompt_tokens"]), cached and int(cached))

    @contextmanager
    def _asking(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        url, data = f"{self.url}/{route}", None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(urllib.request.Request(url, data, self._headers), timeout=_PATIENCE_S) as response:
                yield response
        except HTTPError as error:
            raise GenerationError(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from None
        except (OSError, HTTPException) as error:
            raise GenerationError(f"{url} could not be reached: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise GenerationError(f"{url} did not answer as an OpenAI server does: {error!r}") from None


def agent_figures(server: Server, script: Script) -> dict[str, Any]:
    """Every run has the same sizes and pauses, behind a first line that no cache has seen."""
    system = f"Run {random.getrandbits(32):010}. {_text(random.Random(0), script.system_words)}"
    start, over = time.perf_counter(), threading.Event()
    with ThreadPoolExecutor(script.agents) as threads:
        runs = [threads.submit(_work, server, script, system, agent, over) for agent in range(script.agents)]
        try:
            turns = [turn for run in as_completed(runs) for turn in run.result()]
        finally:
            over.set()
    waits = sorted(1e3 * turn.first_token_s for turn in turns)
    cached = [turn.cached_tokens for turn in turns if turn.cached_tokens is not None]
    return {
        "agents": script.agents,
        "turns_per_minute": round(60 * len(turns) / (time.perf_counter() - start), 1),
        "median_first_token_ms": round(median(waits)),
        "p99_first_token_ms": round(waits[math.ceil(0.99 * len(waits)) - 1]),
        "cached_share": round(sum(cached) / sum(turn.prompt_tokens for turn in turns), 3) if cached else None,
    }


def _work(server: Server, script: Script, system: str, agent: int, over: threading.Event) -> list[_Turn]:
    rng, turns = random.Random(1 + agent), []
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"Task {agent}: {_text(rng, 50)}"}]
    for index in range(script.turns):
        if over.wait(rng.uniform(0, _LONGEST_PAUSE_S) if index else 0):
            break
        turns.append(turn := server.chat(messages, script.reply_tokens))
        output = f"Tool output: {_text(rng, rng.choice(_OUTPUT_WORDS))}"
        messages += [{"role": "assistant", "content": turn.reply}, {"role": "user", "content": output}]
    return turns


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=words))

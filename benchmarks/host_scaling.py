"""Whether the host's work on a request grows faster than the request: its prompt, tools and conversation, times ten.

    python benchmarks/host_scaling.py path/to/model

Only the model's tokenizer and chat template are read. The work is all that the server does before the first round:
parsing, translating, rendering, tokenising and building the grammar. Memory is the peak of what Python allocates.
"""

import json
import random
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import typer

from lanewise.core.client.chats import chat_request, reply_parser
from lanewise.core.family import tokenizer_of
from lanewise.core.lanes.guide import Guide
from lanewise.core.messages.controls import make_request
from lanewise.core.text.chat import Chat
from lanewise.core.text.tokenizer import Tokenizer
from lanewise.core.weights.source import open_checkpoint
from lanewise.server.bodies import parse_json
from lanewise.server.exchange import Json
from lanewise.server.protocols.table import EXCHANGES

USUAL = {"words": 8000, "tools": 20, "turns": 20}  # of a coding agent's request
LEAST = {"words": 10, "tools": 1, "turns": 1}
_RUNS = 5
_WORDS = ["def", "return", "file", "the", "weather", "x = 1\n", "中文", "{", "}", "result"]


def bodies(rng: random.Random, words: int, tools: int, turns: int) -> dict[str, Json]:
    """The same request in each chat protocol. A turn is a question, a call and its result."""

    def text(count: int = 100) -> str:
        return " ".join(rng.choices(_WORDS, k=count))

    def schema() -> Json:
        properties = {f"f{rng.getrandbits(32):08x}": {"type": "string", "description": text(10)} for _ in range(4)}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    functions = [{"name": f"tool_{n}", "description": text(40), "strict": True} for n in range(tools)]
    chat, items, messages = [], [], []
    for turn in range(turns):
        asked, result, key = {"role": "user", "content": text()}, text(), f"call_{turn}"
        call = {"name": "tool_0", "arguments": "{}"}
        chat += [
            asked,
            {"role": "assistant", "tool_calls": [{"id": key, "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": key, "content": result},
        ]
        items += [
            asked,
            {"type": "function_call", "call_id": key, **call},
            {"type": "function_call_output", "call_id": key, "output": result},
        ]
        messages += [
            asked,
            {"role": "assistant", "content": [{"type": "tool_use", "id": key, "name": "tool_0"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": key, "content": result}]},
        ]
    last = {"role": "user", "content": text(words)}
    declared = [function | {"parameters": schema()} for function in functions]
    return {
        "/v1/chat/completions": {
            "messages": [*chat, last],
            "tools": [{"type": "function", "function": function} for function in declared],
        },
        "/v1/responses": {"input": [*items, last], "tools": [{"type": "function", **tool} for tool in declared]},
        "/v1/messages": {
            "messages": [*messages, last],
            "tools": [function | {"input_schema": schema()} for function in functions],
        },
    }


def prepare(tokenizer: Tokenizer, path: str, body: bytes) -> None:
    job = EXCHANGES[path](parse_json(bytearray(body)), "model").job
    assert isinstance(job.prompt, Chat)
    request = chat_request(tokenizer, job.prompt, partial(make_request, controls=job.controls))
    reply_parser(tokenizer, job.prompt, request)
    Guide(request, tokenizer)


def seconds(work: Callable[[], None]) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return median(once() for _ in range(_RUNS))


def peak_bytes(work: Callable[[], None]) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cases(tokenizer: Tokenizer, usual: dict[str, int]) -> Iterator[tuple[str, list[Callable[[], None]]]]:
    """For each part of each protocol, the work at its usual size and at ten times that. The others are least."""
    rng = random.Random(0)

    def work(path: str, sizes: dict[str, int]) -> Callable[[], None]:
        """Every run has new text and schemas, so that no cache helps."""
        unseen = [json.dumps(bodies(rng, **sizes)[path]).encode() for _ in range(_RUNS + 1)]
        return lambda: prepare(tokenizer, path, unseen.pop())

    for part, size in usual.items():
        for path in bodies(rng, **LEAST):
            yield f"{path}, {part}", [work(path, LEAST | {part: times * size}) for times in (1, 10)]


def main(model: str) -> None:
    tokenizer = tokenizer_of(open_checkpoint(model))
    assert tokenizer, "the model has no tokenizer"
    for name, works in cases(tokenizer, USUAL):
        (short, long), (small, large) = map(seconds, works), map(peak_bytes, works)
        print(
            f"{name:30} {1e3 * short:6.1f} ms, x{long / short:4.1f}   {small / 2**20:5.2f} MiB, x{large / small:4.1f}"
        )


if __name__ == "__main__":
    typer.run(main)

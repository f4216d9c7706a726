"""What HTTP costs: streamed throughput beside the engine's own, and the first token of a late turn in a long chat.

    python benchmarks/over_http.py --synthetic qwen35-27b --tokenizer path/to/SmolLM2-135M-Instruct
    python benchmarks/over_http.py --target HuggingFaceTB/SmolLM2-135M-Instruct --streams 1,4 --conversation 2000

The model is loaded once, as `serve` loads it. The engine's own speed is taken in its process before it serves, as
`lanewise bench` takes it. Throughput is with drafts off, at temperature 1, while all streams decode. A part that
fails is reported, the rest still run, and the exit status is 1.
"""

import itertools
import json
import random
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, NoReturn

import typer
from http_load import Json, Reply, serving, steady_speed

from lanewise.bench.workloads import DEPTH, Workloads
from lanewise.commands import flags
from lanewise.core.client.process_client import ProcessClient
from lanewise.core.errors import LanewiseError, SetupError
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.protocol import Report
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.text.tokenizer import Tokenizer, load_tokenizer
from lanewise.core.weights.checkpoint import Checkpoint

TURN_TOKENS = 50
REPLY_TOKENS = 16  # of each turn of the long chat
MESSAGE_TOKENS = 300  # of each message before those
MARKUP_TOKENS = 5  # around a message, in ChatML
SYSTEM_TOKENS = 30  # that a template may add to a chat without a system message

Send = Callable[[list[Json]], list[Reply]]


@dataclass(frozen=True, kw_only=True)
class Plan(Options):
    """The options, with what the engine's process must know besides."""

    tokenizer: Path | None
    streams: tuple[int, ...]
    tokens: int
    repeats: int


class TokenizerFolder(Checkpoint):
    def _read(self, name: str) -> NoReturn:
        raise self.error("it has no weights")


def tokenizer_folder(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = (
            Path(name) if Path(name).is_dir() else Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja"]))
        )
    except Exception as error:
        raise SetupError(f"--tokenizer {name} is no folder, and could not be downloaded: {error}") from error
    if not (folder / "tokenizer.json").exists():
        raise SetupError(f"--tokenizer {name} has no tokenizer.json")
    return folder


def words_of(pieces: list[bytes]) -> list[bytes]:
    """Tokens that are whole words, so that a text of N of them has N tokens."""
    return [piece for piece in pieces if re.fullmatch(rb" [a-z]{3,}", piece)]


def padded_tokenizer(folder: Path, vocab: int) -> Tokenizer:
    """Ids past the real vocabulary spell its words again, so that random weights write text, a frame a token."""
    tokenizer = load_tokenizer(TokenizerFolder(str(folder), "hf", "", {}, {}, folder))
    assert tokenizer is not None
    real = list(tokenizer.pieces)
    if len(real) > vocab:
        raise SetupError(f"--tokenizer has {len(real)} tokens, more than the model's {vocab}")
    tokenizer.pieces = [*real, *itertools.islice(itertools.cycle(words_of(real)), vocab - len(real))]
    return tokenizer


def assemble_and_time(plan: Plan, report: Report) -> Lanes:
    """In the engine's process. Its speeds go back as a report that is JSON."""
    lanes = assemble(plan, report)
    if plan.tokenizer:
        lanes.tokenizer = padded_tokenizer(plan.tokenizer, lanes.summary.vocab)
    workloads = Workloads(lanes, plan.repeats)
    for streams in plan.streams:
        try:
            report(json.dumps({streams: streams / workloads.decode_s(streams, plan.tokens)}))
        except Exception as error:
            report(f"Timing the engine at {streams} streams failed: {error!r}")
            for stream_id in range(streams):
                lanes.cancel(stream_id)
    return lanes


class Chats:
    """Of random words, so that no two share a prefix by chance."""

    def __init__(self, tokenizer: Tokenizer, send: Send) -> None:
        self._words, self._send, self._rng = words_of(list(tokenizer.pieces)), send, random.Random(0)

    def throughput(self, streams: int, tokens: int, repeats: int, own: float | None) -> str:
        def speed(tokens: int) -> float:
            prompts = [[self._message("user", DEPTH - SYSTEM_TOKENS)] for _ in range(streams)]
            return steady_speed(self._send([self._chat(prompt, tokens, draft=False) for prompt in prompts]))

        lead = streams * DEPTH // 32  # the first streams decode while the others' prompts are read
        speeds = [speed(tokens + lead) for _ in range(repeats)]
        line = f"{median(speeds):,.1f} tok/s over HTTP ({min(speeds):,.1f} to {max(speeds):,.1f})"
        if own is None:
            raise RuntimeError(f"{line}, but the engine's own is not known")
        return f"{line}, {own:,.1f} the engine's own, ratio {median(speeds) / own:.3f}"

    def late_turns(self, conversation: int, repeats: int) -> str:
        roles = ["user", "assistant"] * max(1, round(conversation / MESSAGE_TOKENS / 2))
        messages = [self._message(role, -(-conversation // len(roles))) for role in roles]
        lines, waits_ms = [], []
        for turn in range(1 + repeats):
            messages.append(self._message("user", TURN_TOKENS))
            (reply,) = self._send([self._chat(messages, REPLY_TOKENS)])
            messages.append({"role": "assistant", "content": reply.text})
            waits_ms.append(1000 * (reply.arrivals[0] - reply.sent))
            prompt, cached = reply.usage["prompt_tokens"], reply.usage["prompt_tokens_details"]["cached_tokens"]
            lines.append(f"  turn {turn + 1}: {waits_ms[-1]:,.1f} ms, {prompt:,} prompt tokens, {cached:,} cached")
        return "\n".join(
            [f"{median(waits_ms[1:]):,.1f} ms to the first token, the median after the first turn", *lines]
        )

    def _message(self, role: str, tokens: int) -> Json:
        return {"role": role, "content": b"".join(self._rng.choices(self._words, k=tokens - MARKUP_TOKENS)).decode()}

    def _chat(self, messages: list[Json], tokens: int, draft: bool = True) -> Json:
        plain = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}  # over the model's own
        seed = self._rng.getrandbits(63)
        return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "draft": draft, "seed": seed, **plain}


def attempt(label: str, part: Callable[[], str]) -> bool:
    try:
        print(f"{label}: {part()}", flush=True)
    except Exception as error:
        print(f"{label}: FAILED: {error!r}", flush=True)
        return False
    return True


@flags.takes_model(parallel=1, context=None)
def main(
    options: Options,
    tokenizer: Annotated[
        str,
        typer.Option(help="For --synthetic: a hub name, or a folder with tokenizer.json and tokenizer_config.json."),
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    streams: Annotated[str, typer.Option(metavar="N,...", help="Stream counts to decode with.")] = "1,32",
    tokens: Annotated[int, typer.Option(min=8, help="Tokens that each stream decodes.")] = 256,
    conversation: Annotated[int, typer.Option(min=100, help="Tokens of the long chat.")] = 30_000,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload.")] = 3,
) -> None:
    """Measure streamed throughput over HTTP, and the first token of a late turn."""
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", streams):
        raise SetupError(f"--streams takes counts with commas, such as 1,32, not {streams!r}")
    counts = tuple(map(int, streams.split(",")))
    longest = max(conversation + 4 * TURN_TOKENS * repeats, DEPTH + tokens + max(counts) * DEPTH // 16)
    sized = asdict(options) | {"parallel": max(counts), "context": longest + 512}
    folder = tokenizer_folder(tokenizer) if options.synthetic else None
    plan = Plan(**sized, tokenizer=folder, streams=counts, tokens=tokens, repeats=repeats)
    own: dict[str, float] = {}

    def report(line: str) -> None:
        if line.startswith("{"):
            own.update(json.loads(line))
        print(line, file=sys.stderr, flush=True)

    with ProcessClient("__main__:assemble_and_time", plan, report) as engine:
        if folder:
            engine.tokenizer = padded_tokenizer(folder, engine.summary.vocab)
        if engine.tokenizer is None:
            raise SetupError(f"{engine.summary.name} has no tokenizer")
        print(f"{engine.summary.name} on {engine.summary.device}", flush=True)
        with serving(engine) as send:
            chats = Chats(engine.tokenizer, send)
            parts = {f"Streams {n}": partial(chats.throughput, n, tokens, repeats, own.get(str(n))) for n in counts}
            parts[f"{TURN_TOKENS} tokens after {conversation:,}"] = partial(chats.late_turns, conversation, repeats)
            passed = [attempt(label, part) for label, part in parts.items()]
    raise typer.Exit(not all(passed))


if __name__ == "__main__":
    try:
        typer.run(main)
    except LanewiseError as error:
        sys.exit(f"error: {error}")

"""Runs the workloads and sets their figures beside the hardware's limits."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import psutil
import torch

from lanewise.bench.ceilings import measure_ceilings
from lanewise.bench.drafted import Row, on_prompts, simulated
from lanewise.bench.workloads import Workloads
from lanewise.core.errors import SetupError
from lanewise.core.lanes.calibration import TimingScheduler
from lanewise.core.lanes.costs import Costs
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.messages.summary import CostTable
from lanewise.core.model import matrices_of
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.prompt import encode_prompt

Figures = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    streams: Sequence[int]
    rows: Sequence[int]
    prefill: Sequence[int]
    tokens: int
    depth: int
    repeats: int
    scoring: bool = False  # the prompts are timed with their logprobs too


def heading(lanes: Lanes, random_weights: bool, drafter_bits: int | None) -> Figures:
    return {
        "model": lanes.summary.name,
        "weights": "random" if random_weights else "real",
        "device": ", ".join(stage.model.ops.hardware_in_use for stage in lanes.runner.stages),
        "ranks": lanes.summary.ranks,
        "drafters": list(lanes.summary.drafters),
        "drafter_bits": drafter_bits,
    }


def plain_figures(lanes: Lanes, suite: Suite) -> Figures:
    summary, stages, workloads = lanes.summary, lanes.runner.stages, Workloads(lanes, suite.repeats)
    _check_room(lanes, suite)
    if max(suite.prefill) >= summary.context:
        raise SetupError(f"--prefill must be under the context of {summary.context}")
    if not all(map(workloads.admits, suite.rows)):
        raise SetupError(f"--rows {max(suite.rows)} is wider than a round of drafts can be here")
    if (needed := Workloads.context_for(max(suite.rows))) > summary.context:
        cause = f"timing a round of {max(suite.rows)} rows takes a context of {needed} tokens, not {summary.context}"
        raise SetupError(f"{cause}; raise --context")

    decode = {streams: workloads.decode_s(streams, suite.tokens, suite.depth) for streams in suite.streams}
    rounds = {rows: workloads.round_s(rows) for rows in suite.rows}
    prefill = {tokens: workloads.prefill_s(tokens) for tokens in suite.prefill}
    scoring = {tokens: workloads.prefill_s(tokens, scored=True) for tokens in suite.prefill if suite.scoring}
    costs = _cost_figures(lanes)
    backends = {stage.model.ops for stage in stages}
    peak_bytes = sum(_peak_bytes(ops.device) for ops in backends)

    measured, read_s, row_s = {ops: measure_ceilings(ops) for ops in backends}, 0.0, 0.0
    for stage in stages:  # the limits that are printed are those of the last
        ceilings = measured[stage.model.ops]
        read_s += stage.model.round_bytes / ceilings.bytes_per_s
        row_s += 2 * sum(m.products * m.rows * m.columns for m in matrices_of(stage.blocks)) / ceilings.flops_per_s

    def share(rows: int, seconds: float) -> Row:
        return {"share_of_limit": round(max(read_s, rows * row_s) / seconds, 3)}

    scored = [
        {"tokens": n, "tok_per_s": round(n / s), "share_of_prefill": round(prefill[n] / s, 3)}
        for n, s in scoring.items()
    ]
    sizes = {name: size for name, size in asdict(summary).items() if name.endswith("_bytes")}
    return {
        "limits": {"gb_per_s": round(ceilings.bytes_per_s / 1e9), "gflop_per_s": round(ceilings.flops_per_s / 1e9)},
        "decode": [
            {"streams": n, "tok_per_s": round(n / s, 1), "round_ms": round(1e3 * s, 2), **share(n, s)}
            for n, s in decode.items()
        ],
        "rounds": [{"rows": n, "round_ms": round(1e3 * s, 2), **share(n, s)} for n, s in rounds.items()],
        "prefill": [{"tokens": n, "tok_per_s": round(n / s), **share(n, s)} for n, s in prefill.items()],
        **({"scoring": scored} if scored else {}),
        "memory": sizes | {"peak_bytes" if summary.ranks == 1 else "first_rank_peak_bytes": peak_bytes},
        **costs,
    }


def simulated_figures(lanes: Lanes, suite: Suite, survivals: Sequence[float]) -> Figures:
    _check_room(lanes, suite)
    costs, workloads = _cost_figures(lanes), Workloads(lanes, suite.repeats)
    requests = [workloads.request(suite.depth, suite.tokens, draft=True) for _ in range(max(suite.streams))]
    return {"simulated_acceptance": list(simulated(lanes, requests, suite.streams, survivals, suite.repeats)), **costs}


def prompt_figures(lanes: Lanes, prompts: Mapping[str, Sequence[str]], tokens: int, budgets: Sequence[int]) -> Figures:
    """Greedy replies to each prompt as a user's message, or as it stands if the model has no chat template."""
    if lanes.tokenizer is None:
        raise SetupError(f"--prompts needs a tokenizer, and {lanes.summary.name} has none")
    kinds: dict[str, list[Request]] = {}
    for kind, texts in prompts.items():
        for text in texts:
            prompt = Chat([{"role": "user", "content": text}]) if lanes.tokenizer.chat_template else text
            request = Request(encode_prompt(lanes.tokenizer, prompt), Sampling(0, temperature=0), tokens)
            request.check(lanes.summary.vocab, lanes.summary.context)
            kinds.setdefault(kind, []).append(request)
    return {"prompts": list(on_prompts(lanes, kinds, budgets))}


def _peak_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


def _check_room(lanes: Lanes, suite: Suite) -> None:
    limits, tokens = lanes.runner.limits, Workloads.room_for(suite.tokens, suite.depth)
    if tokens > min(limits.context, limits.cache_tokens // max(suite.streams)):
        raise SetupError(f"there is no room for {max(suite.streams)} streams of {tokens} tokens; raise --context")


def _cost_figures(lanes: Lanes) -> Figures:
    table = lanes.summary.costs
    return {"costs": asdict(table), "untimed_rounds": list(_untimed_rounds(lanes, table))} if table else {}


def _untimed_rounds(lanes: Lanes, table: CostTable, count: int = 10) -> Iterator[Row]:
    """The table as it was calibrated, against rounds of shapes that it does not hold."""
    most, each = max(table.rounds), max(table.rounds[1]) - 1
    shapes = [
        (streams, rows)
        for streams in range(1, most + 1)
        for rows in range(streams, streams + min(streams * each, lanes.runner.limits.drafts) + 1)
        if rows not in table.rounds.get(streams, ())
    ]
    costs, rehearsal = Costs(table), TimingScheduler(lanes.runner, lanes.scheduler.drafters, lanes.summary)
    for streams, rows in sorted(random.Random(0).sample(shapes, min(count, len(shapes)))):
        ms, priced = min(rehearsal.time(streams, rows)[0] for _ in range(3)), float(costs.round_ms(streams, rows))
        figures = {"priced_ms": round(priced, 2), "round_ms": round(ms, 2), "error": round(priced / ms - 1, 3)}
        yield {"streams": streams, "rows": rows, **figures}
    rehearsal.close()

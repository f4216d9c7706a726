"""Runs the workloads and sets their figures beside the hardware's limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from rich.console import Group
from rich.table import Table

from lanewise.bench.ceilings import measure_ceilings
from lanewise.bench.workloads import Workloads
from lanewise.core.assembly import assemble
from lanewise.core.errors import SetupError
from lanewise.core.options import Options


@dataclass(frozen=True)
class Suite:
    streams: Sequence[int]
    rows: Sequence[int]
    prefill: Sequence[int]
    tokens: int
    depth: int
    repeats: int


def measure(options: Options, suite: Suite, progress: Callable[[str], None]) -> dict[str, Any]:
    lanes = assemble(options, progress)
    summary, model, limits = lanes.summary, lanes.runner.model, lanes.runner.limits
    workloads = Workloads(lanes, suite.repeats)
    if max(suite.prefill) >= limits.context or suite.depth + suite.tokens + 1 >= limits.context:
        raise SetupError(f"--prefill, and --depth plus --tokens, must be under the context of {limits.context}")
    if max(suite.streams) * limits.context > limits.cache_tokens:
        raise SetupError(f"only {limits.cache_tokens // limits.context} streams fit; lower --streams or --context")
    if workloads.streams_for(widest := max(suite.rows)) > limits.streams or widest > limits.drafts + 1:
        raise SetupError(f"--rows {widest} is wider than a round of drafts can be here")

    progress("Measuring")
    decode = {streams: workloads.decode_s(streams, suite.tokens, suite.depth) for streams in suite.streams}
    rounds = {rows: workloads.round_s(rows) for rows in suite.rows}
    prefill = {tokens: workloads.prefill_s(tokens) for tokens in suite.prefill}
    device = model.ops.device
    on_gpu = device.type == "cuda"
    peak_bytes = torch.cuda.max_memory_reserved(device) if on_gpu else psutil.Process().memory_info().rss

    ceilings = measure_ceilings(device)
    read_s = model.round_bytes / ceilings.bytes_per_s
    row_s = 2 * sum(matrix.rows * matrix.columns for matrix in model.block_matrices()) / ceilings.flops_per_s

    def share(rows: int, seconds: float) -> float:
        return round(max(read_s, rows * row_s) / seconds, 3)

    return {
        "model": summary.name,
        "weights": "random" if options.synthetic else "real",
        "device": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "limits": {"gb_per_s": round(ceilings.bytes_per_s / 1e9), "gflop_per_s": round(ceilings.flops_per_s / 1e9)},
        "decode": [
            {"streams": n, "tok_per_s": round(n / s, 1), "round_ms": round(1e3 * s, 2), "share_of_limit": share(n, s)}
            for n, s in decode.items()
        ],
        "rounds": [
            {"rows": n, "round_ms": round(1e3 * s, 2), "share_of_limit": share(n, s)} for n, s in rounds.items()
        ],
        "prefill": [
            {"tokens": n, "tok_per_s": round(n / s), "share_of_limit": share(n, s)} for n, s in prefill.items()
        ],
        "memory": {
            "file_bytes": summary.file_bytes,
            "weight_bytes": summary.weight_bytes,
            "state_bytes": summary.state_bytes,
            "workspace_bytes": summary.workspace_bytes,
            "peak_bytes": peak_bytes,
        },
    }


def as_tables(figures: dict[str, Any]) -> Group:
    limits, memory = figures["limits"], figures["memory"]
    heading = (
        f"{figures['model']} ({figures['weights']} weights) on {figures['device']}; "
        f"limits {limits['gb_per_s']:,} GB/s and {limits['gflop_per_s']:,} GFLOP/s"
    )
    sizes = [{"part": name.removesuffix("_bytes"), "GiB": round(size / 2**30, 2)} for name, size in memory.items()]
    sections = {
        "Decode": figures["decode"],
        "Rounds": figures["rounds"],
        "Prefill": figures["prefill"],
        "Memory": sizes,
    }
    return Group(heading, *(_table(title, rows) for title, rows in sections.items()))


def _table(title: str, rows: Sequence[dict[str, Any]]) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", box=None)
    for name in rows[0]:
        table.add_column(name.replace("_per_", "/").replace("_", " "), justify="right")
    for row in rows:
        table.add_row(*(f"{value:.0%}" if name == "share_of_limit" else str(value) for name, value in row.items()))
    return table

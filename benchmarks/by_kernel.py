"""Where a round's time goes on a GPU, by kernel.

    python benchmarks/by_kernel.py --synthetic qwen35-27b --streams 1,8 --prefill 2048

A kernel starts while the one before it still runs, so each is charged from that one's end to its own. The profiler
slows the host, so the wait for it is longer here than when serving.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from torch.profiler import ProfilerActivity, profile

from lanewise.bench.workloads import DEPTH, Workloads, advance
from lanewise.commands import flags
from lanewise.commands.terminal import note
from lanewise.core.lanes.loop import Lanes
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble

ROUNDS = 8
IDLE = "(waiting for the host)"


def breakdown(work: Callable[[], object], repeats: int, grids: bool) -> str:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            work()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(trace := f"{folder}/trace.json")
        events = [event for event in json.loads(Path(trace).read_text())["traceEvents"] if event.get("cat") == "kernel"]
    events.sort(key=lambda event: event["ts"])

    times, launches, clock = Counter[str](), Counter[str](), events[0]["ts"]
    for event in events:
        name = event["name"][:40] + (f" {event['args']['grid']}" if grids else "")
        start, end = max(event["ts"], clock), max(event["ts"] + event["dur"], clock)
        times[IDLE] += start - clock
        times[name] += end - start
        launches[name] += 1
        clock = end
    lines = [f"{times.total() / repeats:9.0f} µs in all"]
    for name, total in times.most_common():
        each = f"{launches[name] / repeats:6.0f} of {total / launches[name]:7.1f} µs" if launches[name] else " " * 20
        lines.append(f"{total / repeats:9.0f} µs {total / times.total():4.0%} {each}  {name}")
    return "\n".join(lines)


def decoding(lanes: Lanes, streams: int, depth: int, grids: bool) -> str:
    workloads = Workloads(lanes, 1)
    with workloads.decoding(streams, ROUNDS, depth):
        return breakdown(lambda: advance(workloads.lanes), ROUNDS, grids)


def prefilling(lanes: Lanes, tokens: int, grids: bool) -> str:
    workloads = Workloads(lanes, 1)
    workloads.prefill_s(tokens - 1)
    return breakdown(lambda: workloads.prefill_s(tokens), 1, grids)


@flags.takes_model(parallel=8, no_drafts=True, **flags.NO_DISK)
def main(
    options: Options,
    streams: Annotated[str, typer.Option(metavar="N,...", help="Stream counts to decode with.")] = "1,8",
    depth: Annotated[int, typer.Option(min=1, help="Tokens of context before they decode.")] = DEPTH,
    prefill: Annotated[int, typer.Option(min=2, help="Tokens of a prompt.")] = 2048,
    grids: Annotated[bool, typer.Option(help="Tell a kernel's launches apart by their grids.")] = False,
) -> None:
    """Profile plain decoding and a prompt."""
    counts = [int(count) for count in streams.split(",")]
    lanes = assemble(replace(options, parallel=max(counts)), note)
    for count in counts:
        print(f"A round of {count} streams\n{decoding(lanes, count, depth, grids)}", flush=True)
    print(f"A prompt of {prefill} tokens\n{prefilling(lanes, prefill, grids)}")


if __name__ == "__main__":
    typer.run(main)

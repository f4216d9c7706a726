"""What a drafter adds to a prompt and to a round, whether or not its drafts are right.

    python benchmarks/drafter_cost.py --synthetic ripple-65b-nvfp4 --synthetic-drafter ripple-65b-dflash2

A drafted round is whole: the drafter proposes, the target verifies so many rows, and both commit.
"""

import time
from collections.abc import Iterator
from itertools import chain, pairwise
from statistics import median
from typing import Annotated

import typer

from lanewise.bench.workloads import Workloads, advance
from lanewise.commands import flags
from lanewise.commands.terminal import note
from lanewise.core.lanes.calibration import TimingScheduler
from lanewise.core.lanes.loop import Lanes
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble

SHAPES = ((1, 16), (8, 8))  # streams, and rows for each
WIDTHS = range(16, 129, 8)


def prompts(lanes: Lanes, tokens: int, repeats: int) -> Iterator[str]:
    """In turns, so that a card that heats up slows both alike."""
    workloads = Workloads(lanes, 1)

    def seconds(draft: bool) -> float:
        lanes.submit(0, workloads.request(tokens, 2, draft))
        start = time.perf_counter()
        while not any(update.tokens for update in advance(lanes)):
            pass
        elapsed = time.perf_counter() - start
        lanes.cancel(0)
        return elapsed

    turns = [(seconds(False), seconds(True)) for _ in range(1 + repeats)]
    plain, drafted = map(median, zip(*turns[1:], strict=True))
    speeds = f"{tokens / plain:,.0f} tok/s, and {tokens / drafted:,.0f} with the drafter"
    yield f"Prefill of {tokens}: {speeds} ({drafted / plain - 1:+.1%} time)"


def drafted_rounds(lanes: Lanes, repeats: int) -> Iterator[str]:
    for streams, rows in SHAPES:
        plain_ms, rehearsal = (
            1e3 * Workloads(lanes, 1).decode_s(streams, 16),
            TimingScheduler(lanes.runner, lanes.scheduler.drafters, lanes.summary),
        )
        times = [rehearsal.time(streams, streams * rows) for _ in range(1 + repeats)]
        rehearsal.close()
        round_ms, draft_ms = map(median, zip(*times[1:], strict=True))
        costs = f"{round_ms:.2f} ms and {draft_ms:.2f} to draft, {(round_ms + draft_ms) / plain_ms:.2f} times"
        yield f"{streams} streams of {rows} rows: {costs} a plain round of {plain_ms:.2f}"


def wider_rounds(lanes: Lanes) -> Iterator[str]:
    times = {rows: 1e3 * Workloads(lanes, 1).round_s(rows) for rows in WIDTHS}
    yield "Rounds, in ms by rows: " + ", ".join(f"{rows}: {ms:.1f}" for rows, ms in times.items())
    step, rows = max((times[wide] / times[narrow] - 1, narrow) for narrow, wide in pairwise(WIDTHS))
    yield f"{WIDTHS.step} more rows add {step:.1%} at the most, after {rows}"


@flags.takes_model(parallel=8, no_drafts=False, **flags.NO_DISK)
def main(
    options: Options,
    prefill: Annotated[int, typer.Option(min=1, help="Tokens of a prompt.")] = 2048,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload.")] = 3,
) -> None:
    """Measure prompts and rounds with and without the drafter."""
    lanes = assemble(options, note)
    for line in chain(prompts(lanes, prefill, repeats), drafted_rounds(lanes, repeats), wider_rounds(lanes)):
        print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)

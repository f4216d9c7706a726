"""What one rank of tensor parallelism computes of a round, on a single GPU, and what its exchanges would add.

    python benchmarks/rank_share.py --synthetic qwen35-27b --ranks 2,4

The last rank, which has the largest share, runs without the others. Its rounds are timed with no exchanges at all, and
with a copy on the device in the place of each. Only the second keeps its rows finite, and so routes them to experts as
usual. The speeds over links are projections from assumed latencies and rates, and no measurements.
"""

import gc
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Annotated
from unittest.mock import patch

import typer
from torch import Tensor

from lanewise.commands import flags
from lanewise.commands.terminal import note
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Sampling
from lanewise.core.options import Options
from lanewise.core.startup import assembly
from lanewise.core.startup.placement import Placement, place
from lanewise.core.weights.cuts import Rank

ROUNDS = {"1 stream": (1, 1), "8 streams": (8, 1), "a prompt": (1, 2048)}  # streams, and the rows of each
LINKS = {"NVLink": (8e-6, 300e9), "PCIe": (18e-6, 20e9), "RDMA": (25e-6, 20e9)}  # seconds an exchange, bytes a second
DEPTH = 128


class Absent:
    """Peers that are not there. It counts what they would have sent."""

    recordable, sharing = True, 1

    def __init__(self, ranks: int) -> None:
        self.rank, self.copies, self.received = Rank(ranks - 1, ranks), True, list[int]()

    def gather(self, piece: Tensor, pieces: Tensor) -> None:
        self.received.append(pieces.nbytes - piece.nbytes)
        if self.copies:
            pieces[:] = piece

    def largest(self, values: Sequence[float]) -> list[float]:
        return list(values)


def round_ms(runner: Runner, streams: int, rows: int) -> float:
    """With its draws and its commit."""
    rng, repeats = random.Random(0), 2 if rows > 1 else 30

    def run(allocations: Sequence, count: int) -> float:
        windows = [Window(each, rng.choices(range(runner.model.vocab), k=count)) for each in allocations]
        start = time.perf_counter()
        runner.commit(runner.run(windows), dict.fromkeys(windows, count - 1))
        return 1e3 * (time.perf_counter() - start)

    allocations = [runner.pool.open(DEPTH + rows * (repeats + 1)) for _ in range(streams)]
    for allocation in allocations:
        runner.sampler.open(allocation.slot, Sampling(0), ())
        run([allocation], DEPTH)
    times = [run(allocations, rows) for _ in range(repeats + 1)]
    for allocation in allocations:
        runner.pool.close(allocation)
    return median(times[1:])


def measure(options: Options, peers: Absent | None) -> dict[str, list[float]]:
    """The milliseconds of each round: whole, or a rank's with copies and then without."""

    def place_rank(options: Options) -> Placement:
        placement = place(options)
        if peers:
            placement.stages[0].join(peers)
        return placement

    with patch.object(assembly, "place", place_rank):
        lanes = assembly.assemble(options, note)
    runner, summary = lanes.runner, lanes.summary
    sizes = summary.weight_bytes, summary.state_bytes, summary.workspace_bytes
    print("  weights {:.2f}, state {:.2f} and workspace {:.2f} GiB".format(*(size / 2**30 for size in sizes)))
    shapes = {name: (streams, min(rows, runner.limits.rows)) for name, (streams, rows) in ROUNDS.items()}
    times = {name: [round_ms(runner, *shape)] for name, shape in shapes.items()}
    if peers:
        peers.copies = False
        runner.record_again()
        for name, shape in shapes.items():
            times[name].append(round_ms(runner, *shape))
        peers.received.clear()
        runner._forward(runner.graph_runner._batch(1, 1).layout)
    return times


@flags.takes_model(parallel=8, no_drafts=True, no_prefix_cache=True, tensor_parallel=1, **flags.NO_DISK)
def main(
    options: Options,
    ranks: Annotated[str, typer.Option(metavar="N,...", help="Rank counts; 1 is the whole model.")] = "1,2",
) -> None:
    """Time a rank's share of a round."""
    whole: dict[str, list[float]] = {}
    for count in map(int, ranks.split(",")):
        print(f"One of {count} ranks" if count > 1 else "The whole model", flush=True)
        peers = Absent(count) if count > 1 else None
        times = measure(replace(options, no_mmproj=True, context=options.context or 8192), peers)
        gc.collect()
        whole = whole if peers else times
        for name, (copied, *alone) in times.items():
            if not peers:
                print(f"  {name}: {copied:.2f} ms")
                continue
            (streams, rows), (*layers, head) = ROUNDS[name], peers.received
            nbytes = streams * (rows * sum(layers) + head)
            share = f" ({alone[0] / whole[name][0]:.0%} and {copied / whole[name][0]:.0%})" if whole else ""
            print(f"  {name}: {alone[0]:.2f} ms, {copied:.2f} with copies{share};", end=" ")
            print(f"{len(peers.received)} exchanges bring it {nbytes / 1e6:.1f} MB; projected tok/s", end="")
            for link, (latency_s, rate) in LINKS.items():
                seconds = alone[0] / 1e3 + len(peers.received) * latency_s + nbytes / rate
                print(f", {link} {streams * rows / seconds:,.0f}", end="")
            print(flush=True)


if __name__ == "__main__":
    typer.run(main)

"""Fits one plan to the memory of every device in use, and moves weights to the host where it has to."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lanewise.core.compression.scorer import Scorer
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.lanes.encoder import Encoder
from lanewise.core.memory.plan import (
    Capacity,
    Memory,
    choose_context,
    choose_streams,
    gib,
    in_proportion,
    limits_for,
    plan_memory,
)
from lanewise.core.memory.snapshots import snapshot_budget
from lanewise.core.memory.workspace import stage_memory
from lanewise.core.model import Stage
from lanewise.core.model.tower import Tower
from lanewise.core.options import Options
from lanewise.core.startup.drafter import drafter_type
from lanewise.core.startup.placement import Placement
from lanewise.core.state.limits import Limits

Demand = tuple[Ops, Callable[[Limits], Memory]]  # of one network, on its device


class Usage(NamedTuple):
    """What one process holds on its devices."""

    devices: str
    weight_bytes: int
    state_bytes: int
    workspace_bytes: int


def demands_of(
    stages: Sequence[Stage], network: DraftNetwork | None, scorer: Scorer | None = None, tower: Tower | None = None
) -> list[Demand]:
    """What each network asks of its device. A drafter counts the taps that are made on its own."""
    demands: list[Demand] = []
    for stage in stages:
        taps = network.taps if network and network.ops is not stage.model.ops else ()
        demands.append((stage.model.ops, partial(stage_memory, stage, taps, stages=stages)))
    if network:
        demands.append((network.ops, partial(drafter_type(network).memory, network, stages[-1].model)))
    if scorer:
        demands.append((scorer.model.ops, lambda limits: scorer.memory))
    if tower:
        demands.append((tower.ops, partial(Encoder.memory, tower, stages[0].model.embedding.columns)))
    return demands


def fit(
    targets: Collection[Ops],
    demands: Sequence[Demand],
    options: Options,
    max_context: int,
    stream_drafts: int,
    weight_bytes: int,
) -> Limits:
    """Limits for the back ends of the target's stages, under which all demands are met."""
    keeps = not options.no_prefix_cache
    backends = list(dict.fromkeys(ops for ops, _ in demands))

    def plan(own: Sequence[Capacity], most: int) -> Limits:
        capacities = list(own)
        if any(ops.in_host_memory and ops.has_card for ops in backends):
            capacities.append(_machine(demands, snapshot_budget(options.snapshot_memory) if keeps else 0))
        context = options.context or choose_context(targets, capacities, streams, most, stream_drafts)
        limits = plan_memory(targets, capacities, streams, context, stream_drafts, keeps)
        return limits if options.context else in_proportion(limits, own, weight_bytes)

    capacities = {ops: _capacity(ops, demands) for ops in backends}
    longest = options.context or max_context
    streams = options.parallel or choose_streams(targets, [*capacities.values()], longest, stream_drafts)
    limits = plan([*capacities.values()], max_context)
    if all(capacity.demand(limits).nbytes <= capacity.free_bytes for capacity in capacities.values()):
        return limits
    for ops, capacity in capacities.items():
        while (short := capacity.demand(limits).nbytes - _free_bytes(ops)) > 0 and ops.spill.move(short):
            pass
    return plan([replace(_capacity(ops, demands), table_bytes=0, expert_bytes=0) for ops in backends], limits.context)


def memory_of(demands: Sequence[Demand], limits: Limits) -> Memory:
    """The sum of these demands, with what each back end takes for itself."""
    runtimes = sum(ops.runtime_bytes for ops in {ops for ops, _ in demands})
    return sum((demand(limits) for _, demand in demands), Memory(0, runtimes))


def usage_of(placement: Placement, weight_bytes: int, memory: Memory) -> Usage:
    spilled = sum(sum(ops.spill.nbytes(moved=True)) for ops in placement.backends)
    devices = ", ".join(str(ops.device) for ops in placement.stages)
    return Usage(devices, weight_bytes - spilled, memory.state_bytes, memory.workspace_bytes)


def concessions(
    placement: Placement, options: Options, limits: Limits, max_context: int, stream_drafts: int
) -> Iterator[str]:
    """What was given up so that the model fits."""
    if options.context is None and limits.context < max_context:
        yield f"Memory holds a context of {limits.context:,} tokens, of the model's {max_context:,}"
    if options.gpu_memory and not any(ops.has_card for ops in placement.backends):
        yield "No GPU is in use, so --gpu-memory has nothing to cap"
    for ops in placement.backends:
        for what, nbytes in zip(("embedding table", "experts"), ops.spill.nbytes(moved=True), strict=True):
            if nbytes:
                yield f"Keeping {gib(nbytes)} of {what} in host memory, for {ops.device} to read from there"
    if limits.rows < (rows := limits_for(placement.stages, limits.streams, limits.context, stream_drafts).rows):
        yield f"Reading prompts {limits.rows} tokens at a time rather than {rows}, to save memory"


def _capacity(ops: Ops, demands: Sequence[Demand]) -> Capacity:
    demand = partial(memory_of, [demand for demand in demands if demand[0] is ops])
    free, (_, moved_experts) = _free_bytes(ops), ops.spill.nbytes(moved=True)
    return Capacity(ops.name, demand, free, not ops.has_card, *ops.spill.nbytes(moved=False), moved_experts > 0)


def _free_bytes(ops: Ops) -> int:
    """Ranks that draw on the same memory each plan with their share of it."""
    return ops.free_bytes() // (ops.exchange.peers.sharing if ops.exchange else 1)


def _machine(demands: Sequence[Demand], snapshot_bytes: int) -> Capacity:
    """The capacity of the whole machine.

    Where a GPU has no memory of its own, it draws on the same as the CPU and the prefix cache's snapshots.
    """
    demand = partial(memory_of, [demand for demand in demands if demand[0].in_host_memory])
    return Capacity("this machine", demand, max(host_bytes() - snapshot_bytes, 0), shared=True)

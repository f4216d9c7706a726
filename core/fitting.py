"""Fits one plan to the memory of every device in use, and moves weights to the host where it has to."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from lanewise.core.compression.scorer import Scorer
from lanewise.core.drafters.loading import drafter_type
from lanewise.core.drafters.models import DraftNetwork
from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.model import Stage
from lanewise.core.options import Options
from lanewise.core.placement import Placement
from lanewise.core.state.cache import snapshot_budget
from lanewise.core.state.limits import Limits
from lanewise.core.state.plan import (
    Memory,
    Room,
    choose_context,
    gib,
    in_proportion,
    limits_for,
    plan_memory,
    stage_memory,
)

Demand = tuple[Ops, Callable[[Limits], Memory]]  # of one network, on its device


def demands_of(stages: Sequence[Stage], network: DraftNetwork | None, scorer: Scorer | None = None) -> list[Demand]:
    """A drafter counts the taps that are made on its own device."""
    demands: list[Demand] = []
    for stage in stages:
        taps = network.taps if network and network.ops is not stage.model.ops else ()
        demands.append((stage.model.ops, partial(stage_memory, stage, taps)))
    if network:
        demands.append((network.ops, partial(drafter_type(network).memory, network, stages[-1].model)))
    if scorer:
        demands.append((scorer.model.ops, lambda limits: scorer.memory))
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

    def plan(own: Sequence[Room], most: int) -> Limits:
        rooms = list(own)
        if any(ops.in_host_memory and ops.kind == "gpu" for ops in backends):
            rooms.append(_machine(demands, snapshot_budget(options.snapshot_memory) if keeps else 0))
        context = options.context or choose_context(targets, rooms, options.parallel, most, stream_drafts)
        limits = plan_memory(targets, rooms, options.parallel, context, stream_drafts, keeps)
        return limits if options.context else in_proportion(limits, own, weight_bytes)

    rooms = {ops: _room(ops, demands) for ops in backends}
    limits = plan([*rooms.values()], max_context)
    if all(room.demand(limits).nbytes <= room.free_bytes for room in rooms.values()):
        return limits
    for ops, room in rooms.items():
        while (short := room.demand(limits).nbytes - ops.free_bytes()) > 0 and ops.spill.move(short):
            pass
    return plan([replace(_room(ops, demands), table_bytes=0, expert_bytes=0) for ops in backends], limits.context)


def memory_of(demands: Sequence[Demand], limits: Limits) -> Memory:
    """With what each back end takes for itself."""
    runtimes = sum(ops.runtime_bytes for ops in {ops for ops, _ in demands})
    return sum((demand(limits) for _, demand in demands), Memory(0, runtimes))


def concessions(
    placement: Placement, options: Options, limits: Limits, max_context: int, stream_drafts: int
) -> Iterator[str]:
    """What was given up so that the model fits."""
    if options.context is None and limits.context < max_context:
        yield f"Memory holds a context of {limits.context:,} tokens, of the model's {max_context:,}"
    if options.gpu_memory and all(ops.kind == "cpu" for ops in placement.backends):
        yield "No GPU is in use, so --gpu-memory has nothing to cap"
    for ops in placement.backends:
        for what, nbytes in zip(("embedding table", "experts"), ops.spill.nbytes(moved=True), strict=True):
            if nbytes:
                yield f"Keeping {gib(nbytes)} of {what} in host memory, for {ops.device} to read from there"
    if limits.rows < (rows := limits_for(placement.stages, limits.streams, limits.context, stream_drafts).rows):
        yield f"Reading prompts {limits.rows} tokens at a time rather than {rows}, to save memory"


def _room(ops: Ops, demands: Sequence[Demand]) -> Room:
    demand = partial(memory_of, [demand for demand in demands if demand[0] is ops])
    free, (_, moved_experts) = ops.free_bytes(), ops.spill.nbytes(moved=True)
    return Room(ops.name, demand, free, ops.kind == "cpu", *ops.spill.nbytes(moved=False), moved_experts > 0)


def _machine(demands: Sequence[Demand], snapshot_bytes: int) -> Room:
    """Where a GPU has no memory of its own, it draws on the same as the CPU and the prefix cache's snapshots."""
    demand = partial(memory_of, [demand for demand in demands if demand[0].in_host_memory])
    return Room("this machine", demand, max(host_bytes() - snapshot_bytes, 0), shared=True)

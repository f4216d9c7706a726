"""Decides at start-up how memory is spent, so that nothing can run out of it later."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.model import Model, matrices_of
from lanewise.core.state.extents import extents
from lanewise.core.state.kinds import Kind
from lanewise.core.state.limits import Limits

DEPTH = 31
_SCORED_ROWS = 64
_KEPT_CONTEXTS = 4
_CONTEXT_STEP = 256  # a suggested context is a multiple of this


@dataclass(frozen=True)
class Memory:
    state_bytes: int
    workspace_bytes: int  # an upper bound on what a round takes while it runs

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.state_bytes + other.state_bytes, self.workspace_bytes + other.workspace_bytes)


def limits_for(ops: Ops, streams: int, context: int, stream_drafts: int) -> Limits:
    """Limits under which every stream can hold a full context."""
    drafts = min(ops.draft_rows, streams * stream_drafts)
    rows = max(ops.prompt_rows, streams + drafts + ops.mixed_rows)
    outputs = max(streams + drafts + _SCORED_ROWS, ops.buckets[-1])
    return Limits(streams, context, streams * context, rows, drafts, min(DEPTH, drafts), outputs, ops.mixed_rows)


def plan_memory(
    ops: Ops,
    demand: Callable[[Limits], Memory],
    streams: int,
    context: int,
    stream_drafts: int,
    free_bytes: int,
    keeps_prefixes: bool = False,
) -> Limits:
    """Streams share as many cache tokens as fit. Less than one full context is refused.

    Kept prefixes want room beside even a lone stream, and in time fill all that there is: a CPU spares half for others.
    """

    def limits(streams: int, context: int, cache_tokens: int) -> Limits:
        return replace(limits_for(ops, streams, context, stream_drafts), cache_tokens=cache_tokens)

    def needs(streams: int, context: int, cache_tokens: int) -> int:
        memory = demand(limits(streams, context, cache_tokens))
        return memory.state_bytes + memory.workspace_bytes

    def largest(values: range, cost: Callable[[int], int], budget: int = free_bytes) -> int | None:
        fitting = bisect_left(values, True, key=lambda value: cost(value) > budget)
        return values[fitting - 1] if fitting else None

    if needs(streams, context, context) <= free_bytes:
        sizes = range(context, max(streams, _KEPT_CONTEXTS * keeps_prefixes) * context + 1)
        budget = free_bytes // 2 if keeps_prefixes and ops.kind == "cpu" else free_bytes
        return limits(streams, context, largest(sizes, lambda size: needs(streams, context, size), budget) or context)

    shorter = range(_CONTEXT_STEP, context, _CONTEXT_STEP)
    advice = []
    if fit := largest(shorter, lambda size: needs(streams, size, size)):
        advice.append(f"--context {fit}")
    if fit := largest(range(1, streams), lambda count: needs(count, context, context)):
        advice.append(f"--parallel {fit}")
    if not advice and (fit := largest(shorter, lambda size: needs(1, size, size))):
        advice.append(f"--context {fit} --parallel 1")
    raise SetupError(
        f"--context {context} with --parallel {streams} needs {gib(needs(streams, context, context))} beside the "
        f"weights, but {gib(free_bytes)} is free; {' or '.join(advice) or 'only a smaller model'} would fit"
    )


def gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"


def target_memory(model: Model, limits: Limits) -> Memory:
    """Beside the network: the sampler's tables and copies of the logits, and what the back end takes for itself."""
    ops = model.ops
    copies = limits.outputs if ops.kind == "gpu" else 2 * (limits.outputs + sum(ops.buckets))
    own = Memory(8 * limits.streams * model.vocab, 4 * copies * model.vocab + ops.runtime_bytes)
    return own + network_memory(ops, model.state, matrices_of(model.blocks), model.output, limits)


def network_memory(ops: Ops, state: Sequence[Kind], matrices: Sequence[Matrix], head: Matrix, limits: Limits) -> Memory:
    """State, and the activations and logits of one wide round and of the recorded ones."""
    pools = extents(state, limits, ops.cache_type)
    entries = sum(len(kind.layers) * kind.width * extent.entries * extent.dtype.itemsize for kind, extent in pools)
    widths = [matrix.products * (matrix.rows + matrix.columns) for matrix in matrices]
    buckets = [rows for rows in ops.buckets if rows <= limits.rows]
    # Graphs share and reuse their activations. A CPU recording holds on to those of every layer.
    recorded = 2 * max(widths) * max(buckets) if ops.kind == "gpu" else sum(widths) * sum(buckets)
    values = 2 * max(widths) * limits.rows + recorded + (limits.outputs + sum(buckets)) * head.rows
    scratch = max(ops.scratch_bytes(head, limits.outputs), *(ops.scratch_bytes(m, limits.rows) for m in matrices))
    return Memory(entries, 4 * values + scratch)

"""Decides at start-up how memory is spent, so that nothing can run out of it later."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.state.limits import Limits
from lanewise.core.state.store import extents

_DEPTH = 31
_DRAFTS = 128
_SCORED_ROWS = 64
_CONTEXT_STEP = 256  # a suggested context is a multiple of this


@dataclass(frozen=True)
class Plan:
    limits: Limits
    state_bytes: int
    workspace_bytes: int  # an upper bound on what one round takes while it runs


def limits_for(ops: Ops, streams: int, context: int, drafting: bool) -> Limits:
    """Limits under which every stream can hold a full context."""
    drafts = min(_DRAFTS, streams * _DEPTH) if drafting else 0
    rows = max(ops.prompt_rows, streams + drafts + ops.mixed_rows)
    outputs = max(streams + drafts + _SCORED_ROWS, ops.buckets[-1])
    return Limits(streams, context, streams * context, rows, drafts, _DEPTH if drafting else 0, outputs)


def plan_memory(models: Sequence[Model], streams: int, context: int, drafting: bool, free_bytes: int) -> Plan:
    """Streams share as many cache tokens as fit. Less than one full context is refused."""

    def plan(streams: int, context: int, cache_tokens: int) -> Plan:
        limits = replace(limits_for(models[0].ops, streams, context, drafting), cache_tokens=cache_tokens)
        state = sum(_state_bytes(model, limits) for model in models)
        return Plan(limits, state, sum(_workspace_bytes(model, limits) for model in models))

    def needs(streams: int, context: int, cache_tokens: int) -> int:
        planned = plan(streams, context, cache_tokens)
        return planned.state_bytes + planned.workspace_bytes

    def largest(values: range, cost: Callable[[int], int]) -> int | None:
        fitting = bisect_left(values, True, key=lambda value: cost(value) > free_bytes)
        return values[fitting - 1] if fitting else None

    if tokens := largest(range(context, streams * context + 1), lambda tokens: needs(streams, context, tokens)):
        return plan(streams, context, tokens)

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


def _state_bytes(model: Model, limits: Limits) -> int:
    pools = extents(model.state, limits, model.ops.cache_type)
    sampler = 8 * limits.streams * model.vocab
    return sampler + sum(
        len(kind.layers) * kind.width * extent.entries * extent.dtype.itemsize for kind, extent in pools
    )


def _workspace_bytes(model: Model, limits: Limits) -> int:
    """A block's activations, logits with the sampler's two copies, and what the back end takes for itself.

    All of it counts twice, since recorded rounds and the others draw on separate pools.
    """
    matrices = model.block_matrices()
    activations = 4 * limits.rows * 2 * max(matrix.rows + matrix.columns for matrix in matrices)
    logits = 4 * limits.outputs * 3 * model.vocab
    return 2 * (activations + logits) + model.ops.reserve_bytes(matrices, limits.context)

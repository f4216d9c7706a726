"""Finds the lowest score that top-k, top-p and min-p keep, without a sort. Counts and masses are integers, so the
order in which they are added does not matter."""

import triton.language as tl
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, jit, kernel

GROUP = constexpr(128)  # scores under one maximum
_VISIT = constexpr(32)  # groups that are read at a time
_LOWEST = constexpr(-3e38)
_INF = constexpr(float("inf"))


@jit
def _weigh(scores: Value, bar: Value, peak: Value, MASS: constexpr) -> Value:
    """The count or mass of the scores at or above a bar."""
    weights = (tl.exp(scores - peak) * 4294967296.0).to(tl.int64) if MASS else tl.full(scores.shape, 1, tl.int64)
    return tl.where(scores >= bar, weights, 0)


@jit
def _survey(scores: Pointer, maxima: Value, listing: Pointer, bar: Value, peak: Value, MASS: constexpr) -> Value:
    """The weight at or above a bar, and the nearest scores on either side. Reads only the groups that reach it."""
    reaching = maxima >= bar
    count = tl.sum(reaching.to(tl.int32))
    tl.debug_barrier()
    tl.store(listing + tl.cumsum(reaching.to(tl.int32), 0) - 1, tl.arange(0, maxima.shape[0]), reaching)
    tl.debug_barrier()
    weight = tl.zeros((_VISIT, GROUP), tl.int64)
    above, below = tl.full((_VISIT, GROUP), _INF, tl.float32), tl.full((_VISIT, GROUP), -_INF, tl.float32)
    for first in range(0, count, _VISIT):
        place = first + tl.arange(0, _VISIT)
        group = tl.load(listing + place, place < count, 0)
        values = tl.load(
            scores + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], (place < count)[:, None], -_INF
        )
        weight += _weigh(values, bar, peak, MASS)
        above = tl.minimum(above, tl.where(values >= bar, values, _INF))
        below = tl.maximum(below, tl.where(values < bar, values, -_INF))
    return tl.sum(weight), tl.min(above), tl.maximum(tl.max(below), tl.max(tl.where(reaching, -_INF, maxima)))


@jit
def _highest_bar(
    scores: Pointer, maxima: Value, listing: Pointer, low: Value, peak: Value, needed: Value, MASS: constexpr
) -> Value:
    """The highest bar from `low` up that leaves the needed weight. Each halving moves a bound onto a real score."""
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        bar = tl.where(middle > low, middle, high)
        if tl.sum(_weigh(maxima, bar, peak, MASS)) >= needed:
            low = tl.min(tl.where(maxima >= bar, maxima, _INF))
        else:
            weight, above, below = _survey(scores, maxima, listing, bar, peak, MASS)
            low, high = tl.where(weight >= needed, above, low), tl.where(weight >= needed, high, below)
    return low


@kernel()
def find_bars(
    scores: Pointer, group_maxima: Pointer, listings: Pointer, bars: Pointer, outputs: Pointer, slots: Pointer,
    temperatures: Pointer, top_ks: Pointer, top_ps: Pointer, min_ps: Pointer,
    GROUPS: constexpr, BLOCK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    output, group = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.maximum(tl.load(slots + tl.load(outputs + output)), 0)
    top_k, top_p, min_p = tl.load(top_ks + slot), tl.load(top_ps + slot), tl.load(min_ps + slot)
    bar = tl.full((), _LOWEST, tl.float32)
    if (tl.load(temperatures + slot) > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        maxima = tl.load(group_maxima + output * GROUPS + group, group < GROUPS, -_INF)
        row, listing, peak = scores + output * GROUPS * GROUP, listings + output * BLOCK, tl.max(maxima)
        if top_k > 0:
            bar = _highest_bar(row, maxima, listing, bar, peak, top_k.to(tl.int64), False)
        if top_p < 1:
            bar = tl.maximum(bar, peak - 23)  # below this a score has no integer mass
            total, _, _ = _survey(row, maxima, listing, bar, peak, True)
            needed = tl.maximum(tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), 1)
            bar = _highest_bar(row, maxima, listing, bar, peak, needed, True)
        if min_p > 0:
            bar = tl.maximum(bar, peak + tl.log(min_p))
    tl.store(bars + output, bar)

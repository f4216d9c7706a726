"""Rounds rows to 16-bit integers, under a power of two for each block of columns. A row ignores its neighbours."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lanewise.core.kernels.cpu.arrays import Array
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import ROUNDER, lane_max, lane_sum
from lanewise.core.kernels.cpu.vectors import (
    LANES,
    Vector,
    evens,
    fma,
    from_bits,
    load,
    odds,
    splat,
    store,
    to_bits,
    where,
)

BLOCK = 2 * LANES  # columns

_FEW_WEIGHTS = 1 << 19
_BITS = 14  # a block's largest value becomes at least 2 ** 14
_HEADROOM = 1 + 2.0**-14  # so that none rounds up to 2 ** 15
_ONE, _INFINITE = 127, 255  # as a float's exponent


@dataclass(frozen=True, eq=False)
class Rounded:
    """A value is its integer times its block's step. The step is NaN if a value is not finite."""

    pairs: Tensor  # int32 [rows, columns / 2]: an even column's integer in the low half, and the next in the high
    steps: Tensor  # float32 [rows, blocks]
    sums: Tensor  # float32 [rows, groups]: of the rounded values that meet one minimum of the weights


def part_count(weights: int) -> int:
    """A matrix of few weights is cheap, so what rounding left of a row is rounded and multiplied by it too.

    Tiny models, which prove that a file is read rightly, then have float32's precision through these same kernels.
    """
    return 2 if weights <= _FEW_WEIGHTS else 1


@inline
def _size(x: Vector) -> Vector:
    """The magnitude, with NaN as infinity."""
    size = from_bits(to_bits(x) & 0x7FFFFFFF)
    return where(size < math.inf, size, math.inf)


@Kernel
def round_rows(row: int, x: Array, out: Rounded, rest: Array) -> None:
    """`rest` gets what the rounding leaves, unless it has no rows."""
    steps: Array = out.steps
    sums: Array = out.sums
    blocks = steps.shape[1]
    for block in range(blocks):
        early, late = load(x[row], block * BLOCK, LANES), load(x[row], block * BLOCK + LANES, LANES)
        peak = splat(max(lane_max(_size(early)), lane_max(_size(late))), LANES)
        exponent = to_bits(peak * _HEADROOM) >> 23
        shift = where(exponent > _BITS, exponent - _BITS, 1)
        step, inverse = from_bits(shift << 23)[0], from_bits(2 * _ONE - shift << 23)
        low, high = fma(early, inverse, ROUNDER), fma(late, inverse, ROUNDER)
        pairs = to_bits(evens(low, high)) & 0xFFFF | to_bits(odds(low, high)) << 16
        store(out.pairs[row], block * LANES, pairs)
        step = np.float32(math.nan if exponent[0] == _INFINITE else step if peak[0] else 0.0)
        steps[row, block] = step
        if len(rest):
            store(rest[row], block * BLOCK, fma(ROUNDER - low, step, early))
            store(rest[row], block * BLOCK + LANES, fma(ROUNDER - high, step, late))
        first, second = lane_sum(low - ROUNDER), lane_sum(high - ROUNDER)
        if sums.shape[1] == blocks:
            sums[row, block] = (first + second) * step
        else:
            sums[row, 2 * block], sums[row, 2 * block + 1] = first * step, second * step

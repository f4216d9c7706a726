"""Functions of vectors and of rows, built from single operations in a fixed order."""

import math

import numpy as np

from lanewise.core.kernels.cpu.arrays import Array, local
from lanewise.core.kernels.cpu.jit import inline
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

_HALVINGS = LANES.bit_length() - 1
_LOG2_E = math.log2(math.e)
_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_GELU = math.sqrt(8 / math.pi)
_TAYLOR = tuple(1 / math.factorial(power) for power in range(7, -1, -1))


@inline
def read(row: Array, start: int, beyond: float) -> Vector:
    """The vector at `start`, with `beyond` in any lanes past the row's end."""
    if start + LANES <= len(row):
        return load(row, start, LANES)
    edge = local(np.float32, LANES)
    for lane in range(LANES):
        edge[lane] = row[start + lane] if start + lane < len(row) else beyond
    return load(edge, 0, LANES)


@inline
def write(row: Array, start: int, vector: Vector) -> None:
    """Store the lanes that fall within the row."""
    if start + LANES <= len(row):
        store(row, start, vector)
    else:
        for lane in range(len(row) - start):
            row[start + lane] = vector[lane]


@inline
def copy(source: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = source[i]


@inline
def fill(out: Array, value: float) -> None:
    for i in range(len(out)):
        out[i] = value


@inline
def larger(a: Vector, b: Vector) -> Vector:
    """Keeps a where b is NaN."""
    return where(b > a, b, a)


@inline
def at_most(x: Vector, limit: float) -> Vector:
    """Keeps a NaN."""
    return where(x > limit, limit, x)


@inline
def pair_sums(a: Vector, b: Vector) -> Vector:
    """The sums of neighbouring lanes in a, then in b."""
    return evens(a, b) + odds(a, b)


@inline
def lane_sum(x: Vector) -> np.float32:
    for _ in range(_HALVINGS):
        x = pair_sums(x, x)
    return np.float32(x[0])


@inline
def lane_max(x: Vector) -> np.float32:
    for _ in range(_HALVINGS):
        x = larger(evens(x, x), odds(x, x))
    return np.float32(x[0])


@inline
def exp(x: Vector) -> Vector:
    """Within about an ulp from -87 to 88; zero below, so that nothing is subnormal, and infinite above."""
    shifted = fma(x, _LOG2_E, ROUNDER)
    twos = shifted - ROUNDER
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
    series = fma(rest, _TAYLOR[0], _TAYLOR[1])
    for term in range(2, len(_TAYLOR)):
        series = fma(series, rest, _TAYLOR[term])
    result = series * from_bits(to_bits(shifted) + 127 << 23)
    return where(x < -87.0, 0.0, where(x > 88.0, math.inf, result))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(-x))


@inline
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(-x))


@inline
def gelu(x: Vector) -> Vector:
    return x / (1.0 + exp(-x * fma(x * x, _GELU * 0.044715, _GELU)))


@inline
def capped(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap), within a few ulps of the cap."""
    return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0)


@inline
def sum_of_squares(row: Array) -> np.float32:
    sums = splat(0.0, LANES)
    for start in range(0, len(row), LANES):
        x = read(row, start, 0.0)
        sums = fma(x, x, sums)
    return lane_sum(sums)


@inline
def rms_norm(row: Array, weight: Array, eps: float, out: Array) -> None:
    scale = 1.0 / math.sqrt(sum_of_squares(row) / len(row) + eps)
    for start in range(0, len(row), LANES):
        write(out, start, read(row, start, 0.0) * scale * read(weight, start, 0.0))

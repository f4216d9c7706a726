"""A decoder for each format. It reads a block as the file lays it out, for one row in each lane.

A weight is `code * scale + offset`, which is exact in float32 or rounds once, as the format's definition does.
"""

from collections.abc import Callable
from typing import NamedTuple

from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_bits, from_half_bits, to_float
from lanewise.core.weights.formats import BF16, F16, F32, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0

_NO_OFFSET = -0.0  # unlike 0.0, adding it changes nothing, so the compiler drops the addition


class Decoder(NamedTuple):
    group_size: int  # columns that share a scale and an offset
    scaling: Callable[[Block, int], tuple[Vector, Vector]]  # those two, for a group of a block
    code: Callable[[Block, int, int], Vector]  # as a float, for a column of a group


@inline
def _half(block: Block, at: int) -> Vector:
    return from_half_bits(block[at] | block[at + 1] << 8)


@inline
def _signed(byte: Vector) -> Vector:
    return to_float(byte << 24 >> 24)


@inline
def _unscaled(block: Block, group: int) -> tuple[Vector, Vector]:
    return 1.0, _NO_OFFSET


@inline
def _f32(block: Block, group: int, i: int) -> Vector:
    return from_bits(block[0])


@inline
def _f16(block: Block, group: int, i: int) -> Vector:
    return from_half_bits(block[0])


@inline
def _bf16(block: Block, group: int, i: int) -> Vector:
    return from_bits(block[0] << 16)


@inline
def _q8_0_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    return _half(block, 0), _NO_OFFSET


@inline
def _q8_0(block: Block, group: int, i: int) -> Vector:
    return _signed(block[2 + i])


@inline
def _q4_0_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    scale = _half(block, 0)
    return scale, scale * -8.0


@inline
def _q4_0(block: Block, group: int, i: int) -> Vector:
    return to_float(block[2 + i] >> 4 * group & 15)


@inline
def _k_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    if group < 4:
        scale, minimum = block[4 + group] & 63, block[8 + group] & 63
    else:
        low = block[8 + group]
        scale, minimum = low & 15 | block[group] >> 6 << 4, low >> 4 | block[4 + group] >> 6 << 4
    return to_float(scale) * _half(block, 0), -(to_float(minimum) * _half(block, 2))


@inline
def _k_nibble(block: Block, start: int, group: int, i: int) -> Vector:
    return block[start + 32 * (group >> 1) + i] >> 4 * (group & 1) & 15


@inline
def _q4_k(block: Block, group: int, i: int) -> Vector:
    return to_float(_k_nibble(block, 16, group, i))


@inline
def _q5_k(block: Block, group: int, i: int) -> Vector:
    return to_float(_k_nibble(block, 48, group, i) | block[16 + i] << 4 >> group & 16)


@inline
def _q6_k_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    scale = _signed(block[192 + group]) * _half(block, 208)
    return scale, scale * -32.0


@inline
def _q6_k(block: Block, group: int, i: int) -> Vector:
    half = group >> 3
    low = block[64 * half + 16 * (group & 3) + i] >> (group & 4) & 15
    high = block[128 + 32 * half + 16 * (group & 1) + i] << 4 >> (group & 6) & 48
    return to_float(low | high)


DECODERS = {
    F32: Decoder(1, _unscaled, _f32),
    F16: Decoder(1, _unscaled, _f16),
    BF16: Decoder(1, _unscaled, _bf16),
    Q8_0: Decoder(32, _q8_0_scaling, _q8_0),
    Q4_0: Decoder(16, _q4_0_scaling, _q4_0),
    Q4_K: Decoder(32, _k_scaling, _q4_k),
    Q5_K: Decoder(32, _k_scaling, _q5_k),
    Q6_K: Decoder(16, _q6_k_scaling, _q6_k),
}

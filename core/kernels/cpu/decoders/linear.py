"""Formats whose codes stand for evenly spaced values."""

from lanewise.core.kernels.cpu.decoders.parts import Decoder, block_scaling, field, half, nibble
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, to_float
from lanewise.core.weights.formats import Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0


@inline
def _signed(byte: Vector) -> Vector:
    return to_float(byte << 24 >> 24)


@inline
def _centred(scale: Vector, zero: float) -> tuple[Vector, Vector]:
    return scale, scale * -zero


@inline
def _q8_0(block: Block, group: int, i: int) -> Vector:
    return _signed(block[2 + i])


@inline
def _q4_0_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    return _centred(half(block, 0), 8.0)


@inline
def _q4_0(block: Block, group: int, i: int) -> Vector:
    return to_float(nibble(block, 2, group, i))


@inline
def _scale_and_offset(block: Block, group: int) -> tuple[Vector, Vector]:
    return half(block, 0), half(block, 2)


@inline
def _q4_1(block: Block, group: int, i: int) -> Vector:
    return to_float(nibble(block, 4, group, i))


@inline
def _five_bits(block: Block, start: int, group: int, i: int) -> Vector:
    """A group is the 8 columns that share a byte of fifth bits."""
    return to_float(nibble(block, start + 4, group >> 1, 8 * (group & 1) + i) | block[start + group] << 4 >> i & 16)


@inline
def _q5_0_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    return _centred(half(block, 0), 16.0)


@inline
def _q5_0(block: Block, group: int, i: int) -> Vector:
    return _five_bits(block, 2, group, i)


@inline
def _q5_1(block: Block, group: int, i: int) -> Vector:
    return _five_bits(block, 4, group, i)


@inline
def _k_pair(block: Block, start: int, group: int, i: int) -> Vector:
    """Two bits of a column. 32 bytes hold eight groups of 16, two of them at each shift."""
    return block[start + 32 * (group >> 3) + 16 * (group & 1) + i] >> (group & 6) & 3


@inline
def _q2_k_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    return to_float(block[group] & 15) * half(block, 80), -(to_float(block[group] >> 4) * half(block, 82))


@inline
def _q2_k(block: Block, group: int, i: int) -> Vector:
    return to_float(_k_pair(block, 16, group, i))


@inline
def _q3_k_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    low, high = field(block, 96 + (group & 7), 4, group >> 3), field(block, 104 + (group & 3), 2, group >> 2)
    return _centred(to_float((low | high << 4) - 32) * half(block, 108), 4.0)


@inline
def _q3_k(block: Block, group: int, i: int) -> Vector:
    return to_float(_k_pair(block, 32, group, i) | block[16 * (group & 1) + i] << 2 >> (group >> 1) & 4)


@inline
def _k_scaling(block: Block, group: int) -> tuple[Vector, Vector]:
    if group < 4:
        scale, minimum = block[4 + group] & 63, block[8 + group] & 63
    else:
        low = block[8 + group]
        scale, minimum = low & 15 | block[group] >> 6 << 4, low >> 4 | block[4 + group] >> 6 << 4
    return to_float(scale) * half(block, 0), -(to_float(minimum) * half(block, 2))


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
    return _centred(_signed(block[192 + group]) * half(block, 208), 32.0)


@inline
def _q6_k(block: Block, group: int, i: int) -> Vector:
    side = group >> 3
    low = block[64 * side + 16 * (group & 3) + i] >> (group & 4) & 15
    high = block[128 + 32 * side + 16 * (group & 1) + i] << 4 >> (group & 6) & 48
    return to_float(low | high)


DECODERS = {
    Q8_0: Decoder(32, block_scaling, _q8_0),
    Q4_0: Decoder(16, _q4_0_scaling, _q4_0),
    Q4_1: Decoder(16, _scale_and_offset, _q4_1),
    Q5_0: Decoder(8, _q5_0_scaling, _q5_0),
    Q5_1: Decoder(8, _scale_and_offset, _q5_1),
    Q2_K: Decoder(16, _q2_k_scaling, _q2_k),
    Q3_K: Decoder(16, _q3_k_scaling, _q3_k),
    Q4_K: Decoder(32, _k_scaling, _q4_k),
    Q5_K: Decoder(32, _k_scaling, _q5_k),
    Q6_K: Decoder(16, _q6_k_scaling, _q6_k),
}

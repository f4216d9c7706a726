"""Formats whose codes stand for evenly spaced values. These are multiplied as integers, two columns at a time."""

from collections.abc import Callable
from typing import NamedTuple

from lanewise.core.kernels.cpu.decoders.parts import block_scale, field, half, single_scale, word
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.pairs import Pairs, pair, paired, signed_pair
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, to_float
from lanewise.core.weights import formats
from lanewise.core.weights.formats import Q2_K, Q3_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0


class LinearDecoder(NamedTuple):
    """A weight is `code * scale - minimum`, and a code is an integer of at most 8 bits and a sign."""

    group_size: int  # columns that share a scale and a minimum: 16 or 32
    scale: Callable[[Block, int], Vector]  # of a group of a block
    codes: Callable[[Block, int, int], Pairs]  # for an even column of a group, and the next
    together: int = 1  # groups that share bytes, and so are cheapest to decode at once
    minimum: Callable[[Block, int], Vector] | None = None


@inline
def _q8_0(block: Block, group: int, i: int) -> Pairs:
    return signed_pair(block, 2 + i)


@inline
def _nibbles(block: Block, start: int, group: int, i: int) -> Pairs:
    """16 bytes hold two groups of 16 codes: one in their low halves, and the next in their high halves."""
    return pair(block, start + i) >> 4 * group & 15


@inline
def _q4_0(block: Block, group: int, i: int) -> Pairs:
    return _nibbles(block, 2, group, i) - 8


@inline
def _block_minimum(block: Block, group: int) -> Vector:
    return -half(block, 2)


@inline
def _q4_1(block: Block, group: int, i: int) -> Pairs:
    return _nibbles(block, 4, group, i)


@inline
def _five_bits(block: Block, start: int, group: int, i: int) -> Pairs:
    """A word holds the fifth bits of a group."""
    fifths = word(block, start + 2 * group)
    return _nibbles(block, start + 4, group, i) | (paired(fifths | fifths >> 1 << 16) >> i & 1) << 4


@inline
def _q5_0(block: Block, group: int, i: int) -> Pairs:
    return _five_bits(block, 2, group, i) - 16


@inline
def _q5_1(block: Block, group: int, i: int) -> Pairs:
    return _five_bits(block, 4, group, i)


@inline
def _two_bits(block: Block, start: int, group: int, i: int) -> Pairs:
    """32 bytes hold eight groups of 16, two of them at each shift."""
    return pair(block, start + 32 * (group >> 3) + 16 * (group & 1) + i) >> (group & 6) & 3


@inline
def _q2_k_scale(block: Block, group: int) -> Vector:
    return to_float(block[group] & 15) * half(block, 80)


@inline
def _q2_k_minimum(block: Block, group: int) -> Vector:
    return to_float(block[group] >> 4) * half(block, 82)


@inline
def _q2_k(block: Block, group: int, i: int) -> Pairs:
    return _two_bits(block, 16, group, i)


@inline
def _q3_k_scale(block: Block, group: int) -> Vector:
    low, high = field(block, 96 + (group & 7), 4, group >> 3), field(block, 104 + (group & 3), 2, group >> 2)
    return to_float((low | high << 4) - 32) * half(block, 108)


@inline
def _q3_k(block: Block, group: int, i: int) -> Pairs:
    return (_two_bits(block, 32, group, i) | pair(block, 16 * (group & 1) + i) << 2 >> (group >> 1) & 4) - 4


@inline
def _k_scale(block: Block, group: int) -> Vector:
    six_bits = block[4 + group] & 63 if group < 4 else block[8 + group] & 15 | block[group] >> 6 << 4
    return to_float(six_bits) * half(block, 0)


@inline
def _k_minimum(block: Block, group: int) -> Vector:
    six_bits = block[8 + group] & 63 if group < 4 else block[8 + group] >> 4 | block[4 + group] >> 6 << 4
    return to_float(six_bits) * half(block, 2)


@inline
def _k_nibbles(block: Block, start: int, group: int, i: int) -> Pairs:
    return _nibbles(block, start + 32 * (group >> 1), group & 1, i)


@inline
def _q4_k(block: Block, group: int, i: int) -> Pairs:
    return _k_nibbles(block, 16, group, i)


@inline
def _q5_k(block: Block, group: int, i: int) -> Pairs:
    return _k_nibbles(block, 48, group, i) | pair(block, 16 + i) << 4 >> group & 16


@inline
def _q6_k_scale(block: Block, group: int) -> Vector:
    return to_float(block[192 + group] << 24 >> 24) * half(block, 208)


@inline
def _q6_k(block: Block, group: int, i: int) -> Pairs:
    side = group >> 3
    low = pair(block, 64 * side + 16 * (group & 3) + i) >> (group & 4) & 15
    high = pair(block, 128 + 32 * side + 16 * (group & 1) + i) << 4 >> (group & 6) & 48
    return (low | high) - 32


@inline
def _zero_point(block: Block) -> Pairs:
    return paired(block[4] | block[4] << 16)


@inline
def _int4(block: Block, group: int, i: int) -> Pairs:
    return _nibbles(block, 6 + 16 * (group >> 1), group & 1, i) - (_zero_point(block) & 15)


@inline
def _int8(block: Block, group: int, i: int) -> Pairs:
    return pair(block, 6 + i) - _zero_point(block)


DECODERS = {
    Q8_0: LinearDecoder(32, block_scale, _q8_0),
    Q4_0: LinearDecoder(16, block_scale, _q4_0, together=2),
    Q4_1: LinearDecoder(16, block_scale, _q4_1, together=2, minimum=_block_minimum),
    Q5_0: LinearDecoder(16, block_scale, _q5_0, together=2),
    Q5_1: LinearDecoder(16, block_scale, _q5_1, together=2, minimum=_block_minimum),
    Q2_K: LinearDecoder(16, _q2_k_scale, _q2_k, together=8, minimum=_q2_k_minimum),
    Q3_K: LinearDecoder(16, _q3_k_scale, _q3_k, together=8),
    Q4_K: LinearDecoder(32, _k_scale, _q4_k, together=2, minimum=_k_minimum),
    Q5_K: LinearDecoder(32, _k_scale, _q5_k, together=2, minimum=_k_minimum),
    Q6_K: LinearDecoder(16, _q6_k_scale, _q6_k, together=8),
    formats.INT4_32: LinearDecoder(16, single_scale, _int4, together=2),
    formats.INT4_128: LinearDecoder(16, single_scale, _int4, together=2),
    formats.INT8_32: LinearDecoder(32, single_scale, _int8),
}

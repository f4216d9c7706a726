"""The IQ1 formats. A group is one point of the grid, so that the point is fetched once."""

from collections.abc import Callable

import torch

from lanewise.core.kernels.cpu.decoders.parts import Decoder, field, half, word
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.lookups import level_table, word_table
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_half_bits, to_float
from lanewise.core.weights.formats import IQ1_M, IQ1_S
from lanewise.core.weights.ternary import LEVELS, LOWERED, POINTS, grid

_point = word_table((grid().long() << 2 * torch.arange(8)).sum(1).tolist())
_level = level_table(LEVELS)


def _decoder(scale: Callable[[Block, int], Vector], index_of: Callable[[Block, int], Vector]) -> Decoder:
    @inline
    def code(block: Block, group: int, i: int) -> Vector:
        index = index_of(block, group)
        return _level(_point(index & POINTS - 1) >> 2 * i & 3 | index >> 9 & LOWERED)

    return Decoder(8, scale, code)


@inline
def _iq1_s_scale(block: Block, group: int) -> Vector:
    return to_float(block[35 + 2 * (group >> 2)] >> 3 & 14 | 1) * 0.125 * half(block, 0)


@inline
def _iq1_s(block: Block, group: int) -> Vector:
    packed = word(block, 34 + 2 * (group >> 2))
    return block[2 + group] | (packed >> 3 * (group & 3) & 7) << 8 | packed >> 4 & POINTS


@inline
def _iq1_m_scale(block: Block, group: int) -> Vector:
    factor = block[49] >> 4 | block[51] & 0xF0 | block[53] >> 4 << 8 | block[55] >> 4 << 12
    odd = 2 * (word(block, 48 + 2 * (group >> 3)) >> 3 * (group >> 1 & 3) & 7) + 1
    return to_float(odd) * 0.125 * from_half_bits(factor)


@inline
def _iq1_m(block: Block, group: int) -> Vector:
    return block[group] | field(block, 32, 4, group) << 8


DECODERS = {IQ1_S: _decoder(_iq1_s_scale, _iq1_s), IQ1_M: _decoder(_iq1_m_scale, _iq1_m)}

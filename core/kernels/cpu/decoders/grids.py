"""Formats in which a run of 8 or 4 weights is a point of a grid, with a sign for each.

A group is one point, so that the point is fetched once, ahead of the loop over its columns.
"""

from collections.abc import Callable

import torch

from lanewise.core.kernels.cpu.decoders.parts import Decoder, field, half, word
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.lookups import level_table, word_table
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, to_float
from lanewise.core.weights.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Format
from lanewise.core.weights.grids import SIGN_SHIFT, grid_levels, grid_ranks

Point = tuple[Vector, Vector, Vector]  # a group's index in the grid, its signs from bit 0 up, and its scale's nibble


def _decoder(form: Format, unit: float, read: Callable[[Block, int], Point]) -> Decoder:
    ranks = grid_ranks(form).long()
    width = ranks.shape[1]
    ranks_of = word_table((ranks << 4 * torch.arange(width)).sum(1).tolist())
    level_of = level_table(grid_levels(form))

    @inline
    def scale(block: Block, group: int) -> Vector:
        return to_float(2 * read(block, group)[2] + 1) * unit * half(block, 0)

    @inline
    def code(block: Block, group: int, i: int) -> Vector:
        index, signs, _ = read(block, group)
        return level_of(ranks_of(index) >> 4 * i & 7 | signs << SIGN_SHIFT >> i & 1 << SIGN_SHIFT)

    return Decoder(width, scale, code)


@inline
def _with_parity(seven: Vector) -> Vector:
    """Seven signs, and the eighth that makes the number of negative weights even."""
    folded = seven ^ seven >> 4
    folded = folded ^ folded >> 2
    return seven | (folded ^ folded >> 1) << 7


@inline
def _shared_signs(block: Block, at: int, which: int) -> Vector:
    """One of the four sets of seven signs that share 32 bits with a scale's nibble."""
    return _with_parity((word(block, at) | word(block, at + 2) << 16) >> 7 * which & 127)


@inline
def _iq2_xxs(block: Block, group: int) -> Point:
    start, which = 2 + 8 * (group >> 2), group & 3
    return block[start + which], _shared_signs(block, start + 4, which), block[start + 7] >> 4


@inline
def _iq2_xs(block: Block, group: int) -> Point:
    packed = word(block, 2 + 2 * group)
    return packed & 511, _with_parity(packed >> 9), field(block, 66, 4, group >> 1)


@inline
def _iq2_s(block: Block, group: int) -> Point:
    return block[2 + group] | field(block, 66, 2, group) << 8, block[34 + group], field(block, 74, 4, group >> 1)


@inline
def _iq3_xxs(block: Block, group: int) -> Point:
    at = 66 + 4 * (group >> 3)
    return block[2 + group], _shared_signs(block, at, group >> 1 & 3) >> 4 * (group & 1), block[at + 3] >> 4


@inline
def _iq3_s(block: Block, group: int) -> Point:
    index = block[2 + group] | field(block, 66, 1, group) << 8
    return index, field(block, 74, 4, group), field(block, 106, 4, group >> 3)


DECODERS = {
    IQ2_XXS: _decoder(IQ2_XXS, 1 / 8, _iq2_xxs),
    IQ2_XS: _decoder(IQ2_XS, 1 / 8, _iq2_xs),
    IQ2_S: _decoder(IQ2_S, 1 / 8, _iq2_s),
    IQ3_XXS: _decoder(IQ3_XXS, 1 / 4, _iq3_xxs),
    IQ3_S: _decoder(IQ3_S, 1.0, _iq3_s),
}

"""What a decoder is, and the fields that many formats share."""

from collections.abc import Callable
from typing import NamedTuple

from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_bits, from_half_bits


class Decoder(NamedTuple):
    """A weight is `code * scale`, which is exact in float32 or rounds once, as its format defines it."""

    group_size: int  # columns that share a scale
    scale: Callable[[Block, int], Vector]  # of a group of a block
    code: Callable[[Block, int, int], Vector]  # as a float, for a column of a group


@inline
def word(block: Block, at: int) -> Vector:
    return block[at] | block[at + 1] << 8


@inline
def half(block: Block, at: int) -> Vector:
    return from_half_bits(word(block, at))


@inline
def field(block: Block, start: int, bits: int, index: int) -> Vector:
    """One of the values of 1, 2 or 4 bits that fill the bytes from `start` on, lowest bits first."""
    return block[start + (bits * index >> 3)] >> (bits * index & 7) & (1 << bits) - 1


@inline
def nibble(block: Block, start: int, group: int, i: int) -> Vector:
    """16 bytes hold two groups of 16 codes: one in their low halves, and the next in their high halves."""
    return block[start + 16 * (group >> 1) + i] >> 4 * (group & 1) & 15


@inline
def block_scale(block: Block, group: int) -> Vector:
    return half(block, 0)


@inline
def single_scale(block: Block, group: int) -> Vector:
    """The float32 that a block starts with."""
    return from_bits(word(block, 0) | word(block, 2) << 16)

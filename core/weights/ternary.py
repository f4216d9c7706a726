"""The IQ1 formats: a run of 8 weights is a point of a fixed grid of -1, 0 and 1, moved up or down by an eighth."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import gguf.quants
import torch
from torch import Tensor

from lanewise.core.weights.bits import fields, half, words
from lanewise.core.weights.formats import IQ1_S, Stored

POINTS = 2048
LOWERED = 4  # a code has this bit, above its grid value plus one, where the point is moved down
LEVELS = (-7, 1, 9, 0, -9, -1, 7, 0) * 2  # in eighths; twice, since a table has 16


@dataclass(frozen=True, eq=False)
class Shifted:
    """weight = level * odd * factor / 8."""

    indices: Tensor  # int16 [rows, blocks, 32]: a point, plus POINTS if it is moved down
    odds: Tensor  # int16 [rows, blocks, 16]: from 1 to 15, for each 16 columns
    factors: Tensor  # float32 [rows, blocks, 1]

    @property
    def scales(self) -> Tensor:
        return self.odds * self.factors / 8


@cache
def grid() -> Tensor:
    """The values of every point, plus one: uint8 [POINTS, 8]."""
    source: Any = gguf.quants.IQ1_S
    source.init_grid()
    return (torch.tensor(source.grid).view(POINTS, 8) + 1).to(torch.uint8)


def shifted_points(stored: Stored) -> Shifted:
    """The parts of a matrix in IQ1_S or IQ1_M, on the device that holds it."""
    return (_iq1_s if stored.format == IQ1_S else _iq1_m)(stored.blocks)


def _triples(packed: Tensor) -> Tensor:
    """The four fields of 3 bits at the low end of each word."""
    return packed[..., None] >> torch.arange(0, 12, 3, dtype=torch.int16, device=packed.device) & 7


def _iq1_s(blocks: Tensor) -> Shifted:
    """A word for each 32 weights: the high bits of four indices, then three of a scale, and the direction."""
    packed = words(blocks[..., 34:], torch.int16)
    high = (_triples(packed) | (packed[..., None] >> 12 & 8)).flatten(-2)
    return Shifted(blocks[..., 2:34] | high << 8, (packed >> 11 & 14 | 1).repeat_interleave(2, -1), half(blocks, 0))


def _iq1_m(blocks: Tensor) -> Shifted:
    """Each of the last four words holds four scales, under a nibble of the factor."""
    packed, nibbles = words(blocks[..., 48:], torch.int16), blocks[..., 49::2] >> 4
    indices = blocks[..., :32] | fields(blocks[..., 32:48], 4).short() << 8
    return Shifted(indices, 2 * _triples(packed).flatten(-2) + 1, half(nibbles[..., ::2] | nibbles[..., 1::2] << 4, 0))

"""The IQ2 and IQ3 formats: a run of 8 or 4 weights is a point of a fixed grid of magnitudes, with a sign for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import gguf.quants
import torch
from torch import Tensor

from lanewise.core.weights.bits import fields, half, words
from lanewise.core.weights.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Format, Stored

SIGN_SHIFT = 3  # a code is its sign at this bit, above the rank of its magnitude


@dataclass(frozen=True, eq=False)
class Points:
    """weight = magnitude * sign * scale, with one scale for each group of 16 or 32 columns."""

    indices: Tensor  # int16 [rows, columns / the grid's width]
    signs: Tensor  # uint8 [rows, columns / 8]; bit i is set where weight i is negative
    scales: Tensor  # float32 [rows, groups]
    unit: float = 1  # a scale is an odd number of units times its block's factor


@cache
def grid(form: Format) -> Tensor:
    """The magnitudes of every point: uint8 [points, 8 or 4]."""
    source = getattr(gguf.quants, form.name)
    source.init_grid()
    return torch.tensor(source.grid).view(source.grid_shape).to(torch.uint8)


def grid_ranks(form: Format) -> Tensor:
    """The grid, with each magnitude replaced by its rank among the distinct ones."""
    return torch.searchsorted(grid(form).unique(), grid(form)).to(torch.uint8)


def grid_levels(form: Format) -> tuple[int, ...]:
    """The integer that each code stands for; 0 for codes that never occur."""
    magnitudes = grid(form).unique().tolist()
    magnitudes += [0] * ((1 << SIGN_SHIFT) - len(magnitudes))
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


def points(stored: Stored) -> Points:
    """The parts of a matrix in a grid format, on the device that holds it."""
    parts = _READERS[stored.format](stored.blocks)
    return Points(
        parts.indices.short().flatten(1), parts.signs.flatten(1), parts.scales.flatten(1) * parts.unit, parts.unit
    )


def _with_parity(seven: Tensor) -> Tensor:
    """Seven signs, and the eighth that makes the number of negative weights even."""
    folded = seven ^ seven >> 4
    folded ^= folded >> 2
    return (seven | (folded ^ folded >> 1) << 7).to(torch.uint8)


def _scales(blocks: Tensor, nibbles: Tensor) -> Tensor:
    """Every grid format scales a group by an odd multiple of the block's factor."""
    return half(blocks, 0) * (2 * nibbles + 1)


def _signs_and_nibbles(data: Tensor) -> tuple[Tensor, Tensor]:
    """A word for each 32 weights: four sets of seven signs, then the nibble of their scale."""
    packed = words(data, torch.int32)
    shifts = torch.arange(0, 28, 7, dtype=torch.int32, device=data.device)
    return _with_parity(packed[..., None] >> shifts & 127), packed >> 28 & 15


def _iq2_xxs(blocks: Tensor) -> Points:
    indices, rest = torch.unflatten(blocks[..., 2:], -1, (8, 2, 4)).unbind(-2)
    signs, nibbles = _signs_and_nibbles(rest.flatten(-2))
    return Points(indices, signs, _scales(blocks, nibbles), 1 / 8)


def _iq2_xs(blocks: Tensor) -> Points:
    packed = words(blocks[..., 2:66], torch.int16)
    return Points(packed & 511, _with_parity(packed >> 9 & 127), _scales(blocks, fields(blocks[..., 66:], 4)), 1 / 8)


def _iq2_s(blocks: Tensor) -> Points:
    indices = blocks[..., 2:34] | fields(blocks[..., 66:74], 2).short() << 8
    return Points(indices, blocks[..., 34:66], _scales(blocks, fields(blocks[..., 74:], 4)), 1 / 8)


def _iq3_xxs(blocks: Tensor) -> Points:
    signs, nibbles = _signs_and_nibbles(blocks[..., 66:])
    return Points(blocks[..., 2:66], signs, _scales(blocks, nibbles), 1 / 4)


def _iq3_s(blocks: Tensor) -> Points:
    indices = blocks[..., 2:66] | fields(blocks[..., 66:74], 1).short() << 8
    return Points(indices, blocks[..., 74:106], _scales(blocks, fields(blocks[..., 106:], 4)))


_READERS: dict[Format, Callable[[Tensor], Points]] = {
    IQ2_XXS: _iq2_xxs,
    IQ2_XS: _iq2_xs,
    IQ2_S: _iq2_s,
    IQ3_XXS: _iq3_xxs,
    IQ3_S: _iq3_s,
}

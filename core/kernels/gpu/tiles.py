"""How a matmul is cut up. Segments decide its bits; tiles decide only its speed.

On an H100 these sizes are at an optimum. Tiles of 128 weights or of 8 rows, more, fewer or shorter segments, a deeper
or unrolled loop, TMA loads and a prefetch of more than 256 columns are all no faster.
"""

import math
from dataclasses import dataclass, replace

from lanewise.core.kernels.gpu.launch import Chip, cdiv
from lanewise.core.kernels.gpu.planes import STEP, TILE
from lanewise.core.weights import formats
from lanewise.core.weights.formats import F16, FLOAT_TYPES, GRID_FORMATS, NVFP4_FORMATS, TERNARY_FORMATS, Format
from lanewise.core.weights.matrices import Packed

_PROGRAMS = 528  # in a narrow round: four at once on each processor of an H100
_SHORTEST = 4  # steps in a segment
_MOST = 16  # segments: their sums are fetched at most so many at a time
_UNSPLIT = 100, 16  # with so many tiles of so few steps, adding up segments would cost more than they save
_GATHERING = (*GRID_FORMATS, *TERNARY_FORMATS)
_LABORIOUS = {  # to decode: these wait on instructions, not on memory
    *_GATHERING, formats.Q2_K, formats.Q3_K, formats.IQ4_NL, formats.IQ4_XS, formats.MXFP4,
    formats.ROCMFP2, formats.ROCMFP3, formats.ROCMFP4, formats.ROCMFP4_FAST,
}  # fmt: skip


@dataclass(frozen=True)
class Tile:
    rows: int
    weights: int  # rows of the matrix
    warps: int
    stages: int
    split: bool = True  # a program for each segment
    copy: bool = False  # decode the matrix once, to a float16 copy
    registers: int | None = None  # the most for a thread, where that lets another program onto a processor
    tail: int = 0  # if set, only so many rows of its second half are multiplied; such a tile serves a whole round


def segment_columns(weights: Packed, columns: int) -> int:
    """A function of the weights alone, since it orders a sum.

    Grid formats wait on gathers, so they get twice the programs. Floats get half, each with more loads in flight.
    """
    steps, tiles = columns // STEP.value, cdiv(weights.whole_rows, TILE.value)
    gathers = weights.format in _GATHERING
    if tiles >= _UNSPLIT[0] and steps <= _UNSPLIT[1]:
        wanted = 1
    elif weights.format in _LABORIOUS and _PROGRAMS < tiles < 2 * _PROGRAMS:
        wanted = 2 << gathers  # shorter programs shorten a thin last wave
    else:
        wanted = (_PROGRAMS << gathers >> (weights.format in FLOAT_TYPES)) // tiles or 1
    return int(max(cdiv(steps, min(wanted, _MOST)), _SHORTEST) * STEP.value)


def tile_for(chip: Chip, weights: Packed, rows: int, segment: int | None = None) -> Tile:
    tile = _listed(chip, weights.format, rows)
    if tile.copy and (segment or segment_columns(weights, weights.columns)) >= weights.columns:
        return _UNFOLDED
    if tile.copy and weights.format in NVFP4_FORMATS:
        return _UNCOPIED
    if tile.tail and weights.rows % 16:  # each result has an address of its own, and two dots leave no room for those
        return replace(tile, registers=None)
    return tile


def _listed(chip: Chip, form: Format, rows: int) -> Tile:
    table = _HOPPER if chip.ptx == 90 else _SMALL if chip.shared_bytes >= 99 << 10 else _SMALLEST
    if table is _HOPPER:
        table = next((own for some, own in _HOPPER_BY_FORMAT if form in some), table)
    return next(tile for most, tile in table.items() if rows <= most)


def expert_tile(chip: Chip, weights: Packed, rows: int) -> Tile:
    """An expert has one segment, so a lone row needs the smallest tiles to fill the card."""
    tile = tile_for(chip, weights, pairs_in_a_tile(chip, rows))
    return replace(tile, weights=TILE.value) if rows == 1 else tile


def pairs_in_a_tile(chip: Chip, rows: int) -> int:
    """For a round of so many rows. Of a few hundred experts, each gets a small share of them."""
    return _listed(chip, F16, 16 if rows <= 192 else 32 if rows <= 640 else 64).rows


# By the most rows that they serve. Tiles of fewer than 16 rows or 4 warps are left out on purpose: Triton gives them
# other instructions on Hopper, which take the columns in another order. So might a copy on any other chip.
_HOPPER = {
    16: Tile(16, 64, warps=4, stages=4),
    32: Tile(32, 64, warps=4, stages=4),
    64: Tile(64, 128, warps=8, stages=3, registers=128),
    128: Tile(128, 64, warps=4, stages=3),
    192: Tile(64, 128, warps=8, stages=3, registers=128),
    640: Tile(128, 64, warps=4, stages=3),
    math.inf: Tile(128, 128, warps=8, stages=4, split=False, copy=True),
}
_UNFOLDED = Tile(256, 128, warps=8, stages=3, split=False, copy=True)  # one segment needs half the registers
_UNCOPIED = Tile(128, 128, warps=8, stages=3, split=False)  # for a format that is cheaper to decode again than to copy
_TAILED = {  # between the others, so that a few more rows never double the arithmetic
    48: Tile(64, 64, warps=4, stages=4, tail=16),
    80: Tile(128, 128, warps=8, stages=3, registers=128, tail=16),
    96: Tile(128, 128, warps=8, stages=3, registers=128, tail=32),
}
_DEEP = {most: replace(_HOPPER[most], stages=stages) for most, stages in {16: 8, 32: 7, 64: 4}.items()}
_HOPPER_BY_FORMAT = (
    (FLOAT_TYPES, _HOPPER | _DEEP),
    (_GATHERING, _HOPPER | {16: Tile(16, 128, warps=4, stages=3)}),
    (NVFP4_FORMATS, dict(sorted((_HOPPER | _TAILED).items()))),
)
_SMALL = {  # 99 KB of shared memory
    16: Tile(16, 64, warps=4, stages=4),
    32: Tile(32, 64, warps=4, stages=3),
    256: Tile(64, 64, warps=4, stages=3),
    math.inf: Tile(64, 128, warps=8, stages=3, split=False),
}
_SMALLEST = {  # 64 KB
    16: Tile(16, 64, warps=4, stages=2),
    256: Tile(32, 64, warps=4, stages=2),
    math.inf: Tile(64, 64, warps=8, stages=2, split=False),
}

"""How a matmul is cut up. Segments decide its bits; tiles decide only its speed."""

from dataclasses import dataclass

from triton import cdiv

from lanewise.core.kernels.gpu.formats import STEP, TILE
from lanewise.core.kernels.gpu.launch import Chip
from lanewise.core.weights.formats import Format

_PROGRAMS = 528  # in a narrow round: four at once on each processor of an H100
_SHORTEST = 4  # steps in a segment


@dataclass(frozen=True)
class Tile:
    rows: int
    weights: int  # rows of the matrix
    warps: int
    stages: int
    split: bool = True  # a program for each segment
    copy: bool = False  # decode the matrix once, to a float16 copy
    registers: int | None = None  # the most for a thread, where that lets another program onto a processor
    ahead: int = 0  # steps to prefetch while the kernel before still runs


def segment_columns(outputs: int, columns: int) -> int:
    """A function of the weight's shape alone, since it orders a sum."""
    steps, wanted = columns // STEP.value, max(_PROGRAMS // cdiv(outputs, TILE.value), 1)
    return int(max(cdiv(steps, wanted), _SHORTEST) * STEP.value)


def tile_for(chip: Chip, form: Format, rows: int, segments: int) -> Tile:
    if rows <= 16:
        return Tile(16, 64, 4, 4, ahead=4)
    if rows <= 32:
        return Tile(32, 64, 4, 4, ahead=4)
    if rows <= 256:
        return Tile(64, 128, 4, 3)
    return Tile(128, 128, 8, 4, split=False, copy=True)

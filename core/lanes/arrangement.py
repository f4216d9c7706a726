"""The part of a layout that follows from its windows' shapes alone."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lanewise.core.kernels.layout import BLOCK, Count
from lanewise.core.lanes.window import Shape

_Table = dict[str, list[int]]


@dataclass(frozen=True, eq=False)
class Arrangement:
    vectors: dict[str, NDArray[np.int32]]  # by their names in a layout, without padding
    firsts: list[int]  # each window's first row
    depths: list[list[int]]  # of each window's rows
    notes: list[int]  # of each row


@lru_cache(128)  # most rounds have the shape of a recent one, and the device waits for this
def arrange(shapes: tuple[Shape, ...], reach: int) -> Arrangement:
    """`reach` is how many of a window's last certain rows need a note."""
    table: _Table = defaultdict(list)
    depths, noted = [], 0
    for shape in shapes:
        skipped = max(shape.certain - reach, 0)
        table["notes"] += [-1] * skipped + list(range(noted, noted := noted + shape.size - skipped))
        depths.append(_add(table, shape))
    counts = table["counts"] = [0] * len(Count)
    counts[Count.ROWS] = len(table["depths"])
    counts[Count.WINDOWS] = len(shapes)
    counts[Count.RUNS] = len(set(table["run_ends"]))
    counts[Count.BLOCKS] = len(table["block_sizes"])
    counts[Count.OUTPUTS] = len(table["outputs"])
    counts[Count.WIDEST] = max(table["block_sizes"], default=0)
    vectors = {name: np.array(values, np.int32) for name, values in table.items()}
    return Arrangement(vectors, table["window_firsts"], depths, table["notes"])


def _add(table: _Table, shape: Shape) -> list[int]:
    """Returns the depths of the window's rows."""
    first, size, certain = len(table["depths"]), shape.size, shape.certain
    depths = list(range(certain))
    for parent in shape.draft_parents:
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
    table["depths"] += depths
    table["guesses"] += [0] * certain + [depth + 1 - certain for depth in depths[certain:]]

    starts = [0, *(row for row, parent in enumerate(shape.draft_parents, certain) if parent != row - 1)]
    for start, end in zip(starts, [*starts[1:], size], strict=True):
        table["lineages"] += [len(table["ancestors"])] * (end - start)
        table["run_ends"] += [first + end] * (end - start)
        table["ancestors"] += [first + row for row in shape.path(end - 1)]

    table["window_firsts"].append(first)
    table["window_sizes"].append(size)
    table["window_certain"].append(certain)
    for start in range(0, size, BLOCK):
        table["block_firsts"].append(first + start)
        table["block_sizes"].append(min(BLOCK, size - start))
    table["outputs"] += range(first + size - shape.outputs, first + size)
    return depths

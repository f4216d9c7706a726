"""The part of a layout that follows from its windows' shapes alone."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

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
    depths, starts = list(range(certain)), [(0, -1)]  # of runs, each with its parent
    for row, parent in enumerate(shape.draft_parents, certain):
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        if parent != row - 1:
            starts.append((row, parent))
    table["depths"] += depths
    table["guesses"] += [0] * certain + [depth + 1 - certain for depth in depths[certain:]]

    lineages, run_ends, ancestors = table["lineages"], table["run_ends"], table["ancestors"]
    for (start, parent), (end, _) in pairwise([*starts, (size, 0)]):
        lineages += [len(ancestors)] * (end - start)
        run_ends += [first + end] * (end - start)
        if parent >= 0:
            above = lineages[first + parent]
            ancestors += ancestors[above : above + depths[start]]
        ancestors += range(first + start, first + end)

    table["window_firsts"].append(first)
    table["window_sizes"].append(size)
    table["window_certain"].append(certain)
    for start in range(0, size, BLOCK):
        table["block_firsts"].append(first + start)
        table["block_sizes"].append(min(BLOCK, size - start))
    table["outputs"] += range(first + size - shape.outputs, first + size)
    return depths

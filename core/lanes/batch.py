"""Turns a round's windows into the layout that kernels read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields

import torch

from lanewise.core.kernels.layout import BLOCK, Count, Layout
from lanewise.core.kernels.staging import Staging
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits
from lanewise.core.state.store import Kept

_PADDING = {"slots": -1, "notes": -1}


class Batch:
    """A layout with room for so many rows and outputs, which can be filled again and again."""

    def __init__(self, rows: int, outputs: int, limits: Limits, reach: int, device: torch.device) -> None:
        windows = min(rows, limits.streams)
        sizes = {field.name: windows if field.name.startswith("window_") else rows for field in fields(Layout)}
        blocks = min(rows, windows + rows // BLOCK)
        ancestors = rows + min(rows, limits.drafts) * (limits.depth + 1)
        sizes |= {"block_firsts": blocks, "block_sizes": blocks, "ancestors": ancestors}
        self._staging = Staging(sizes | {"counts": len(Count), "outputs": outputs}, device, _PADDING)
        self._reach = reach
        self.layout = Layout(**self._staging.device)
        self.fill([])

    def fill(self, windows: Sequence[Window]) -> None:
        self._table: dict[str, list[int]] = defaultdict(list)
        self._firsts: dict[Window, int] = {}
        self._noted = 0
        for window in windows:
            self._add(window)
        table = self._table
        counts = {
            Count.ROWS: len(table["tokens"]),
            Count.WINDOWS: len(windows),
            Count.BLOCKS: len(table["block_sizes"]),
            Count.OUTPUTS: len(table["outputs"]),
            Count.WIDEST: max(table["block_sizes"], default=0),
            Count.LONGEST: max(table["positions"], default=-1) + 1,
        }
        table["counts"] = [counts[count] for count in Count]
        self._staging.clear()
        for name, values in table.items():
            self._staging.host[name][: len(values)] = values
        self._staging.upload()

    def kept(self, window: Window, last: int) -> Kept:
        """The window's path down to row `last`, in the round's own numbering."""
        rows = [self._firsts[window] + row for row in window.path(last)]
        return Kept(window.seat, rows, [self._table["notes"][row] for row in rows], len(rows) - window.certain)

    def _add(self, window: Window) -> None:
        table, seat, size, certain = self._table, window.seat, len(window.tokens), window.certain
        first = self._firsts[window] = len(table["tokens"])
        depths = list(range(certain))
        for parent in window.draft_parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        noted = size - max(certain - self._reach, 0)

        table["tokens"] += window.tokens
        table["slots"] += [seat.slot] * size
        table["depths"] += depths
        table["positions"] += [seat.length + depth for depth in depths]
        table["guesses"] += [0] * certain + [depth + 1 - certain for depth in depths[certain:]]
        table["notes"] += [-1] * (size - noted) + list(range(self._noted, self._noted + noted))
        self._noted += noted

        starts = [0, *(row for row, parent in enumerate(window.draft_parents, certain) if parent != row - 1)]
        for start, end in zip(starts, [*starts[1:], size], strict=True):
            table["lineages"] += [len(table["ancestors"])] * (end - start)
            table["run_ends"] += [first + end] * (end - start)
            table["ancestors"] += [first + row for row in window.path(end - 1)]

        table["window_firsts"].append(first)
        table["window_sizes"].append(size)
        table["window_certain"].append(certain)
        table["window_behind"].append(seat.behind)
        for start in range(0, size, BLOCK):
            table["block_firsts"].append(first + start)
            table["block_sizes"].append(min(BLOCK, size - start))
        table["outputs"] += range(first + size - window.outputs, first + size)

"""Turns a round's windows into the layout that kernels read."""

from collections.abc import Sequence
from dataclasses import fields
from typing import NamedTuple

import torch

from lanewise.core.kernels.layout import BLOCK, Count, Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.staging import Staging
from lanewise.core.lanes.arrangement import Arrangement, arrange
from lanewise.core.lanes.tree_rows import Choice, lay_out
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import AcceptedPath
from lanewise.core.state.limits import Limits

_PADDING = {"slots": -1, "notes": -1}
_LONGEST = Count.LONGEST.value
_UNARRANGED = Arrangement({}, [], [], [])


class RowMap(NamedTuple):
    """Where a round's windows lie among its rows."""

    windows: Sequence[Window]
    arrangement: Arrangement
    layout: Layout

    def path(self, window: Window, last: int) -> AcceptedPath:
        """The window's path down to row `last`, in the round's own numbering."""
        first, notes = self.arrangement.firsts[self.windows.index(window)], self.arrangement.notes
        rows = [first + row for row in window.path(last)]
        return AcceptedPath(window.allocation, rows, [notes[row] for row in rows], len(rows) - window.certain)


class Batch:
    """A layout with room for so many rows and outputs, which can be filled again and again."""

    def __init__(
        self, rows: int, outputs: int, limits: Limits, reach: int, device: torch.device, images: bool = False
    ) -> None:
        windows = min(rows, limits.streams)
        sizes = {field.name: windows if field.name.startswith("window_") else rows for field in fields(Layout)}
        blocks = min(rows, windows + rows // BLOCK)
        ancestors = rows + min(rows, limits.drafts) * (limits.depth + 1)
        sizes |= {"block_firsts": blocks, "block_sizes": blocks, "ancestors": ancestors}
        sizes |= {"pictured": rows * images, "offsets": 3 * rows * images}
        sizes |= {"counts": len(Count), "outputs": outputs}
        self._staging = Staging(sizes | {"roots": 3 * windows}, device, _PADDING)
        self._limits, self._reach, self._arranged = limits, reach, _UNARRANGED
        self._images = images
        self.layout = Layout(**{name: self._staging.device[name] for name in sizes})
        self.fill([])

    def fill(self, windows: Sequence[Window]) -> RowMap:
        """Write the windows into the layout, and send that to the device."""
        host, arranged = self._staging.host, self._arrange(windows)
        if arranged is not self._arranged:
            self._arranged = arranged
            self._staging.clear()
            for name, values in arranged.vectors.items():
                host[name][: len(values)] = values

        tokens: list[int] = []
        slots, positions = [], []
        for window, depths in zip(windows, arranged.depths, strict=True):
            length = window.allocation.length
            tokens += window.tokens
            slots += [window.allocation.slot] * len(depths)
            positions += [length + depth for depth in depths]
        rows = len(tokens)
        host["tokens"][:rows], host["slots"][:rows], host["positions"][:rows] = tokens, slots, positions
        host["window_behind"][: len(windows)] = [window.allocation.behind for window in windows]
        host["counts"][_LONGEST] = max(positions, default=-1) + 1
        if self._images:
            self._place_images(windows, arranged)
        self._staging.upload()
        return RowMap(windows, arranged, self.layout)

    def fill_on_device(self, ops: Ops, roots: Sequence[Window], choice: Choice) -> None:
        """Write windows of one row, to which the device then adds the chosen drafts. Every row is an output."""
        host, streams, rows = self._staging.host, len(roots), len(roots) + choice.drafts
        self._arranged = _UNARRANGED
        self._staging.clear()
        host["counts"][[Count.ROWS, Count.OUTPUTS, Count.WINDOWS, Count.BLOCKS]] = rows, rows, streams, streams
        host["outputs"][:rows], host["window_certain"][:streams] = range(rows), 1
        host["window_behind"][:streams] = [root.allocation.behind for root in roots]
        host["roots"][: 3 * streams] = [
            value for root in roots for value in (*root.tokens, root.allocation.slot, root.allocation.length)
        ]
        self._staging.upload()
        lay_out(ops, choice, self._staging.device["roots"], self.layout, self._limits, self._reach)

    def row_map(self, windows: Sequence[Window]) -> RowMap:
        """Of the windows that `fill_on_device` came to."""
        return RowMap(windows, self._arrange(windows), self.layout)

    def dump(self) -> bytes:
        """What it was last filled with."""
        return self._staging.dump()

    def load(self, dump: bytes) -> None:
        """Send that to the device, in a batch of the same size that is never filled."""
        self._staging.load(dump)
        self._staging.upload()

    def _arrange(self, windows: Sequence[Window]) -> Arrangement:
        return arrange(tuple([window.shape for window in windows]), self._reach)

    def _place_images(self, windows: Sequence[Window], arranged: Arrangement) -> None:
        host = self._staging.host
        host["pictured"][:] = host["offsets"][:] = 0
        for window, first in zip(windows, arranged.firsts, strict=True):
            for row, rows in window.images:
                host["pictured"][first + row : first + row + len(rows)] = 1
            if window.offsets is not None:
                own = slice(first, first + len(window.tokens))
                host["offsets"].reshape(-1, 3)[own] = window.offsets.take(host["positions"][own], 0, mode="clip")

"""Commits a round's accepted paths in a drafter's pool on the device, before the host has seen the draws."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.lanes.batch import RowMap
from lanewise.core.memory.pool import Allocation, StatePool
from lanewise.core.state.kinds import PAGE, Kind, Pages, Ring

_NO_DRAW = -2
_ALIGNMENT = 4  # values, as in the tables that the kernels were compiled for


class Accepted(NamedTuple):
    """What each window of a round accepted, on the device."""

    rows: Tensor  # how many were kept
    pending: Tensor  # the token that was drawn after them


def can_commit(pool: StatePool, rows: int) -> bool:
    """Whether `commit` can take paths of so many rows: each row needs one entry of its own in every kind."""
    return all(
        (isinstance(kind, Pages) and kind.stride == 1) or (isinstance(kind, Ring) and extent.span >= rows)
        for kind, extent in pool.extents.items()
    )


def commit(ops: Ops, pool: StatePool, row_map: RowMap, draws: Tensor) -> Accepted:
    """Move the rows that `Window.verify` will yield, in windows of one certain row. `draws` has one for every row.

    The allocations get pages for their longest paths, and keep their lengths.
    """
    own = _uploaded(_tables(pool, row_map), ops.device)
    right = draws.index_select(0, own["parents"].flatten()).view_as(own["drafts"]) == own["drafts"]
    kept = right.sum(1) == own["depths"]
    rows, lasts = (own["lengths"] * kept).max(1)
    for index, kind in enumerate(pool.extents):
        moves = own[f"moves {index}"]
        sources, destinations = moves[1::2], moves[2::2]
        torch.where(kept, destinations, sources, out=destinations)
        ops.move(pool.data_of(kind), moves)
    return Accepted(rows, draws.index_select(0, lasts))


def _tables(pool: StatePool, row_map: RowMap) -> dict[str, NDArray[np.int64]]:
    """For each row: the drafts on its path, their parents' rows, and where it goes if they are all right."""
    windows, arranged = row_map.windows, row_map.arrangement
    depths, lineages, ancestors = (arranged.vectors[name] for name in ("depths", "lineages", "ancestors"))
    levels = np.arange(depths.max() + 1)
    paths = ancestors[lineages[:, None] + np.minimum(levels, depths[:, None])]
    tokens = np.array([token for window in windows for token in window.tokens])
    owners = np.repeat(np.arange(len(windows)), arranged.vectors["window_sizes"])
    tables = {
        "depths": depths,
        "parents": paths[:, :-1],
        "drafts": np.where(levels[1:] <= depths[:, None], tokens[paths[:, 1:]], _NO_DRAW),
        "lengths": (depths + 1) * (owners == np.arange(len(windows))[:, None]),  # [windows, rows]
    }
    for window, own in zip(windows, arranged.depths, strict=True):
        pool.grow(window.allocation, window.allocation.length + max(own) + 1)
    for index, kind in enumerate(pool.extents):
        moves = tables[f"moves {index}"] = np.empty(1 + 2 * len(depths), np.int64)
        moves[0], moves[1::2] = len(depths), range(len(depths))
        moves[2::2] = [
            entry
            for window, own in zip(windows, arranged.depths, strict=True)
            for entry in _entries(pool, kind, window.allocation, own)
        ]
    return tables


def _uploaded(tables: Mapping[str, NDArray[np.int64]], device: torch.device) -> dict[str, Tensor]:
    """The tables on the device as int32, sent in one copy that waits for nothing."""
    starts = [0, *accumulate(table.size + -table.size % _ALIGNMENT for table in tables.values())]
    host = np.zeros(starts[-1], np.int32)
    for start, table in zip(starts, tables.values(), strict=False):
        host[start : start + table.size] = table.ravel()
    whole = torch.from_numpy(host).to(device, non_blocking=True)
    return {
        name: whole[start : start + table.size].view(table.shape)
        for start, (name, table) in zip(starts, tables.items(), strict=False)
    }


def _entries(pool: StatePool, kind: Kind, allocation: Allocation, depths: Sequence[int]) -> list[int]:
    """The pool's entries for the tokens that lie at these depths past an allocation's length."""
    length, extent = allocation.length, pool.extents[kind]
    if isinstance(kind, Pages):
        pages = allocation.pages[kind]
        return [pages[(length + depth) // PAGE] + (length + depth) % PAGE for depth in depths]
    first = extent.of_slot(allocation.slot).start
    return [first + (length + depth) % extent.span for depth in depths]

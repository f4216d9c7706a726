"""The prefix cache as a whole: in memory, and perhaps on disk."""

from collections.abc import Sequence

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.state.archive import Archive
from lanewise.core.state.plan import gib
from lanewise.core.state.prefixes import MOST_PREFIXES, Prefixes
from lanewise.core.state.store import Store

_DEFAULT_SNAPSHOTS = range(2, 65)
_DEFAULT_SNAPSHOT_BYTES = 4 * 2**30
_DEFAULT_SHARE = 1 / 8  # of the host's free memory


class Cache:
    def __init__(
        self, stores: Sequence[Store], snapshot_gib: float | None, pinned: bool, archive: Archive | None = None
    ) -> None:
        size = sum(store.snapshot_bytes for store in stores)
        self.prefixes = Prefixes(stores, _host_rows(_snapshot_count(size, snapshot_gib) if size else 0, size, pinned))
        self.archive = archive
        if archive:
            self.prefixes.on_keep, self.prefixes.on_drop = archive.add, archive.drop


def snapshot_budget(budget_gib: float | None) -> int:
    return int(budget_gib * 2**30 if budget_gib else min(_DEFAULT_SNAPSHOT_BYTES, _DEFAULT_SHARE * host_bytes()))


def _snapshot_count(size: int, budget_gib: float | None) -> int:
    free, count = host_bytes(), min(snapshot_budget(budget_gib) // size, MOST_PREFIXES)
    if budget_gib is None:
        return min(max(count, _DEFAULT_SNAPSHOTS[0]), _DEFAULT_SNAPSHOTS[-1])
    if not count:
        raise SetupError(
            f"--snapshot-memory {budget_gib:g} holds no snapshot of this model, which takes {size:,} bytes"
        )
    if count * size > free:
        raise SetupError(f"--snapshot-memory {budget_gib:g} is more than the {gib(free)} that the host has free")
    return count


def _host_rows(count: int, size: int, pinned: bool) -> list[torch.Tensor]:
    """torch rounds pinned memory up to a power of two, so the rows come in slabs that all but fill one each."""
    rows: list[torch.Tensor] = []
    while left := count - len(rows):
        power = 1 << (left * size).bit_length() - 1
        rows += _slab(max(power // size, 1), size, pinned).unbind()
    return rows


def _slab(count: int, size: int, pinned: bool) -> torch.Tensor:
    """A GPU copies to pinned memory several times as fast, but a system may limit it."""
    try:
        return torch.empty(count, size, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError:
        return torch.empty(count, size, dtype=torch.uint8)

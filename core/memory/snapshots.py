"""Host memory for snapshots: the part of a kept prefix that does not lie in pages."""

from collections.abc import Sequence

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.memory.plan import gib
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefix_cache import MOST_PREFIXES

_DEFAULT_SNAPSHOTS = range(2, 65)
_DEFAULT_SNAPSHOT_BYTES = 4 * 2**30
_DEFAULT_SHARE = 1 / 8  # of the host's free memory


def snapshot_rows(pools: Sequence[StatePool], budget_gib: float | None, pinned: bool) -> list[torch.Tensor]:
    """A row for each snapshot that fits the budget, which holds those of all these pools side by side."""
    size = sum(pool.snapshot_bytes for pool in pools)
    return _host_rows(_snapshot_count(size, budget_gib) if size else 0, size, pinned)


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

"""Host memory for snapshots: the part of a kept prefix that does not lie in pages."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from lanewise.core.errors import SetupError
from lanewise.core.kernels.spill import host_bytes, pinned_bytes
from lanewise.core.memory.plan import gib
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefixes import MOST_PREFIXES

_DEFAULT_SHARE = 1 / 8  # of the host's free memory
_READY = range(2, 65)  # snapshots that are allocated at the start, by default
_READY_BYTES = 4 * 2**30
_GROWTH_BYTES = 2**29
_HOST_RESERVE = 1 / 4  # of the memory that was free at the start; a cache stops growing where less is left


class Snapshots:
    """Rows of bytes, each for one prefix, in which the snapshots of all its pools lie side by side.

    A GPU's rows are pinned: a copy to plain memory can take longer than the turn that it saves. Pinning is slow too,
    so by default only the first rows are made at the start, and a thread stays a few rows ahead of the rest.
    """

    def __init__(self, pools: Sequence[StatePool], budget_gib: float | None, card: torch.device | None = None) -> None:
        """`card` is any GPU that the pools lie on."""
        self._size = size = sum(pool.snapshot_bytes for pool in pools)
        self.capacity = _snapshot_count(size, budget_gib) if size else 0
        ready = self.capacity if budget_gib or not size else min(max(_READY_BYTES // size, _READY[0]), _READY[-1])
        self._unmade, self._card, self._maker = self.capacity, card, ThreadPoolExecutor(1, "lanewise snapshots")
        self.free = self._order(ready).result()[::-1]
        self._reserve = host_reserve()
        self._next = self._order(self._step)

    def grow(self) -> bool:
        """Add a few free rows, if the budget and the host have room for them."""
        if host_bytes() - self._step * self._size < self._reserve or not (rows := self._next.result()):
            return False
        self.free += rows
        self._next = self._order(self._step)
        return True

    @property
    def _step(self) -> int:
        return max(_GROWTH_BYTES // max(self._size, 1), 1)

    def _order(self, most: int) -> Future[list[Tensor]]:
        self._unmade -= (count := min(most, self._unmade))
        return self._maker.submit(_slab, count, self._size, self._card)


def host_reserve() -> int:
    """The bytes that a cache leaves free as it grows, since other servers on the machine may be growing too."""
    return int(_HOST_RESERVE * host_bytes())


def snapshot_budget(budget_gib: float | None) -> int:
    return int(budget_gib * 2**30 if budget_gib else _DEFAULT_SHARE * host_bytes())


def _snapshot_count(size: int, budget_gib: float | None) -> int:
    free, count = host_bytes(), min(snapshot_budget(budget_gib) // size, MOST_PREFIXES)
    if budget_gib is None:
        return max(count, _READY[0])
    if not count:
        raise SetupError(
            f"--snapshot-memory {budget_gib:g} holds no snapshot of this model, which takes {size:,} bytes"
        )
    if count * size > free:
        raise SetupError(f"--snapshot-memory {budget_gib:g} is more than the {gib(free)} that the host has free")
    return count


def _slab(count: int, size: int, card: torch.device | None) -> list[Tensor]:
    """A GPU copies to pinned memory several times as fast, but a system may limit it."""
    pinned = pinned_bytes(count * size, card) if card and count else None
    return [*(torch.empty(count * size, dtype=torch.uint8) if pinned is None else pinned).view(count, size)]

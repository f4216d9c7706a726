"""Moves the pages of kept prefixes to host memory, when streams need their place on the device."""

from collections.abc import Sequence

from lanewise.core.errors import SetupError
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.memory.plan import gib
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefixes import Prefix
from lanewise.core.memory.snapshots import host_reserve
from lanewise.core.state.kinds import Pages

_DEFAULT_SHARE = 1 / 4  # of the host's free memory
_LEAST_PAGES = 8  # at a time, since choosing them takes a pass over all


def offload_budget(budget_gib: float | None, own_memory: bool) -> int:
    """The bytes for pages on the host. By default, none unless the device has memory of its own."""
    if budget_gib is None:
        return int(_DEFAULT_SHARE * host_bytes()) * own_memory
    if budget_gib * 2**30 > (free := host_bytes()):
        raise SetupError(f"--offload-memory {budget_gib:g} is more than the {gib(free)} that the host has free")
    return int(budget_gib * 2**30)


class Offload:
    """Keeps the pools' pages on the host within one budget."""

    def __init__(self, pools: Sequence[StatePool], budget_bytes: int) -> None:
        self._pools, self._budget, self._reserve = pools, budget_bytes, host_reserve()

    @property
    def nbytes(self) -> int:
        return sum(len(a.on_host) * p.page_bytes(kind) for p in self._pools for kind, a in p.allocators.items())

    def move(self, prefixes: Sequence[Prefix], pool: StatePool, kind: Pages, count: int) -> bool:
        """Move up to so many pages that no stream uses, those used longest ago first. False if none could move."""
        if not self._budget:
            return False
        room = min(self._budget - self.nbytes, host_bytes() - self._reserve) // pool.page_bytes(kind)
        newest_first = sorted((prefix for prefix in prefixes if pool in prefix.saved), key=lambda prefix: -prefix.used)
        pages = dict.fromkeys(page for prefix in newest_first for page in prefix.saved[pool].pages[kind])
        idle = list(filter(pool.allocators[kind].is_idle, reversed(pages)))
        if chosen := idle[: max(min(max(count, _LEAST_PAGES), room), 0)]:
            pool.offload(kind, chosen)
        return bool(chosen)

"""The prefix cache: the state of streams at chosen lengths, kept for later prompts that start the same way."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lanewise.core.memory.disk_cache import DiskCache
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefixes import Allocations, Match, Prefix, Tokens, needs_snapshot, shared_length
from lanewise.core.state.kinds import Pages

MOST_PREFIXES = 256  # each request is compared with all


class PrefixCache:
    """Keeps prefixes in memory, and hands them on to a disk cache if it has one.

    Pages are shared with the streams, and given up only when one of those needs them.

    The least worthy prefix goes first. A use makes a prefix worth its length more than the last one to go, so a long
    conversation outlasts many short requests, but not for ever.
    """

    def __init__(self, pools: Sequence[StatePool], snapshots: Sequence[Tensor], disk: DiskCache | None = None) -> None:
        """`snapshots` are rows of uint8 on the host, one for each prefix, in which all the pools' lie side by side."""
        self.disk = disk
        self._prefixes: list[Prefix] = []
        self._free_snapshots = list(snapshots)[::-1]
        self._offsets = dict(zip(pools, accumulate((s.snapshot_bytes for s in pools), initial=0), strict=False))
        self._floor = 0
        for pool in pools:
            pool.evict_with(self._reclaim)

    @property
    def count(self) -> int:
        return len(self._prefixes)

    def find(self, namespace: bytes, prompt: Tokens, pools: Collection[StatePool]) -> Match:
        """The longest prefix of a prompt that all these pools have. It leaves a token, whose row gives logits."""
        best, longest, parting, exact = None, 0, 0, needs_snapshot(pools)
        for prefix in self._within(namespace):
            length = shared_length(prefix.tokens, prompt[:-1])
            parting = max(parting, length)
            usable = prefix.saved.keys() >= {*pools} and (length == len(prefix.tokens) or not exact)
            if usable and length > longest:
                best, longest = prefix, length
        return Match(best, longest, parting)

    def use(self, namespace: bytes, match: Match, prompt: Tokens, checkpoints: Collection[int]) -> None:
        """Count a match as used, and with it the prefixes at the stream's checkpoints, which its next turns need."""
        for prefix in self._within(namespace):
            if len(prefix.tokens) in checkpoints and np.array_equal(prefix.tokens, prompt[: len(prefix.tokens)]):
                self._refresh(prefix)
        if match.prefix:
            match.prefix.uses += 1
            self._value(match.prefix, match.length)

    def keep(self, namespace: bytes, tokens: Tokens, allocations: Allocations, checkpoints: Collection[int]) -> None:
        """Keep the allocations' state after these tokens.

        Shorter prefixes of them become as worthy at a checkpoint, and worthless if they have served their turn.
        """
        exact, twin = needs_snapshot(allocations), None
        for prefix in self._within(namespace):
            length, size = shared_length(prefix.tokens, tokens), len(prefix.tokens)
            if length == len(tokens) and prefix.saved.keys() >= allocations.keys() and (length == size or not exact):
                twin = prefix
            elif length == size and size in checkpoints:
                self._value(prefix, len(tokens))
            elif length == size and prefix.saved.keys() <= allocations.keys() and prefix.uses < 2:
                prefix.worth = min(prefix.worth, self._floor)
        self._refresh(twin or self._add(namespace, tokens, allocations))

    def clear(self) -> None:
        for prefix in list(self._prefixes):
            self._drop(prefix)

    def _within(self, namespace: bytes) -> list[Prefix]:
        return [prefix for prefix in self._prefixes if prefix.namespace == namespace]

    def _refresh(self, prefix: Prefix) -> None:
        self._value(prefix, len(prefix.tokens))
        if self.disk:
            self.disk.add(prefix)

    def _value(self, prefix: Prefix, tokens: int) -> None:
        prefix.worth = max(prefix.worth, self._floor + tokens)

    def _add(self, namespace: bytes, tokens: Tokens, allocations: Allocations) -> Prefix:
        if needs_snapshot(allocations) and not self._free_snapshots:
            self._drop(self._least([prefix for prefix in self._prefixes if prefix.snapshots is not None]))
        if len(self._prefixes) == MOST_PREFIXES:
            self._drop(self._least(self._prefixes))
        prefix = Prefix(namespace, tokens, {}, self._free_snapshots.pop() if needs_snapshot(allocations) else None)
        row = torch.empty(0, dtype=torch.uint8) if prefix.snapshots is None else prefix.snapshots
        for pool, allocation in allocations.items():
            saved = pool.save(allocation, row[self._offsets[pool] :][: pool.snapshot_bytes])
            prefix.saved[pool] = saved.cut(len(tokens))
            pool.hold(prefix.saved[pool])
        self._prefixes.append(prefix)
        return prefix

    def _reclaim(self, pool: StatePool, kind: Pages, tokens: int) -> None:
        """Free some pages for a stream.

        Letting go of a prefix helps only if no allocation and no longer prefix runs through its last page.
        """
        held = {prefix: prefix.saved[pool].pages[kind] for prefix in self._prefixes if pool in prefix.saved}
        lasts = {prefix: pages[-1] for prefix, pages in held.items() if pages}
        endings, allocator = Counter(lasts.values()), pool.allocators[kind]
        prefix = self._least([prefix for prefix, page in lasts.items() if endings[page] == allocator.holders(page)])
        if prefix.snapshots is None and len(prefix.tokens) > tokens:
            self._shorten(prefix, len(prefix.tokens) - tokens)
        else:
            self._drop(prefix)

    def _least(self, prefixes: Sequence[Prefix]) -> Prefix:
        prefix = min(prefixes, key=lambda prefix: prefix.worth)
        self._floor = max(self._floor, prefix.worth)
        return prefix

    def _shorten(self, prefix: Prefix, length: int) -> None:
        if self.disk:
            self.disk.drop(prefix)
        prefix.tokens = prefix.tokens[:length]
        for pool, saved in prefix.saved.items():
            prefix.saved[pool] = saved.cut(length)
            pool.hold(prefix.saved[pool])
            pool.release(saved)

    def _drop(self, prefix: Prefix) -> None:
        if self.disk:
            self.disk.drop(prefix)
        self._prefixes.remove(prefix)
        for pool, saved in prefix.saved.items():
            pool.release(saved)
        if prefix.snapshots is not None:
            self._free_snapshots.append(prefix.snapshots)

"""The prefix cache: the state of streams at chosen lengths, kept for later prompts that start the same way."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch

from lanewise.core.memory.disk_cache import DiskCache
from lanewise.core.memory.eviction import Eviction
from lanewise.core.memory.offload import Offload
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefixes import (
    MOST_PREFIXES,
    Allocations,
    Match,
    Prefix,
    Role,
    Tokens,
    needs_snapshot,
    shared_length,
)
from lanewise.core.memory.snapshots import Snapshots
from lanewise.core.state.kinds import PAGE, Pages


class PrefixCache:
    """Keeps prefixes in memory, and hands them on to a disk cache if it has one.

    Pages are shared with the streams. When one of those needs them they move to the host, or else they are given up.
    """

    def __init__(
        self, pools: Sequence[StatePool], snapshots: Snapshots, disk: DiskCache | None = None, offload_bytes: int = 0
    ) -> None:
        self.disk, self.offload = disk, Offload(pools, offload_bytes)
        self.evictions = 0  # of prefixes that were not outdated
        self._prefixes: list[Prefix] = []
        self._snapshots, self._eviction = snapshots, Eviction(snapshots.capacity)
        self._offsets = dict(zip(pools, accumulate((s.snapshot_bytes for s in pools), initial=0), strict=False))
        for pool in pools:
            pool.share_with(self)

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
        self._eviction.note_request(namespace, prompt, match.length)
        for prefix in self._within(namespace):
            if len(prefix.tokens) in checkpoints and np.array_equal(prefix.tokens, prompt[: len(prefix.tokens)]):
                self._refresh(prefix)
            elif prefix.loop_start and prefix.loop_start not in checkpoints and _is_rewritten(prefix, prompt):
                prefix.role = Role.OUTDATED
        if match.prefix:
            match.prefix.uses += 1
            self._eviction.value(match.prefix, match.length)

    def keep(self, namespace: bytes, tokens: Tokens, allocations: Allocations, checkpoints: Collection[int]) -> None:
        """Keep the allocations' state after these tokens, and settle what that makes of the shorter prefixes of them.

        A client may send a reply back in other tokens. So where state cannot be cut short, a conversation's latest
        is that at its last checkpoint, and the one after its reply is spare.
        """
        exact, last = needs_snapshot(allocations), min(max(checkpoints), len(tokens))
        role, twin, returned = Role.SPARE if exact and len(tokens) > last else Role.LATEST, None, False
        loop_start = 0
        for prefix in self._within(namespace):
            length, size = shared_length(prefix.tokens, tokens), len(prefix.tokens)
            if length == size and prefix.loop_start in checkpoints:
                loop_start = max(loop_start, prefix.loop_start)
            if length == len(tokens) and prefix.saved.keys() >= allocations.keys() and (length == size or not exact):
                twin = prefix
            elif length == size and exact and size in checkpoints:
                self._eviction.value(prefix, len(tokens))
                returned |= prefix.returned or (prefix.role is Role.LATEST and prefix.uses > 0)
                prefix.role = Role.LATEST if size == last else Role.SPARE
                loop_start = size if prefix.ends_prompt and size < last else loop_start
            elif length == size and prefix.saved.keys() <= allocations.keys():
                returned |= prefix.returned or size < last
                prefix.role = Role.SPARE if exact and prefix.uses > 1 else Role.OUTDATED
        if twin or self._make_room(exact, role):
            prefix = twin or self._add(namespace, tokens, allocations, last)
            prefix.role, prefix.returned = max(prefix.role, role), prefix.returned or returned
            prefix.ends_prompt, prefix.loop_start = len(tokens) == max(checkpoints), loop_start
            self._refresh(prefix)

    def clear(self) -> None:
        for prefix in list(self._prefixes):
            self._drop(prefix)
        self._eviction = Eviction(self._snapshots.capacity)

    def reclaim(self, pool: StatePool, kind: Pages, count: int) -> None:
        """Free some of the pages that a stream lacks.

        Letting go of a prefix helps only if no allocation and no longer prefix runs through its last page.
        """
        held = {prefix: prefix.saved[pool].pages[kind] for prefix in self._prefixes if pool in prefix.saved}
        lasts = {prefix: pages[-1] for prefix, pages in held.items() if pages}
        endings, allocator = Counter(lasts.values()), pool.allocators[kind]
        candidates = [prefix for prefix, page in lasts.items() if endings[page] == allocator.holders(page)]
        prefix, tokens = self._eviction.choose(candidates), count * kind.stride * PAGE
        if prefix.role is not Role.OUTDATED and self.offload.move(self._prefixes, pool, kind, count):
            return
        self._note_loss(prefix, candidates)
        if prefix.snapshots is None and prefix.role is not Role.OUTDATED and len(prefix.tokens) > tokens:
            self._shorten(prefix, len(prefix.tokens) - tokens)
        else:
            self._drop(prefix)

    def follow(self, pool: StatePool, kind: Pages, moves: Mapping[int, int]) -> None:
        for prefix in self._prefixes:
            if pool in prefix.saved:
                prefix.saved[pool] = prefix.saved[pool].moved(kind, moves)

    def _within(self, namespace: bytes) -> list[Prefix]:
        return [prefix for prefix in self._prefixes if prefix.namespace == namespace]

    def _refresh(self, prefix: Prefix) -> None:
        self._eviction.value(prefix, len(prefix.tokens))
        if self.disk:
            self.disk.add(prefix)

    def _make_room(self, exact: bool, role: Role) -> bool:
        """Drop a prefix if one more would not fit. False if a spare one would take a live conversation's place."""
        if exact and not self._snapshots.free:
            candidates = [prefix for prefix in self._prefixes if prefix.snapshots is not None]
        elif self.count == MOST_PREFIXES:
            candidates = self._prefixes
        else:
            return True
        prefix = self._eviction.choose(candidates)
        live = self._eviction.is_live(prefix)
        wanted = live or (prefix.role is Role.SPARE and prefix.returned)
        if wanted and exact and self.count < MOST_PREFIXES and self._snapshots.grow():
            return True
        if live and role is Role.SPARE:
            return False
        self._note_loss(prefix, candidates)
        self._drop(prefix)
        return True

    def _note_loss(self, prefix: Prefix, candidates: Sequence[Prefix]) -> None:
        self.evictions += prefix.role is not Role.OUTDATED
        self._eviction.note_loss(prefix, candidates)

    def _add(self, namespace: bytes, tokens: Tokens, allocations: Allocations, prompt_length: int) -> Prefix:
        snapshots = self._snapshots.free.pop() if needs_snapshot(allocations) else None
        prefix = Prefix(namespace, tokens, {}, snapshots, prompt_length)
        row = torch.empty(0, dtype=torch.uint8) if snapshots is None else snapshots
        for pool, allocation in allocations.items():
            saved = pool.save(allocation, row[self._offsets[pool] :][: pool.snapshot_bytes])
            prefix.saved[pool] = saved.cut(len(tokens))
            pool.hold(prefix.saved[pool])
        self._prefixes.append(prefix)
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
            self._snapshots.free.append(prefix.snapshots)


def _is_rewritten(prefix: Prefix, prompt: Tokens) -> bool:
    """Whether a prompt that has left this prefix's tool loop behind gives that loop another form."""
    return prefix.loop_start <= shared_length(prefix.tokens, prompt) < prefix.prompt_length

"""Holds a model's state for all streams, commits the rows that a round kept, and saves and restores a stream's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.memory.extents import Extent, extents
from lanewise.core.memory.pages import PageAllocator, pages_for
from lanewise.core.memory.storage import Storage
from lanewise.core.state.kinds import PAGE, Kind, Pages, Pools, Ring, Trail
from lanewise.core.state.limits import Limits

_ALIGNMENT = 16  # bytes, of each kind's part of a snapshot

NewStorage = Callable[[Mapping[Kind, Extent], Limits, Mapping[Kind, Ops]], Storage]


@dataclass(eq=False)
class Allocation:
    """One stream's state in a pool: a slot, and pages."""

    slot: int
    reserved_tokens: int
    pages: dict[Pages, list[int]] = field(default_factory=dict)  # the first entry of each
    length: int = 0  # tokens committed
    behind: int = 0  # committed drafts that its slots have yet to absorb


@dataclass(frozen=True)
class AcceptedPath:
    """The rows of a round that become a stream's next tokens."""

    allocation: Allocation
    rows: Sequence[int]
    notes: Sequence[int]  # of each row
    drafts: int  # how many of them, at the end, were drafts

    def extend_allocation(self) -> None:
        """Count the rows as committed, once their entries have been moved."""
        self.allocation.length += len(self.rows)
        self.allocation.behind = self.drafts


@dataclass(frozen=True, eq=False)
class SavedState:
    """A stream's state after so many tokens. Its pages stay where they are; all else is in a snapshot on the host."""

    length: int
    pages: Mapping[Pages, Sequence[int]]
    snapshot: Tensor  # uint8
    behind: int

    def cut(self, length: int) -> "SavedState":
        """The same for fewer tokens, which is right only where the snapshot is empty."""
        return replace(self, length=length, pages={k: p[: pages_for(k, length)] for k, p in self.pages.items()})

    def moved(self, kind: Pages, moves: Mapping[int, int]) -> "SavedState":
        """The same, after some pages have moved to or from the host."""
        if moves.keys().isdisjoint(pages := self.pages[kind]):
            return self
        return replace(self, pages={**self.pages, kind: tuple(moves.get(page, page) for page in pages)})

    def full_pages(self, kind: Pages) -> Sequence[int]:
        """The pages that are never written again, so that allocations can share them."""
        return self.pages[kind][: self.length // (kind.stride * PAGE)]


class Keeper(Protocol):
    """The one who holds a pool's pages beside its allocations."""

    def reclaim(self, pool: "StatePool", kind: Pages, count: int) -> None:
        """Free some of the pages that an allocation lacks."""

    def follow(self, pool: "StatePool", kind: Pages, moves: Mapping[int, int]) -> None:
        """Learn the new numbers of pages that have moved to or from the host."""


class StatePool:
    """The memory of one network's state, from which each stream gets an allocation."""

    def __init__(
        self, kinds: Sequence[Kind], limits: Limits, ops: Ops | Mapping[Kind, Ops], storage: NewStorage = Storage
    ) -> None:
        """The kinds may each have a device of their own."""
        homes = ops if isinstance(ops, Mapping) else dict.fromkeys(kinds, ops)
        self.extents = {
            kind: dict(extents(kinds, limits, homes[kind].cache_type))[kind] for kind in kinds if kind.layers
        }
        self._storage = storage(self.extents, limits, homes)
        self.layer_pools = self._storage.layer_pools
        self.allocators: dict[Pages, PageAllocator] = {}
        self.snapshot_bytes = 0  # without any, a saved allocation can be resumed at any length
        self._keeper: Keeper | None = None
        self._snapshot_parts: dict[Kind, slice] = {}
        for kind, extent in self.extents.items():
            if isinstance(kind, Pages):
                self.allocators[kind] = PageAllocator(kind, range(extent.base, extent.entries, PAGE))
            else:
                size = self._host_bytes(kind, extent.span or 1)
                self._snapshot_parts[kind] = slice(self.snapshot_bytes, self.snapshot_bytes + size)
                self.snapshot_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._free_slots = list(range(limits.streams))[::-1]
        self._free_tokens = limits.cache_tokens  # before counting what allocations share

    def share_with(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def data_of(self, kind: Kind) -> Tensor:
        """On its device: [layers, entries, width]."""
        return self._storage.data[kind]

    def page_bytes(self, kind: Pages) -> int:
        return self._host_bytes(kind, PAGE)

    def pools_as(self, kinds: Mapping[Kind, Kind]) -> Pools:
        """The layers' pools under the kinds that a forward declared. `kinds` maps those to the ones kept here."""
        return {(kind, layer): self.layer_pools[kept, layer] for kind, kept in kinds.items() for layer in kept.layers}

    def has_room(self, tokens: int, start: SavedState | None = None) -> bool:
        """Whether a slot is free and so many tokens can be reserved. Pages that only prefixes hold count as free."""
        return bool(self._free_slots) and self.has_tokens(tokens, start)

    def has_tokens(self, tokens: int, start: SavedState | None = None) -> bool:
        """Whether so many more tokens can be reserved, for an open allocation or one that starts from `start`."""
        return all(
            tokens <= self._free_tokens + allocator.shared_tokens(start.full_pages(kind) if start else ())
            for kind, allocator in self.allocators.items()
        )

    def reserve(self, allocation: Allocation, tokens: int) -> None:
        """Reserve so many more tokens for an allocation."""
        allocation.reserved_tokens += tokens
        self._free_tokens -= tokens

    def open(self, tokens: int, start: SavedState | None = None) -> Allocation:
        """Take a slot, and reserve so many tokens for it. The allocation takes their pages as it grows.

        An allocation that starts from a saved one is not whole until `complete`.
        """
        allocation = Allocation(self._free_slots.pop(), tokens, {kind: [] for kind in self.allocators})
        self._free_tokens -= tokens
        if start is None:
            self._storage.zero(allocation.slot)
            return allocation

        self.restore(allocation, start.length, start.snapshot, start.behind)
        for kind, allocator in self.allocators.items():
            allocator.hold(start.full_pages(kind), allocated=True)
            allocation.pages[kind] += start.full_pages(kind)
        return allocation

    def tails_of(self, start: SavedState) -> dict[Pages, int | Tensor]:
        """Where each last page is that is part full. Finding room may free that very page, but writes to none."""
        tails = {kind: pages[-1] for kind, pages in start.pages.items() if len(pages) > len(start.full_pages(kind))}
        return {kind: self.allocators[kind].on_host[page] if page < 0 else page for kind, page in tails.items()}

    def complete(self, allocation: Allocation, tails: Mapping[Pages, int | Tensor]) -> None:
        """Give an allocation its own copy of these last pages, and bring its others back from the host."""
        for kind, tail in tails.items():
            allocation.pages[kind] += self._take(kind, 1)
            if isinstance(tail, Tensor):
                self._storage.write(kind, allocation.pages[kind][-1], tail)
            else:
                self._storage.copy_page(kind, tail, allocation.pages[kind][-1])
        for kind, allocator in self.allocators.items():
            pages, allocation.pages[kind] = allocation.pages[kind], []
            away = [page for page in pages if page < 0]
            if moves := dict(zip(away, self._take(kind, len(away)), strict=True)):
                for copy, page in moves.items():
                    self._storage.write(kind, page, allocator.from_host(copy, page))
                self._tell_keeper(kind, moves)
            self._append(allocation, kind, [moves.get(page, page) for page in pages])

    def offload(self, kind: Pages, pages: Sequence[int]) -> None:
        """Move idle pages to the host."""
        copies = [self._on_host(kind, page) for page in pages]
        allocator = self.allocators[kind]
        self._tell_keeper(kind, {page: allocator.to_host(page, copy) for page, copy in zip(pages, copies, strict=True)})

    def close(self, allocation: Allocation) -> None:
        self._free_slots.append(allocation.slot)
        self._free_tokens += allocation.reserved_tokens
        for kind, pages in allocation.pages.items():
            self.allocators[kind].release(pages, allocated=True)

    def grow(self, allocation: Allocation, length: int) -> None:
        """Give an allocation the pages for so many tokens."""
        for kind, pages in allocation.pages.items():
            if (count := pages_for(kind, length) - len(pages)) > 0:
                self._append(allocation, kind, self._take(kind, count))

    def trim(self, allocation: Allocation) -> None:
        """Give back the pages that an allocation has grown beyond its length."""
        for kind, pages in allocation.pages.items():
            while len(pages) > pages_for(kind, allocation.length):
                self.allocators[kind].release([pages.pop()], allocated=True)

    def commit(self, paths: Sequence[AcceptedPath]) -> None:
        self.move(paths)
        for kept in paths:
            kept.extend_allocation()

    def move(self, paths: Sequence[AcceptedPath]) -> None:
        """Copy each path out of the round's scratch entries. Whatever was not kept is simply left behind."""
        for kept in paths:
            self.grow(kept.allocation, kept.allocation.length + len(kept.rows))
        self._storage.move(
            [[at for kept in paths for pair in self._pairs(kind, kept) for at in pair] for kind in self._storage.moved]
        )

    def save(self, allocation: Allocation, snapshot: Tensor) -> SavedState:
        """Save an allocation's state, filling a snapshot. The pages outlive the allocation only if they are held."""
        for part in self._parts_of(snapshot, allocation):
            self._storage.read(*part)
        return SavedState(
            allocation.length,
            {kind: tuple(pages) for kind, pages in allocation.pages.items()},
            snapshot,
            allocation.behind,
        )

    def restore(self, allocation: Allocation, length: int, snapshot: Tensor, behind: int) -> None:
        """Restore all of an allocation's state but its pages."""
        for part in self._parts_of(snapshot, allocation):
            self._storage.write(*part)
        allocation.length, allocation.behind = length, behind

    def hold(self, saved: SavedState) -> None:
        for kind, pages in saved.pages.items():
            self.allocators[kind].hold(pages)

    def release(self, saved: SavedState) -> None:
        for kind, pages in saved.pages.items():
            self.allocators[kind].release(pages)

    def read(self, kind: Pages, pages: Sequence[int], tokens: range) -> Tensor:
        """A copy on the host of the entries that these tokens wrote: [layers, entries, width]."""
        start, stop = tokens.start // kind.stride, tokens.stop // kind.stride
        parts = [self._on_host(kind, page) for page in pages[start // PAGE : -(-stop // PAGE)]]
        entries = torch.cat([self._host_room(kind, 0), *parts], 1)
        return entries[:, start % PAGE :][:, : stop - start].contiguous()

    def write(self, kind: Pages, pages: Sequence[int], tokens: range, entries: Tensor) -> None:
        """The reverse, for pages that are on the device."""
        start, stop = tokens.start // kind.stride, tokens.stop // kind.stride
        for index in range(start // PAGE, -(-stop // PAGE)) if start < stop else ():
            first, last = max(index * PAGE, start), min(index * PAGE + PAGE, stop)
            self._storage.write(kind, pages[index] + first % PAGE, entries[:, first - start : last - start])

    def _on_host(self, kind: Pages, page: int) -> Tensor:
        """A page's entries: themselves if they have moved there, and otherwise a copy."""
        if page < 0:
            return self.allocators[kind].on_host[page]
        self._storage.read(kind, page, copy := self._host_room(kind, PAGE))
        return copy

    def _host_shape(self, kind: Kind, entries: int) -> tuple[int, int, int]:
        return len(kind.layers), entries, self._storage.width(kind)

    def _host_room(self, kind: Kind, entries: int) -> Tensor:
        return torch.empty(self._host_shape(kind, entries), dtype=self.extents[kind].dtype)

    def _host_bytes(self, kind: Kind, entries: int) -> int:
        return prod(self._host_shape(kind, entries)) * self.extents[kind].dtype.itemsize

    def _take(self, kind: Pages, count: int) -> list[int]:
        def reclaim(missing: int) -> None:
            assert self._keeper, "allocations have outgrown what they reserved"
            self._keeper.reclaim(self, kind, missing)

        return self.allocators[kind].take(count, reclaim)

    def _tell_keeper(self, kind: Pages, moves: Mapping[int, int]) -> None:
        assert self._keeper, "only a keeper's pages leave the device"
        self._keeper.follow(self, kind, moves)

    def _append(self, allocation: Allocation, kind: Pages, pages: Sequence[int]) -> None:
        self._storage.list_pages(kind, allocation.slot, len(allocation.pages[kind]), pages)
        allocation.pages[kind] += pages

    def _parts_of(self, snapshot: Tensor, allocation: Allocation) -> Iterator[tuple[Kind, int, Tensor]]:
        """Each kind that a snapshot holds, the allocation's first entry in it, and its part of the snapshot."""
        for kind, part in self._snapshot_parts.items():
            extent = self.extents[kind]
            entries = snapshot[part].view(extent.dtype).view(self._host_shape(kind, extent.span or 1))
            yield kind, extent.of_slot(allocation.slot).start, entries

    def _pairs(self, kind: Pages | Ring | Trail, kept: AcceptedPath) -> Iterator[tuple[int, int]]:
        """The scratch entry, and the stream's own, of each kept row that this kind holds on to."""
        allocation, count = kept.allocation, len(kept.rows)
        if isinstance(kind, Pages):
            for index in range(-(allocation.length + 1) % kind.stride, count, kind.stride):
                page, offset = divmod((allocation.length + index) // kind.stride, PAGE)
                yield kept.rows[index], allocation.pages[kind][page] + offset
            return
        extent = self.extents[kind]
        sources = kept.rows if isinstance(kind, Ring) else kept.notes
        wanted = kept.drafts + kind.lag if isinstance(kind, Trail) and kind.reach is None else extent.span
        for index in range(max(count - wanted, 0), count):
            yield (
                sources[index],
                extent.base + allocation.slot * extent.span + (allocation.length + index) % extent.span,
            )

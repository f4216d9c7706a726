"""Holds a model's state for all streams, commits the rows that a round kept, and saves and restores a stream's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.staging import Staging
from lanewise.core.state.extents import extents
from lanewise.core.state.kinds import PAGE, Kind, Pages, Pool, Pools, Ring, Slot, Trail
from lanewise.core.state.limits import Limits
from lanewise.core.state.pages import PageBook, pages_for

_ALIGNMENT = 16  # bytes, of each kind's part of a snapshot

_Moved = dict[str, Pages | Ring | Trail]  # the kinds whose entries a commit copies, by the names of their moves


@dataclass(eq=False)
class Seat:
    """One stream's place in a store."""

    slot: int
    room: int  # tokens reserved
    pages: dict[Pages, list[int]] = field(default_factory=dict)  # the first entry of each
    length: int = 0  # tokens committed
    behind: int = 0  # committed drafts that its slots have yet to absorb


@dataclass(frozen=True)
class Kept:
    """The rows of a round that become a stream's next tokens."""

    seat: Seat
    rows: Sequence[int]
    notes: Sequence[int]  # of each row
    drafts: int  # how many of them, at the end, were drafts

    def extend_seat(self) -> None:
        """Once the rows' entries have been moved."""
        self.seat.length += len(self.rows)
        self.seat.behind = self.drafts


@dataclass(frozen=True, eq=False)
class Saved:
    """A seat's state after so many tokens. Its pages stay where they are; all else is in a snapshot on the host."""

    length: int
    pages: Mapping[Pages, Sequence[int]]
    snapshot: Tensor  # uint8
    behind: int

    def cut(self, length: int) -> "Saved":
        """The same for fewer tokens, which is right only where the snapshot is empty."""
        return replace(self, length=length, pages={k: p[: pages_for(k, length)] for k, p in self.pages.items()})

    def full_pages(self, kind: Pages) -> Sequence[int]:
        """These are never written again, so seats can share them."""
        return self.pages[kind][: self.length // (kind.stride * PAGE)]


class Store:
    def __init__(self, kinds: Sequence[Kind], limits: Limits, ops: Ops | Mapping[Kind, Ops]) -> None:
        """The kinds may each have a device of their own."""
        homes = ops if isinstance(ops, Mapping) else dict.fromkeys(kinds, ops)
        self.extents = {
            kind: dict(extents(kinds, limits, homes[kind].cache_type))[kind] for kind in kinds if kind.layers
        }
        self.books: dict[Pages, PageBook] = {}
        self.pools: dict[tuple[Kind, int], Pool] = {}
        self.snapshot_bytes = 0  # without any, a saved seat can be resumed at any length
        self.reclaim: Callable[[Store, Pages, int], None] | None = None  # set by whoever holds pages beside the seats
        self._data, self._tables, self._snapshot_parts = {}, {}, {}
        for kind, extent in self.extents.items():
            device = homes[kind].device
            data = torch.empty(len(kind.layers), extent.entries, kind.width, dtype=extent.dtype, device=device)
            pages = max(pages_for(kind, limits.context), 1) if isinstance(kind, Pages) else 1
            table = torch.zeros(limits.streams, pages, dtype=torch.int32, device=device)
            self._data[kind], self._tables[kind] = data, table
            for layer, entries in zip(kind.layers, data, strict=True):
                self.pools[kind, layer] = Pool(entries, extent.base, extent.span, table)
            if isinstance(kind, Pages):
                self.books[kind] = PageBook(kind, range(extent.base, extent.entries, PAGE))
            else:
                size = data[:, extent.of_slot(0)].nbytes
                self._snapshot_parts[kind] = slice(self.snapshot_bytes, self.snapshot_bytes + size)
                self.snapshot_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._free_slots = list(range(limits.streams))[::-1]
        self._free_tokens = limits.cache_tokens  # before counting what seats share

        moved: dict[Ops, _Moved] = {}
        for index, kind in enumerate(self.extents):
            if not isinstance(kind, Slot):
                moved.setdefault(homes[kind], {})[str(index)] = kind
        self._movers = [self._mover(*device_and_kinds) for device_and_kinds in moved.items()]

    def pools_as(self, kinds: Mapping[Kind, Kind]) -> Pools:
        """For a forward that declared each key, which is kept here as its value."""
        return {(kind, layer): self.pools[kept, layer] for kind, kept in kinds.items() for layer in kept.layers}

    def has_room(self, tokens: int, start: Saved | None = None) -> bool:
        """Pages that only saved seats hold count as free."""
        return bool(self._free_slots) and self.has_tokens(tokens, start)

    def has_tokens(self, tokens: int, start: Saved | None = None) -> bool:
        """Whether so many more tokens can be reserved, in a seat that starts from `start` or in one that is open."""
        return all(
            tokens <= self._free_tokens + book.shared_tokens(start.full_pages(kind) if start else ())
            for kind, book in self.books.items()
        )

    def reserve(self, seat: Seat, tokens: int) -> None:
        """Add to a seat's room."""
        seat.room += tokens
        self._free_tokens -= tokens

    def open(self, tokens: int, start: Saved | None = None) -> Seat:
        """Take a slot, and reserve so many tokens for it. The seat takes their pages as it grows.

        A seat that starts from a saved one is not whole until `copy_tail`.
        """
        seat = Seat(self._free_slots.pop(), tokens, {kind: [] for kind in self.books})
        self._free_tokens -= tokens
        if start is None:
            for kind, data in self._data.items():
                if isinstance(kind, Slot):
                    data[:, seat.slot] = 0
            return seat

        self.restore(seat, start.length, start.snapshot, start.behind)
        for kind, book in self.books.items():
            book.hold(start.full_pages(kind), seated=True)
            self._append(seat, kind, start.full_pages(kind))
        return seat

    def copy_tail(self, seat: Seat, start: Saved) -> None:
        """A page that is part full cannot be shared. Finding room may free that very page, but writes to none."""
        self.grow(seat, start.length)
        for kind, pages in seat.pages.items():
            if pages and pages[-1] != (last := start.pages[kind][-1]):
                self._data[kind][:, pages[-1] : pages[-1] + PAGE] = self._data[kind][:, last : last + PAGE]

    def close(self, seat: Seat) -> None:
        self._free_slots.append(seat.slot)
        self._free_tokens += seat.room
        for kind, pages in seat.pages.items():
            self.books[kind].release(pages, seated=True)

    def grow(self, seat: Seat, length: int) -> None:
        """Give a seat the pages for so many tokens."""
        for kind, pages in seat.pages.items():
            if (count := pages_for(kind, length) - len(pages)) > 0:
                self._append(seat, kind, self._take(kind, count))

    def commit(self, paths: Sequence[Kept]) -> None:
        self.move(paths)
        for kept in paths:
            kept.extend_seat()

    def move(self, paths: Sequence[Kept]) -> None:
        """Copy each path out of the round's scratch entries. Whatever was not kept is simply left behind."""
        for kept in paths:
            self.grow(kept.seat, kept.seat.length + len(kept.rows))
        for kinds, moves, replay in self._movers:
            for name, kind in kinds.items():
                pairs = [entry for kept in paths for pair in self._pairs(kind, kept) for entry in pair]
                moves.host[name][: 1 + len(pairs)] = [len(pairs) // 2, *pairs]
            moves.upload()
            replay()

    def save(self, seat: Seat, snapshot: Tensor) -> Saved:
        """Fill a snapshot. The pages outlive the seat only if they are held."""
        for ours, theirs in self._snapshot_pairs(seat, snapshot):
            theirs.copy_(ours)
        return Saved(seat.length, {kind: tuple(pages) for kind, pages in seat.pages.items()}, snapshot, seat.behind)

    def restore(self, seat: Seat, length: int, snapshot: Tensor, behind: int) -> None:
        """All but the pages."""
        for ours, theirs in self._snapshot_pairs(seat, snapshot):
            ours.copy_(theirs)
        seat.length, seat.behind = length, behind

    def hold(self, saved: Saved) -> None:
        for kind, pages in saved.pages.items():
            self.books[kind].hold(pages)

    def release(self, saved: Saved) -> None:
        for kind, pages in saved.pages.items():
            self.books[kind].release(pages)

    def read(self, kind: Pages, pages: Sequence[int], tokens: range) -> Tensor:
        """A copy on the host of the entries that these tokens wrote: [layers, entries, width]."""
        return self._data[kind][:, self._entries(kind, pages, tokens)].cpu()

    def write(self, kind: Pages, pages: Sequence[int], tokens: range, entries: Tensor) -> None:
        self._data[kind][:, self._entries(kind, pages, tokens)] = entries.to(self._data[kind].device)

    def _entries(self, kind: Pages, pages: Sequence[int], tokens: range) -> Tensor:
        indices = range(tokens.start // kind.stride, tokens.stop // kind.stride)
        entries = [pages[index // PAGE] + index % PAGE for index in indices]
        return torch.tensor(entries, dtype=torch.int64, device=self._data[kind].device)

    def _take(self, kind: Pages, count: int) -> list[int]:
        def reclaim(tokens: int) -> None:
            assert self.reclaim, "seats have outgrown their room"
            self.reclaim(self, kind, tokens)

        return self.books[kind].take(count, reclaim)

    def _append(self, seat: Seat, kind: Pages, pages: Sequence[int]) -> None:
        first = len(seat.pages[kind])
        seat.pages[kind] += pages
        row = self._tables[kind][seat.slot, first : first + len(pages)]
        row.copy_(torch.tensor(pages, dtype=torch.int32), non_blocking=True)  # read by the time this returns

    def _snapshot_pairs(self, seat: Seat, snapshot: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for kind, part in self._snapshot_parts.items():
            entries = self._data[kind][:, self.extents[kind].of_slot(seat.slot)]
            yield entries, snapshot[part].view(entries.dtype).view(entries.shape)

    def _mover(self, ops: Ops, kinds: _Moved) -> tuple[_Moved, Staging, Callable[[], None]]:
        """One device's kinds, the table of their moves, and the recording that makes those."""
        moves = Staging({name: 1 + 2 * self.extents[kind].base for name, kind in kinds.items()}, ops.device)

        def move() -> None:
            for name, kind in kinds.items():
                ops.move(self._data[kind], moves.device[name])

        return kinds, moves, ops.record(move)[1]

    def _pairs(self, kind: Pages | Ring | Trail, kept: Kept) -> Iterator[tuple[int, int]]:
        """The scratch entry, and the stream's own, of each kept row that this kind holds on to."""
        seat, count = kept.seat, len(kept.rows)
        if isinstance(kind, Pages):
            for index in range(-(seat.length + 1) % kind.stride, count, kind.stride):
                page, offset = divmod((seat.length + index) // kind.stride, PAGE)
                yield kept.rows[index], seat.pages[kind][page] + offset
            return
        extent = self.extents[kind]
        sources = kept.rows if isinstance(kind, Ring) else kept.notes
        wanted = kept.drafts if isinstance(kind, Trail) and kind.reach is None else extent.span
        for index in range(max(count - wanted, 0), count):
            yield sources[index], extent.base + seat.slot * extent.span + (seat.length + index) % extent.span

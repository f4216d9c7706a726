"""Holds a model's state for all streams, and commits the rows that a round kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from lanewise.core.kernels.ops import Ops
from lanewise.core.kernels.staging import Staging
from lanewise.core.state.kinds import PAGE, Kind, Pages, Pool, Ring, Slot, Trail
from lanewise.core.state.limits import Limits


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


@dataclass(frozen=True)
class Extent:
    """How a kind's entries divide between the round's scratch and the streams."""

    base: int
    span: int
    entries: int
    dtype: torch.dtype


def reach_of(kinds: Sequence[Kind]) -> int:
    """How many of a window's last certain rows need a note."""
    return max((kind.reach or 0 for kind in kinds if isinstance(kind, Trail)), default=0)


def extents(kinds: Sequence[Kind], limits: Limits, cache_type: torch.dtype) -> Iterator[tuple[Kind, Extent]]:
    notes = limits.drafts + limits.streams * reach_of(kinds)
    for kind in kinds:
        match kind:
            case Pages():
                pages = _pages(kind, limits.cache_tokens) + limits.streams  # each stream's last page may be part full
                yield kind, Extent(limits.rows, 0, limits.rows + pages * PAGE, cache_type)
            case Ring():
                span = min(kind.window, limits.context)
                yield kind, Extent(limits.rows, span, limits.rows + limits.streams * span, cache_type)
            case Trail():
                span = kind.reach or max(limits.depth, 1)
                yield kind, Extent(notes, span, notes + limits.streams * span, torch.float32)
            case Slot():
                yield kind, Extent(0, 0, limits.streams, torch.float32)


class Store:
    def __init__(self, kinds: Sequence[Kind], limits: Limits, ops: Ops) -> None:
        self._ops = ops
        self._extents = {kind: extent for kind, extent in extents(kinds, limits, ops.cache_type) if kind.layers}
        self._data, self._tables, self._free_pages = {}, {}, {}
        self.pools: dict[tuple[Kind, int], Pool] = {}
        for kind, extent in self._extents.items():
            data = torch.empty(len(kind.layers), extent.entries, kind.width, dtype=extent.dtype, device=ops.device)
            pages = _pages(kind, limits.context) if isinstance(kind, Pages) else 1
            table = torch.zeros(limits.streams, pages, dtype=torch.int32, device=ops.device)
            self._data[kind], self._tables[kind] = data, table
            if isinstance(kind, Pages):
                self._free_pages[kind] = list(range(extent.base, extent.entries, PAGE))[::-1]
            for layer, entries in zip(kind.layers, data, strict=True):
                self.pools[kind, layer] = Pool(entries, extent.base, extent.span, table)
        self._free_slots = list(range(limits.streams))[::-1]
        self._free_tokens = limits.cache_tokens

        self._moved = {str(index): kind for index, kind in enumerate(self._extents) if not isinstance(kind, Slot)}
        sizes = {name: 1 + 2 * self._extents[kind].base for name, kind in self._moved.items()}
        self._moves = Staging(sizes, ops.device)
        _, self._replay_moves = ops.record(self._move)

    def has_room(self, tokens: int) -> bool:
        return bool(self._free_slots) and tokens <= self._free_tokens

    def open(self, tokens: int) -> Seat:
        """Reserve all that a stream can come to need, so that it never runs out on the way."""
        seat = Seat(self._free_slots.pop(), tokens)
        self._free_tokens -= tokens
        for kind, data in self._data.items():
            if isinstance(kind, Slot):
                data[:, seat.slot] = 0
            elif isinstance(kind, Pages):
                pages = seat.pages[kind] = [self._free_pages[kind].pop() for _ in range(_pages(kind, tokens))]
                self._tables[kind][seat.slot, : len(pages)] = torch.tensor(pages, dtype=torch.int32)
        return seat

    def close(self, seat: Seat) -> None:
        self._free_slots.append(seat.slot)
        self._free_tokens += seat.room
        for kind, pages in seat.pages.items():
            self._free_pages[kind] += reversed(pages)

    def commit(self, paths: Sequence[Kept]) -> None:
        """Copy each path out of the round's scratch entries. Whatever was not kept is simply left behind."""
        for name, kind in self._moved.items():
            pairs = [entry for kept in paths for pair in self._pairs(kind, kept) for entry in pair]
            self._moves.host[name][: 1 + len(pairs)] = [len(pairs) // 2, *pairs]
        self._moves.upload()
        self._replay_moves()
        for kept in paths:
            kept.seat.length += len(kept.rows)
            kept.seat.behind = kept.drafts

    def _move(self) -> None:
        for name, kind in self._moved.items():
            self._ops.move(self._data[kind], self._moves.device[name])

    def _pairs(self, kind: Pages | Ring | Trail, kept: Kept) -> Iterator[tuple[int, int]]:
        """The scratch entry, and the stream's own, of each kept row that this kind holds on to."""
        seat, count = kept.seat, len(kept.rows)
        if isinstance(kind, Pages):
            for index in range(-(seat.length + 1) % kind.stride, count, kind.stride):
                page, offset = divmod((seat.length + index) // kind.stride, PAGE)
                yield kept.rows[index], seat.pages[kind][page] + offset
            return
        extent = self._extents[kind]
        sources = kept.rows if isinstance(kind, Ring) else kept.notes
        wanted = kept.drafts if isinstance(kind, Trail) and kind.reach is None else extent.span
        for index in range(max(count - wanted, 0), count):
            yield sources[index], extent.base + seat.slot * extent.span + (seat.length + index) % extent.span


def _pages(kind: Pages, tokens: int) -> int:
    return -(-tokens // (kind.stride * PAGE))

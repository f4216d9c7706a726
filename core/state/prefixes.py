"""The prefix cache: the state of streams at chosen lengths, kept for later prompts that start the same way."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.state.kinds import Pages
from lanewise.core.state.store import Saved, Seat, Store

Tokens = NDArray[np.int32]
Seats = Mapping[Store, Seat]  # one stream's: in the target's store, then in its drafter's

MOST_PREFIXES = 256  # each request is compared with all


def shared_length(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    return int(differs.argmax()) if differs.any() else size


def needs_snapshot(stores: Collection[Store]) -> bool:
    """If so, state can be kept only at the length that it has, and resumed only at the length that it was kept at."""
    return any(store.snapshot_bytes for store in stores)


def close_seats(seats: Seats) -> None:
    for store, seat in seats.items():
        store.close(seat)


@dataclass(eq=False)
class Prefix:
    namespace: bytes  # of the requests that may resume from it
    tokens: Tokens
    saved: dict[Store, Saved]
    snapshots: Tensor | None  # a row of the cache's, which its saved seats point into
    worth: int = 0
    uses: int = 0


@dataclass(frozen=True)
class Match:
    """Where a prompt can start."""

    prefix: Prefix | None = None
    length: int = 0
    parting: int = 0  # the most that it has in common with any prefix, whether that can be resumed or not

    def has_room(self, stores: Sequence[Store], tokens: int) -> bool:
        starts = self._starts(stores)
        return all(store.has_room(tokens, starts.get(store)) for store in stores)

    def open(self, stores: Sequence[Store], tokens: int) -> Seats:
        """All seats hold their shared pages before any takes a new one, which may cost the prefix its place."""
        starts = self._starts(stores)
        seats = {store: store.open(tokens, starts.get(store)) for store in stores}
        for store, start in starts.items():
            store.copy_tail(seats[store], start)
        return seats

    def _starts(self, stores: Sequence[Store]) -> dict[Store, Saved]:
        return {store: self.prefix.saved[store].cut(self.length) for store in stores if self.prefix}


class Prefixes:
    """Pages are shared with the seats, and given up only when one of those needs them.

    The least worthy prefix goes first. A use makes a prefix worth its length more than the last one to go, so a long
    conversation outlasts many short requests, but not for ever.
    """

    def __init__(self, stores: Sequence[Store], snapshots: Sequence[Tensor]) -> None:
        """`snapshots` are rows of uint8 on the host, one for each prefix, in which all the stores' lie side by side."""
        self.on_keep: Callable[[Prefix], None] = lambda prefix: None  # also when it was there already
        self.on_drop: Callable[[Prefix], None] = lambda prefix: None  # before its memory is used again
        self._prefixes: list[Prefix] = []
        self._free_snapshots = list(snapshots)[::-1]
        self._offsets = dict(zip(stores, accumulate((s.snapshot_bytes for s in stores), initial=0), strict=False))
        self._floor = 0
        for store in stores:
            store.reclaim = self._reclaim

    def __len__(self) -> int:
        return len(self._prefixes)

    def find(self, namespace: bytes, prompt: Tokens, stores: Collection[Store]) -> Match:
        """The latest start that all these stores have. It leaves a token of the prompt, whose row gives logits."""
        best, longest, parting, exact = None, 0, 0, needs_snapshot(stores)
        for prefix in self._within(namespace):
            length = shared_length(prefix.tokens, prompt[:-1])
            parting = max(parting, length)
            usable = prefix.saved.keys() >= {*stores} and (length == len(prefix.tokens) or not exact)
            if usable and length > longest:
                best, longest = prefix, length
        return Match(best, longest, parting)

    def use(self, namespace: bytes, match: Match, prompt: Tokens, marks: Collection[int]) -> None:
        """A stream starts from this match. The prefixes at its marks count as used too, for its next turns' sake."""
        for prefix in self._within(namespace):
            if len(prefix.tokens) in marks and np.array_equal(prefix.tokens, prompt[: len(prefix.tokens)]):
                self._refresh(prefix)
        if match.prefix:
            match.prefix.uses += 1
            self._value(match.prefix, match.length)

    def keep(self, namespace: bytes, tokens: Tokens, seats: Seats, marks: Collection[int]) -> None:
        """Keep the seats' state after these tokens.

        Shorter prefixes of them become as worthy if they are at a mark, and worthless if they have served their turn.
        """
        exact, twin = needs_snapshot(seats), None
        for prefix in self._within(namespace):
            length, size = shared_length(prefix.tokens, tokens), len(prefix.tokens)
            if length == len(tokens) and prefix.saved.keys() >= seats.keys() and (length == size or not exact):
                twin = prefix
            elif length == size and size in marks:
                self._value(prefix, len(tokens))
            elif length == size and prefix.saved.keys() <= seats.keys() and prefix.uses < 2:
                prefix.worth = min(prefix.worth, self._floor)
        self._refresh(twin or self._add(namespace, tokens, seats))

    def clear(self) -> None:
        for prefix in list(self._prefixes):
            self._drop(prefix)

    def _within(self, namespace: bytes) -> list[Prefix]:
        return [prefix for prefix in self._prefixes if prefix.namespace == namespace]

    def _refresh(self, prefix: Prefix) -> None:
        self._value(prefix, len(prefix.tokens))
        self.on_keep(prefix)

    def _value(self, prefix: Prefix, tokens: int) -> None:
        prefix.worth = max(prefix.worth, self._floor + tokens)

    def _add(self, namespace: bytes, tokens: Tokens, seats: Seats) -> Prefix:
        if needs_snapshot(seats) and not self._free_snapshots:
            self._drop(self._least([prefix for prefix in self._prefixes if prefix.snapshots is not None]))
        if len(self._prefixes) == MOST_PREFIXES:
            self._drop(self._least(self._prefixes))
        prefix = Prefix(namespace, tokens, {}, self._free_snapshots.pop() if needs_snapshot(seats) else None)
        row = torch.empty(0, dtype=torch.uint8) if prefix.snapshots is None else prefix.snapshots
        for store, seat in seats.items():
            saved = store.save(seat, row[self._offsets[store] :][: store.snapshot_bytes])
            prefix.saved[store] = saved.cut(len(tokens))
            store.hold(prefix.saved[store])
        self._prefixes.append(prefix)
        return prefix

    def _reclaim(self, store: Store, kind: Pages, tokens: int) -> None:
        """Letting go of a prefix helps only if no seat and no longer prefix runs through its last page."""
        held = {prefix: prefix.saved[store].pages[kind] for prefix in self._prefixes if store in prefix.saved}
        lasts = {prefix: pages[-1] for prefix, pages in held.items() if pages}
        endings, book = Counter(lasts.values()), store.books[kind]
        prefix = self._least([prefix for prefix, page in lasts.items() if endings[page] == book.holders(page)])
        if prefix.snapshots is None and len(prefix.tokens) > tokens:
            self._shorten(prefix, len(prefix.tokens) - tokens)
        else:
            self._drop(prefix)

    def _least(self, prefixes: Sequence[Prefix]) -> Prefix:
        prefix = min(prefixes, key=lambda prefix: prefix.worth)
        self._floor = max(self._floor, prefix.worth)
        return prefix

    def _shorten(self, prefix: Prefix, length: int) -> None:
        self.on_drop(prefix)
        prefix.tokens = prefix.tokens[:length]
        for store, saved in prefix.saved.items():
            prefix.saved[store] = saved.cut(length)
            store.hold(prefix.saved[store])
            store.release(saved)

    def _drop(self, prefix: Prefix) -> None:
        self.on_drop(prefix)
        self._prefixes.remove(prefix)
        for store, saved in prefix.saved.items():
            store.release(saved)
        if prefix.snapshots is not None:
            self._free_snapshots.append(prefix.snapshots)

"""Requests that wait for a stream, and where in its prompt each one starts."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

import numpy as np

from lanewise.core.lanes.guide import Guide
from lanewise.core.lanes.request import Request
from lanewise.core.lanes.stream import Stream
from lanewise.core.shortage import Shortage, allocating
from lanewise.core.state.archive import Fetched
from lanewise.core.state.cache import Cache
from lanewise.core.state.kinds import PAGE
from lanewise.core.state.prefixes import Match, Seats, close_seats, needs_snapshot, shared_length
from lanewise.core.state.store import Store

_PAUSE_S = 0.005
HEADROOM = 256  # tokens that a stream reserves ahead of those that it has


@dataclass(eq=False)
class Ticket:
    stream_id: int
    request: Request
    stores: Sequence[Store]  # the target's, then any drafter's
    limit: int  # the most tokens that its stream can come to hold
    cache: Cache | None  # None if the request goes without
    guide: Future[Guide] | None = None  # if it has a grammar, which is compiled on another thread
    paused: Stream | None = None  # that goes on from where it was
    marks: set[int] = field(default_factory=set)  # the lengths to keep prefixes at
    leaders: dict[Stream, int] = field(default_factory=dict)  # that it has waited for, each up to a length
    fetching: Future[Fetched | None] | None = None
    fetches: bool = True  # until a prefix from disk finds no memory to pass through

    def __post_init__(self) -> None:
        tokens = self.paused.tokens if self.paused else [*self.request.prompt, *self.request.given]
        self.prompt = np.array(tokens, np.int32)  # all that is to be read
        self.room = min(len(tokens) + HEADROOM, self.limit)  # to reserve at first

    @property
    def compiling(self) -> bool:
        return self.guide is not None and not self.guide.done()


class Admission:
    """First come, first served: a long request is not starved by short ones that would fit sooner."""

    def __init__(self) -> None:
        self._tickets: dict[int, Ticket] = {}
        self._stalled: tuple[Ticket, int] | None = None  # found no room beside so many streams

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, ticket: Ticket) -> None:
        self._tickets[ticket.stream_id] = ticket

    def put_back(self, tickets: Sequence[Ticket]) -> None:
        self._tickets = {ticket.stream_id: ticket for ticket in tickets} | self._tickets
        self._stalled = None

    def drop(self, stream_id: int) -> None:
        if (ticket := self._tickets.pop(stream_id, None)) and ticket.guide:
            ticket.guide.cancel()

    def forget_drafters(self) -> None:
        for ticket in self._tickets.values():
            ticket.stores, ticket.fetching = ticket.stores[:1], None

    def pause(self) -> None:
        """With no round to run, wait a moment for a grammar, and leave the interpreter to the thread that has it."""
        if guides := [ticket.guide for ticket in self._tickets.values() if ticket.guide and ticket.compiling]:
            wait(guides, _PAUSE_S, FIRST_COMPLETED)

    def admit(self, streams: Collection[Stream]) -> Iterator[tuple[Ticket, Seats]]:
        """The caller adds a stream to the others for each of these, before it takes the next."""
        for ticket in list(self._tickets.values()):
            if not ticket.stores[0].has_room(0) or self._stalled == (ticket, len(streams)):
                return
            if ticket.compiling:
                continue
            if any(leader in streams and leader.seat.length < mark for leader, mark in ticket.leaders.items()):
                continue
            namespace = ticket.request.namespace
            match = ticket.cache.prefixes.find(namespace, ticket.prompt, ticket.stores) if ticket.cache else Match()
            if ticket.cache and _follow(ticket, match, streams):
                continue
            if not match.has_room(ticket.stores, ticket.room):
                self._stalled = ticket, len(streams)
                return
            if (seats := _open(ticket, match)) is None:
                return
            self._stalled = None
            yield self._tickets.pop(ticket.stream_id), seats


def _follow(ticket: Ticket, match: Match, streams: Collection[Stream]) -> bool:
    """If a stream is about to compute more of this prompt than the cache has, have it keep that, and wait for it."""
    for leader in streams:
        if leader.request.namespace != ticket.request.namespace:
            continue
        if leader in ticket.leaders or not leader.marks or leader.decoding or leader.seats.keys() < {*ticket.stores}:
            continue
        shared = shared_length(ticket.prompt[:-1], leader.prompt[:-1])
        mark = shared if leader.halts else max(shared, leader.seat.length + 1)
        if shared >= match.length + PAGE and leader.seat.length < mark < len(leader.prompt):
            leader.marks.add(mark)
            ticket.leaders[leader] = mark
            return True
    return False


def _open(ticket: Ticket, match: Match) -> Seats | None:
    """None while a longer prefix than the match is being read from disk."""
    cache, stores, namespace = ticket.cache, ticket.stores, ticket.request.namespace
    if cache is None:
        return match.open(stores, ticket.room)
    if ticket.fetching and not ticket.fetching.done():
        return None
    fetched = ticket.fetching.result() if ticket.fetching else None
    if not fetched and ticket.fetches and cache.archive and Match().has_room(stores, ticket.room):
        ticket.fetching = cache.archive.fetch(namespace, ticket.prompt, stores, match.length)
        if ticket.fetching:
            return None

    last = len(ticket.prompt) - 1
    ticket.marks = {mark for mark in ticket.request.marks if mark <= last and needs_snapshot(stores)} or {last}
    if fetched and fetched.length > match.length and Match().has_room(stores, ticket.room):
        if seats := _filled(ticket, fetched):
            cache.prefixes.keep(namespace, ticket.prompt[: fetched.length], seats, ticket.marks)
        return seats
    if needs_snapshot(stores) and match.parting >= match.length + PAGE:  # others may well part here too
        ticket.marks.add(match.parting)
    cache.prefixes.use(namespace, match, ticket.prompt, ticket.marks)
    return match.open(stores, ticket.room)


def _filled(ticket: Ticket, fetched: Fetched) -> Seats | None:
    """None if memory ran out. The ticket then tries again without the disk, as its match may have been reclaimed."""
    seats = Match().open(ticket.stores, ticket.room)
    try:
        with allocating():
            fetched.fill(seats)
    except Shortage:
        ticket.fetching, ticket.fetches = None, False
        close_seats(seats)
        return None
    return seats

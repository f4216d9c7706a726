"""Requests that wait for a stream, and where in its prompt each one starts."""

import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from lanewise.core.errors import OutOfMemory, allocating
from lanewise.core.lanes.guide import Guide
from lanewise.core.lanes.stream import Stream
from lanewise.core.memory.disk_cache import Fetched
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.prefixes import Allocations, Match, close_allocations, needs_snapshot, shared_length
from lanewise.core.messages.request import Request
from lanewise.core.state.kinds import PAGE

_PAUSE_S = 0.005
HEADROOM = 256  # tokens that a stream reserves ahead of those that it has


@dataclass(eq=False)
class WaitingRequest:
    """A request in the queue, or a paused stream."""

    stream_id: int
    request: Request
    pools: Sequence[StatePool]  # the target's, then any drafter's
    limit: int  # the most tokens that its stream can come to hold
    cache: PrefixCache | None  # None if the request goes without
    guide: Future[Guide] | None = None  # if it has a grammar, which is compiled on another thread
    paused: Stream | None = None  # that goes on from where it was
    checkpoints: set[int] = field(default_factory=set)  # the lengths to keep prefixes at
    leaders: dict[Stream, int] = field(default_factory=dict)  # that it has waited for, each up to a length
    fetching: Future[Fetched | None] | None = None
    fetches: bool = True  # until a prefix from disk finds no memory to pass through
    since: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        tokens = self.paused.tokens if self.paused else [*self.request.prompt, *self.request.given]
        self.prompt = self.request.keyed(tokens)  # all that is to be read
        unscored = self.paused.unscored if self.paused else self.request.score_from or len(self.request.prompt)
        # The cache may give all of these but the last, whose row is the first that needs logits.
        self.resumable = self.prompt[:unscored] if unscored < len(self.request.prompt) else self.prompt
        self.reserved_tokens = min(len(tokens) + HEADROOM, self.limit)  # to reserve at first

    @property
    def compiling(self) -> bool:
        return self.guide is not None and not self.guide.done()


class Admission:
    """The queue of waiting requests. It is first come, first served, so short requests cannot starve a long one."""

    def __init__(self) -> None:
        self._queue: dict[int, WaitingRequest] = {}
        self._stalled: tuple[WaitingRequest, int] | None = None  # found no room beside so many streams

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, waiting: WaitingRequest) -> None:
        self._queue[waiting.stream_id] = waiting

    def put_back(self, first: Sequence[WaitingRequest]) -> None:
        self._queue = {waiting.stream_id: waiting for waiting in first} | self._queue
        self._stalled = None

    def drop(self, stream_id: int) -> None:
        if (waiting := self._queue.pop(stream_id, None)) and waiting.guide:
            waiting.guide.cancel()

    def forget_drafters(self) -> None:
        for waiting in self._queue.values():
            waiting.pools, waiting.fetching = waiting.pools[:1], None

    def wait(self) -> None:
        """With no round to run, wait a moment for a grammar, and leave the interpreter to the thread that has it."""
        if guides := [waiting.guide for waiting in self._queue.values() if waiting.guide and waiting.compiling]:
            wait(guides, _PAUSE_S, FIRST_COMPLETED)

    def admit(self, streams: Collection[Stream]) -> Iterator[tuple[WaitingRequest, Allocations]]:
        """Yield each request that can start now, with its state. The caller adds its stream before the next."""
        for waiting in list(self._queue.values()):
            if not waiting.pools[0].has_room(0) or self._stalled == (waiting, len(streams)):
                return
            if waiting.compiling:
                continue
            if any(
                leader in streams and leader.allocation.length < checkpoint
                for leader, checkpoint in waiting.leaders.items()
            ):
                continue
            namespace = waiting.request.namespace
            match = waiting.cache.find(namespace, waiting.resumable, waiting.pools) if waiting.cache else Match()
            if waiting.cache and _follow(waiting, match, streams):
                continue
            if not match.has_room(waiting.pools, waiting.reserved_tokens):
                self._stalled = waiting, len(streams)
                return
            if (allocations := _open(waiting, match)) is None:
                return
            self._stalled = None
            yield self._queue.pop(waiting.stream_id), allocations


def _follow(waiting: WaitingRequest, match: Match, streams: Collection[Stream]) -> bool:
    """If a stream is about to compute more of this prompt than the cache has, have it keep that, and wait for it.

    That is worth a wait for a page of tokens, or for the choices of one prompt however short it is.
    """
    for leader in streams:
        if leader.request.namespace != waiting.request.namespace:
            continue
        if (
            leader in waiting.leaders
            or not leader.checkpoints
            or leader.decoding
            or leader.allocations.keys() < {*waiting.pools}
        ):
            continue
        shared = shared_length(waiting.resumable[:-1], leader.prompt[:-1])
        gain = 1 if waiting.request.prompt == leader.request.prompt else PAGE
        checkpoint = shared if leader.halts else max(shared, leader.allocation.length + 1)
        if shared >= match.length + gain and leader.allocation.length < checkpoint < len(leader.prompt):
            leader.checkpoints.add(checkpoint)
            waiting.leaders[leader] = checkpoint
            return True
    return False


def _open(waiting: WaitingRequest, match: Match) -> Allocations | None:
    """Allocate state for a request, from its best cached prefix.

    None while a longer prefix than the match is being read from disk.
    """
    cache, pools, namespace = waiting.cache, waiting.pools, waiting.request.namespace
    if cache is None:
        return match.open(pools, waiting.reserved_tokens)
    if waiting.fetching and not waiting.fetching.done():
        return None
    fetched = waiting.fetching.result() if waiting.fetching else None
    if not fetched and waiting.fetches and cache.disk and Match().has_room(pools, waiting.reserved_tokens):
        waiting.fetching = cache.disk.fetch(namespace, waiting.resumable, pools, match.length)
        if waiting.fetching:
            return None

    last = len(waiting.prompt) - 1
    waiting.checkpoints = {
        checkpoint for checkpoint in waiting.request.checkpoints if checkpoint <= last and needs_snapshot(pools)
    } or {last}
    if fetched and fetched.length > match.length and Match().has_room(pools, waiting.reserved_tokens):
        if allocations := _filled(waiting, fetched):
            cache.keep(namespace, waiting.prompt[: fetched.length], allocations, waiting.checkpoints)
        return allocations
    if needs_snapshot(pools) and match.parting >= match.length + PAGE:  # others may well part here too
        waiting.checkpoints.add(match.parting)
    cache.use(namespace, match, waiting.prompt, waiting.checkpoints)
    return match.open(pools, waiting.reserved_tokens)


def _filled(waiting: WaitingRequest, fetched: Fetched) -> Allocations | None:
    """Allocate state for a request, from a prefix that was read from disk.

    None if memory ran out. The request then tries again without the disk, as its match may have been reclaimed.
    """
    allocations = Match().open(waiting.pools, waiting.reserved_tokens)
    try:
        with allocating():
            fetched.fill(allocations)
    except OutOfMemory:
        waiting.fetching, waiting.fetches = None, False
        close_allocations(allocations)
        return None
    return allocations

"""The round loop. Every token of every request comes from `Lanes.advance`."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from lanewise.core.compression.scorer import Scorer
from lanewise.core.lanes.admission import HEADROOM, Admission, Ticket
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.guide import Guide
from lanewise.core.lanes.planner import Planner
from lanewise.core.lanes.pulse import CacheUse, Pulse, Totals
from lanewise.core.lanes.request import Request, Update
from lanewise.core.lanes.runner import Outcome, Runner
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.summary import Summary
from lanewise.core.lanes.window import Window
from lanewise.core.shortage import Shortage, allocating
from lanewise.core.state.cache import Cache
from lanewise.core.state.prefixes import close_seats
from lanewise.core.state.store import Kept
from lanewise.core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Observer = Callable[[Stream, Window, Outcome], None]


class Lanes:
    """For one thread. Requests join and leave between rounds."""

    def __init__(
        self,
        runner: Runner,
        planner: Planner,
        tokenizer: Tokenizer | None,
        summary: Summary,
        cache: Cache | None = None,
    ) -> None:
        self.runner, self.planner, self.tokenizer, self.summary, self.cache = runner, planner, tokenizer, summary, cache
        self.observer: Observer | None = None  # sees every window's logits, before its stream moves on
        self.serving = False  # if not, a drafter's failure or a round's shortage is raised, and not outlived
        self.scorer: Scorer | None = None  # if prompts are compressed
        self._archive = cache.archive if cache else None
        self._admission = Admission()
        self._compilers = ThreadPoolExecutor(4, "lanewise grammars")  # several, so that a large one holds up no other
        self._streams: dict[int, Stream] = {}
        self._totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._admission or self._streams or self._rating or (self._archive and self._archive.busy))

    @property
    def _rating(self) -> int:
        return self.scorer.waiting if self.scorer else 0

    def submit(self, stream_id: int, request: Request) -> None:
        """Queue a request that has passed its `check`."""
        if request.rate and self.scorer:
            self.scorer.add(stream_id, request.prompt)
        else:
            self._admission.add(self._ticket(stream_id, request))

    def cancel(self, stream_id: int) -> None:
        """What the stream has computed stays in the cache."""
        self._admission.drop(stream_id)
        if self.scorer:
            self.scorer.drop(stream_id)
        if stream := self._streams.get(stream_id):
            self._keep(stream, stream.seat.length)
            self._close(stream)

    def pause(self, stream_id: int) -> None:
        """Put a running stream first in line. It resumes from what the cache still has, and computes the rest."""
        stream = self._streams[stream_id]
        self._keep(stream, stream.seat.length)
        self._requeue([stream])

    def advance(self) -> list[Update]:
        """Run one round: a token or more for every decoding stream, for one pass over the weights."""
        ratings = self.scorer.advance() if self.scorer else []
        self._reserve()
        refusals = self._admit()
        try:
            windows = self.planner.plan(list(self._streams.values()))
        except Exception as error:
            self._stop_drafting(error)
            windows = self.planner.plan(list(self._streams.values()))
        updates = self._run(windows) if windows else []
        if not windows:
            self._admission.pause()
        if self._archive:
            self._archive.step()
            if not windows:
                self._archive.pause()
        return ratings + refusals + updates

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        for stream_id in list(self._streams):
            self.cancel(stream_id)
        if self._archive:
            self._archive.close()

    def pulse(self) -> Pulse:
        held = max((book.held_tokens for book in self.runner.store.books.values()), default=0)
        prefixes = len(self.cache.prefixes) if self.cache else 0
        use = CacheUse(
            min(held, self.summary.cache_tokens), prefixes, self._archive.shelf.nbytes if self._archive else 0
        )
        lanes = tuple(stream.lane for stream in self._streams.values())
        costs = self.planner.costs.table() if self.summary.costs else None
        return Pulse(lanes, len(self._admission) + self._rating, replace(self._totals), use, costs)

    def _ticket(self, stream_id: int, request: Request, paused: Stream | None = None) -> Ticket:
        stores = [self.runner.store, *(drafter.store for drafter in self._drafters_of(request) if drafter.store)]
        cache = self.cache if request.cache and not request.score else None
        guide = self._compilers.submit(Guide, request, self.tokenizer) if request.grammar and not paused else None
        return Ticket(stream_id, request, stores, request.room(self.summary.context), cache, guide, paused)

    def _reserve(self) -> None:
        """Give each stream room for this round's longest path. Where the cache has none, the newest streams pause.

        One stream alone always fits, so the oldest runs to its end. Scoring holds all its room from the start, and is
        never paused, as it would send its logits twice.
        """
        for stream in list(self._streams.values()):
            needed = len(stream.tokens) + self.runner.limits.depth + 1
            if needed <= stream.seat.room or stream.id not in self._streams or stream.reserve(needed + HEADROOM):
                continue
            while stream.id in self._streams and not stream.reserve(needed):
                self.pause(next(other.id for other in reversed(self._streams.values()) if not other.request.score))

    def _requeue(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            self._close(stream)
        self._admission.put_back([self._ticket(stream.id, stream.request, stream) for stream in streams])

    def _admit(self) -> list[Update]:
        """Returns the errors of those that could not start."""
        refusals = []
        for ticket, seats in self._admission.admit(self._streams.values()):
            request = ticket.request
            if ticket.guide and (error := ticket.guide.exception()):
                refusals.append(Update(ticket.stream_id, error=f"the grammar could not be compiled: {error!r}"))
                close_seats(seats)
                continue
            stream = self._streams[ticket.stream_id] = ticket.paused or self._new_stream(ticket)
            stream.start(seats, ticket.marks)
            self.runner.sampler.open(stream.seat.slot, request.sampling, request.prompt)
            self.runner.sampler.count(stream.seat.slot, stream.tokens[len(request.prompt) :])
            self._tell_drafters(stream, lambda drafter, stream: drafter.open(stream))
            if not ticket.paused:
                self._totals.prompt_tokens += len(request.prompt)
                self._totals.cached_tokens += stream.lane.cached_tokens
        return refusals

    def _new_stream(self, ticket: Ticket) -> Stream:
        guide = ticket.guide.result() if ticket.guide else Guide(ticket.request, self.tokenizer)
        return Stream(ticket.stream_id, ticket.request, ticket.limit, guide, self.tokenizer)

    def _run(self, windows: Mapping[Stream, Window]) -> list[Update]:
        try:
            with allocating():
                outcomes = self.runner.run(list(windows.values()), self.planner.learn)
        except Shortage as shortage:
            if not self.serving:
                raise
            return self._shed(windows, shortage)
        updates, last_rows = {}, {}
        for (stream, window), outcome in zip(windows.items(), outcomes, strict=True):
            if self.observer:
                self.observer(stream, window, outcome)
            updates[stream], last_rows[window] = stream.take(window, outcome)
            self.runner.sampler.count(stream.seat.slot, updates[stream].tokens)
        paths = dict(zip(windows, self.runner.commit(last_rows), strict=True))

        drafting = {stream: kept for stream, kept in paths.items() if stream.drafting}
        try:
            for drafter in self.planner.drafters:
                drafter.absorb(drafting, outcomes[0].forward.taps)
        except Exception as error:
            self._stop_drafting(error)
        self.planner.finish(windows)
        self._count(windows.values(), paths.values(), updates.values())

        for stream, update in updates.items():
            self._settle(stream, update, windows[stream])
        return [update for update in updates.values() if update.has_news]

    def _shed(self, windows: Mapping[Stream, Window], shortage: Shortage) -> list[Update]:
        """Fail the newest stream with most rows, and any that scores, which would send its logits twice.

        The others' slots may be torn, so they read their tokens again, first in line.
        """
        logger.error("A round ran out of memory, and its widest request failed: %s", shortage.__cause__)
        widest = max(reversed([*windows]), key=lambda stream: len(windows[stream].tokens))
        failed = [stream for stream in windows if stream is widest or stream.request.score]
        for stream in failed:
            self._close(stream)
        self._requeue([stream for stream in windows if stream not in failed])
        return [Update(stream.id, error=str(shortage)) for stream in failed]

    def _count(self, windows: Collection[Window], paths: Collection[Kept], updates: Collection[Update]) -> None:
        totals = self._totals
        totals.rounds += 1
        totals.rows += sum(len(window.tokens) for window in windows)
        totals.drafted += sum(len(window.draft_parents) for window in windows)
        totals.accepted += sum(kept.drafts for kept in paths)
        totals.reply_tokens += sum(len(update.tokens) for update in updates)

    def _settle(self, stream: Stream, update: Update, window: Window) -> None:
        """Keep a prefix at each mark that the round has reached, and close a stream that has ended."""
        if update.error:
            self._close(stream)
            return
        for mark in sorted(stream.marks):
            if stream.seat.length - window.certain < mark <= stream.seat.length:
                self._keep(stream, mark)
        if update.finish:
            self.cancel(stream.id)

    def _keep(self, stream: Stream, length: int) -> None:
        """A drafter may need the token after the last that it commits, so one must be pending."""
        if self.cache and stream.marks and stream.resumed < length < len(stream.tokens):
            self._tell_drafters(stream, lambda drafter, stream: drafter.catch_up({stream: length}))
            tokens = np.array(stream.tokens[:length], np.int32)
            self.cache.prefixes.keep(stream.request.namespace, tokens, stream.seats, stream.marks)

    def _close(self, stream: Stream) -> None:
        del self._streams[stream.id]
        self._tell_drafters(stream, lambda drafter, stream: drafter.close(stream))
        close_seats(stream.seats)

    def _tell_drafters(self, stream: Stream, tell: Callable[[Drafter, Stream], None]) -> None:
        try:
            for drafter in self._drafters_of(stream.request):
                tell(drafter, stream)
        except Exception as error:
            self._stop_drafting(error)

    def _stop_drafting(self, error: Exception) -> None:
        """Drafters never decide a bit, so replies go on without them. Their state may be torn, so it is not kept."""
        if not (self.serving and self.planner.drafters):
            raise error
        logger.error("Drafting failed, and is off until a restart. Replies are the same, but slower", exc_info=error)
        self.planner.drafters = ()
        self._admission.forget_drafters()
        for stream in self._streams.values():
            for store, seat in stream.seats.items():
                if seat is not stream.seat:
                    store.close(seat)
            stream.seats = {self.runner.store: stream.seat}

    def _drafters_of(self, request: Request) -> Sequence[Drafter]:
        return self.planner.drafters if request.drafting else ()

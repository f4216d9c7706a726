"""The round loop. Every token of every request comes from `Lanes.advance`."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from torch import Tensor

from lanewise.core.errors import OutOfMemory, allocating
from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.admission import HEADROOM, Admission, WaitingRequest
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.encoder import Encoder
from lanewise.core.lanes.guide import Guide
from lanewise.core.lanes.runner import Outcome, Runner
from lanewise.core.lanes.scheduler import Scheduler
from lanewise.core.lanes.starter import Starter
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import AcceptedPath
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.prefixes import close_allocations
from lanewise.core.messages.request import Request, Update
from lanewise.core.messages.stats import CacheUse, Stats, Totals
from lanewise.core.messages.summary import Summary
from lanewise.core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Observer = Callable[[Stream, Window, Outcome], None]
WriteWeights = Callable[[Mapping[str, Tensor]], None]


class Lanes:
    """Runs rounds of rows across streams, on one thread. Requests join and leave between rounds.

    A loop that is `serving` outlives a drafter's failure and a round that runs out of memory. Any other raises.
    """

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        tokenizer: Tokenizer | None,
        summary: Summary,
        cache: PrefixCache | None = None,
        serving: bool = False,
        write_weights: WriteWeights | None = None,
    ) -> None:
        self.runner, self.scheduler, self.tokenizer, self.summary = runner, scheduler, tokenizer, summary
        self.cache, self._disk, self._serving = cache, cache.disk if cache else None, serving
        self._admission, self._write_weights = Admission(), write_weights
        self._compilers = ThreadPoolExecutor(4, "lanewise grammars")  # several, so that a large one holds up no other
        self._encoder = Encoder(runner.tower, runner.limits, bool(cache)) if runner.tower else None
        self._streams: dict[int, Stream] = {}
        self._starter, self._totals = Starter(runner), Totals()
        self._garbage: Download | None = None  # the last round's, which is freed while the device is busy

    def advance(self, observer: Observer | None = None) -> list[Update]:
        """Run one round: a token or more for every decoding stream, for one pass over the weights.

        `observer` sees every window's logits, before its stream moves on.
        """
        self._reserve()
        refusals = self._admit() + self._encode()
        if not (windows := self._plan()):
            self._idle()
            return refusals
        try:
            with allocating():
                started = None
                if trees := self.scheduler.device_trees:
                    started = self._starter.start(list(windows.values()), trees)
                    windows = self.scheduler.chosen(list(windows))
                round_ = self.runner.run(list(windows.values()), partial(self._meanwhile, windows), started)
        except OutOfMemory as error:
            return refusals + self._shed(windows, error)

        updates, last_rows = {}, {}
        for (stream, window), outcome in zip(windows.items(), round_.outcomes, strict=True):
            if observer:
                observer(stream, window, outcome)
            updates[stream], last_rows[window] = stream.take(window, outcome)
            self.runner.sampler.count(stream.allocation.slot, updates[stream].tokens)
        paths = dict(zip(windows, self.runner.commit(round_, last_rows), strict=True))

        self._absorb(paths, round_.taps)
        self.scheduler.finish(windows)
        self._count(windows.values(), paths.values(), updates.values())
        for stream, update in updates.items():
            self._settle(stream, update, windows[stream])
        if self._disk:
            self._disk.step()
        self._garbage = round_.download
        return refusals + [update for update in updates.values() if update.has_news]

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""
        return bool(self._admission or self._streams or (self._disk and self._disk.busy))

    def submit(self, stream_id: int, request: Request) -> None:
        """Queue a request that has passed its `check`."""
        self._admission.add(self._waiting(stream_id, request))

    def cancel(self, stream_id: int) -> None:
        """End a stream, or take its request from the queue. What it has computed stays in the cache."""
        self._admission.drop(stream_id)
        if stream := self._streams.get(stream_id):
            self._keep(stream, stream.allocation.length)
            self._close(stream)

    def pause(self, stream_id: int) -> None:
        """Put a running stream first in line. It resumes from what the cache still has, and computes the rest."""
        stream = self._streams[stream_id]
        self._keep(stream, stream.allocation.length)
        self._requeue([stream])
        self._totals.pauses += 1

    def update_weights(self, tensors: Mapping[str, Tensor]) -> list[Update]:
        """Take new weights, and drop all state that the old ones gave. Returns the errors of streams that this ends.

        Streams read their tokens again, first in line; but one that sends logits would send them twice.
        """
        assert self._write_weights
        self._write_weights(tensors)
        if self.cache:
            self.cache.clear()
        if self._encoder:
            self._encoder.clear()
        failed = [stream for stream in self._streams.values() if stream.request.logits]
        errors = self._restart(list(self._streams.values()), failed, "the weights were updated during this call")
        try:
            for drafter in self.scheduler.drafters:
                drafter.refresh_weights()
        except Exception as error:
            self._stop_drafting(error)
        return errors

    def close(self) -> None:
        """Cancel all streams, and finish writing prefixes to disk."""
        self._compilers.shutdown(wait=False, cancel_futures=True)
        if self._encoder:
            self._encoder.close()
        for stream_id in list(self._streams):
            self.cancel(stream_id)
        if self._disk:
            self._disk.close()

    def stats(self) -> Stats:
        """The loop's load at this moment, and its totals."""
        held = max((allocator.held_tokens for allocator in self.runner.pool.allocators.values()), default=0)
        prefixes, on_disk = self.cache.count if self.cache else 0, self._disk.file_store.nbytes if self._disk else 0
        on_host, evictions = (self.cache.offload.nbytes, self.cache.evictions) if self.cache else (0, 0)
        use = CacheUse(min(held, self.summary.cache_tokens), prefixes, on_disk, on_host)
        lanes = tuple(stream.lane for stream in self._streams.values())
        costs = self.scheduler.costs.table() if self.summary.costs else None
        return Stats(lanes, len(self._admission), replace(self._totals, evictions=evictions), use, costs)

    def _waiting(self, stream_id: int, request: Request, paused: Stream | None = None) -> WaitingRequest:
        pools = [self.runner.pool, *(drafter.pool for drafter in self._drafters_of(request) if drafter.pool)]
        cache = self.cache if request.cache and not request.logits else None
        guide = self._compilers.submit(Guide, request, self.tokenizer) if request.grammar and not paused else None
        return WaitingRequest(stream_id, request, pools, request.max_length(self.summary.context), cache, guide, paused)

    def _reserve(self) -> None:
        """Reserve tokens for each stream's longest path. Where the cache has none, the newest streams pause.

        One stream alone always fits, so the oldest runs to its end. A request for logits holds all its room from the
        start, and is never paused, as it would send them twice.
        """
        for stream in list(self._streams.values()):
            needed = len(stream.tokens) + self.runner.limits.depth + 1
            if (
                needed <= stream.allocation.reserved_tokens
                or stream.id not in self._streams
                or stream.reserve(needed + HEADROOM)
            ):
                continue
            while stream.id in self._streams and not stream.reserve(needed):
                self.pause(next(other.id for other in reversed(self._streams.values()) if not other.request.logits))

    def _requeue(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            self._close(stream)
        self._admission.put_back([self._waiting(stream.id, stream.request, stream) for stream in streams])

    def _admit(self) -> list[Update]:
        """Start the waiting requests that fit. Returns the errors of those that could not start."""
        refusals = []
        for waiting, allocations in self._admission.admit(self._streams.values()):
            request = waiting.request
            if waiting.guide and (error := waiting.guide.exception()):
                refusals.append(Update(waiting.stream_id, error=f"the grammar could not be compiled: {error!r}"))
                close_allocations(allocations)
                continue
            stream = self._streams[waiting.stream_id] = waiting.paused or self._new_stream(waiting)
            stream.start(allocations, waiting.checkpoints)
            self.runner.sampler.open(stream.allocation.slot, request.sampling, request.prompt)
            self.runner.sampler.count(stream.allocation.slot, stream.tokens[len(request.prompt) :])
            self._tell_drafters(stream, lambda drafter, stream: drafter.open(stream))
            if not request.expected:
                self._totals.waiting_seconds += time.monotonic() - waiting.since
            if not (waiting.paused or request.expected):
                self._totals.streams_started += 1
                self._totals.prompt_tokens += len(request.prompt)
                self._totals.cached_tokens += stream.lane.cached_tokens
        return refusals

    def _encode(self) -> list[Update]:
        """Give the tower its turn. Returns the errors of the streams whose images it failed on."""
        failed = self._encoder.advance(self._streams.values()) if self._encoder else {}
        for stream in failed:
            self._close(stream)
        return [Update(stream.id, error=cause) for stream, cause in failed.items()]

    def _new_stream(self, waiting: WaitingRequest) -> Stream:
        guide = waiting.guide.result() if waiting.guide else Guide(waiting.request, self.tokenizer)
        stream = Stream(waiting.stream_id, waiting.request, waiting.limit, guide, self.tokenizer, self.summary.images)
        self.scheduler.open(stream)
        return stream

    def _plan(self) -> dict[Stream, Window]:
        try:
            return self.scheduler.plan(list(self._streams.values()))
        except Exception as error:
            self._stop_drafting(error)
            return self.scheduler.plan(list(self._streams.values()))

    def _idle(self) -> None:
        """With no round to run, leave a moment to the threads that compile grammars and move files."""
        self._admission.wait()
        if self._disk:
            self._disk.step()
            self._disk.wait()

    def _meanwhile(self, windows: Mapping[Stream, Window], taps: Mapping[int, Tensor], draws: Tensor) -> None:
        """Work that is best done while the device is busy."""
        if any(stream.drafting for stream in windows):
            try:
                for drafter in self.scheduler.drafters:
                    drafter.stage_taps(taps, windows)
                    if drafter.costly and self.scheduler.may_draft_ahead(windows):
                        drafter.draft_ahead(draws)
            except Exception as error:
                self._stop_drafting(error)
        self.scheduler.learn()
        self._garbage = None

    def _absorb(self, paths: Mapping[Stream, AcceptedPath], taps: Mapping[int, Tensor]) -> None:
        """Tell the drafters what the round accepted."""
        drafting = {stream: path for stream, path in paths.items() if stream.drafting}
        try:
            for drafter in self.scheduler.drafters:
                drafter.absorb(drafting, taps)
        except Exception as error:
            self._stop_drafting(error)

    def _shed(self, windows: Mapping[Stream, Window], error: OutOfMemory) -> list[Update]:
        """Fail the newest stream with most rows, and any that sends logits, which it would send twice.

        The others' slots may be torn, so they read their tokens again, first in line.
        """
        if not self._serving:
            raise error
        logger.error("A round ran out of memory, and its widest request failed: %s", error.__cause__)
        widest = max(reversed([*windows]), key=lambda stream: len(windows[stream].tokens))
        failed = [stream for stream in windows if stream is widest or stream.request.logits]
        return self._restart(windows, failed, str(error))

    def _restart(self, streams: Collection[Stream], failed: Collection[Stream], cause: str) -> list[Update]:
        """Give up the state of these streams. Those that have not failed wait first in line."""
        for stream in failed:
            self._close(stream)
        self._requeue([stream for stream in streams if stream not in failed])
        return [Update(stream.id, error=cause) for stream in failed]

    def _count(self, windows: Collection[Window], paths: Collection[AcceptedPath], updates: Collection[Update]) -> None:
        totals = self._totals
        totals.rounds += 1
        totals.rows += sum(len(window.tokens) for window in windows)
        totals.drafted += sum(len(window.draft_parents) for window in windows)
        totals.accepted += sum(kept.drafts for kept in paths)
        totals.reply_tokens += sum(len(update.tokens) for update in updates)

    def _settle(self, stream: Stream, update: Update, window: Window) -> None:
        """Keep a prefix at each checkpoint that the round has reached, and close a stream that has ended."""
        if update.error:
            self._close(stream)
            return
        for checkpoint in sorted(stream.checkpoints):
            if stream.allocation.length - window.certain < checkpoint <= stream.allocation.length:
                self._keep(stream, checkpoint)
        if update.finish:
            self.cancel(stream.id)

    def _keep(self, stream: Stream, length: int) -> None:
        """Cache a stream's first tokens. One must be pending after them, as a drafter may need it."""
        if self.cache and stream.checkpoints and stream.resumed < length < len(stream.tokens):
            self._tell_drafters(stream, lambda drafter, stream: drafter.catch_up({stream: length}))
            tokens = stream.request.keyed(stream.tokens[:length])
            self.cache.keep(stream.request.namespace, tokens, stream.allocations, stream.checkpoints)

    def _close(self, stream: Stream) -> None:
        del self._streams[stream.id]
        stream.encoded = []
        self._tell_drafters(stream, lambda drafter, stream: drafter.close(stream))
        close_allocations(stream.allocations)

    def _tell_drafters(self, stream: Stream, tell: Callable[[Drafter, Stream], None]) -> None:
        try:
            for drafter in self._drafters_of(stream.request):
                tell(drafter, stream)
        except Exception as error:
            self._stop_drafting(error)

    def _stop_drafting(self, error: Exception) -> None:
        """Go on without drafters, after one has failed. Their state may be torn, so it is not kept."""
        if not (self._serving and self.scheduler.drafters):
            raise error
        logger.error("Drafting failed, and is off until a restart. Replies are the same, but slower", exc_info=error)
        self.scheduler.stop_drafting()
        self._admission.forget_drafters()
        for stream in self._streams.values():
            for pool, allocation in stream.allocations.items():
                if allocation is not stream.allocation:
                    pool.close(allocation)
            stream.allocations = {self.runner.pool: stream.allocation}

    def _drafters_of(self, request: Request) -> Sequence[Drafter]:
        return self.scheduler.drafters if request.drafting else ()

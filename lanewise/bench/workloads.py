"""The workloads. All have drafts off, temperature 1 and a different random prompt for each stream."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.chunks import ChunkSizer
from lanewise.core.lanes.drafts import Drafter
from lanewise.core.lanes.loop import Lanes, Observer
from lanewise.core.lanes.scheduler import Scheduler
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Request, Sampling, Update

DEPTH = 128  # tokens of context that decoding starts from, unless told otherwise


def advance(lanes: Lanes, observer: Observer | None = None) -> list[Update]:
    """A round in which no stream failed: one that has left would be waited for, or timed as if it ran."""
    updates = lanes.advance(observer)
    for update in updates:
        if update.error:
            raise GenerationError(update.error)
    return updates


class _PromptsFirst(Scheduler):
    """Holds streams back until all have read their prompts, so that they decode from the same depth."""

    def plan(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        return super().plan([stream for stream in streams if not stream.decoding] or streams)


def prompts_first(lanes: Lanes, drafters: Sequence[Drafter]) -> Lanes:
    limits, runner = lanes.runner.limits, lanes.runner
    chunks = ChunkSizer(limits, runner.buckets)
    scheduler = _PromptsFirst(limits, drafters, lanes.scheduler.costs, chunks=chunks, choice_rows=runner.choice_rows)
    return Lanes(runner, scheduler, lanes.tokenizer, lanes.summary, lanes.cache)


class Workloads:
    def __init__(self, lanes: Lanes, repeats: int) -> None:
        self.lanes = prompts_first(lanes, lanes.scheduler.drafters)
        self._repeats, self._rng = repeats, random.Random(0)

    @contextmanager
    def decoding(self, streams: int, tokens: int, depth: int) -> Iterator[None]:
        """Within this, all streams are past their prompts and have room for so many more tokens."""
        for stream_id in range(streams):
            self.lanes.submit(stream_id, self.request(depth, self.room_for(tokens, depth) - depth))
        while sum(bool(update.tokens) for update in advance(self.lanes)) < streams:
            pass
        yield
        for stream_id in range(streams):
            self.lanes.cancel(stream_id)

    def decode_s(self, streams: int, tokens: int, depth: int = DEPTH) -> float:
        """The mean time of a round in which all streams decode; the median over repeats."""

        def seconds() -> float:
            with self.decoding(streams, tokens, depth):
                start = time.perf_counter()
                for _ in range(tokens):
                    advance(self.lanes)
                return (time.perf_counter() - start) / tokens

        return median(seconds() for _ in range(self._repeats))

    def prefill_s(self, tokens: int, scored: bool = False) -> float:
        """From a request to its first token. A `scored` prompt gets all logprobs, each with the likeliest token's."""

        def seconds() -> float:
            request = replace(self.request(tokens, 1), score_from=1 if scored else None, prompt_logprobs=1)
            start = time.perf_counter()
            self.lanes.submit(0, request)
            while self.lanes.busy:
                advance(self.lanes)
            return time.perf_counter() - start

        return median(seconds() for _ in range(self._repeats))

    def round_s(self, rows: int) -> float:
        """A round with its draws and commit, in the dearest case: chains of drafts that are all kept."""
        runner = self.lanes.runner
        streams = self._streams_for(rows)
        widths = [len(range(index, rows, streams)) for index in range(streams)]

        def seconds() -> list[float]:
            allocations = [runner.pool.open(self.context_for(width)) for width in widths]
            for allocation in allocations:
                runner.sampler.open(allocation.slot, Sampling(0), ())
                prompt = Window(allocation, self._tokens(DEPTH))
                runner.commit(runner.run([prompt]), {prompt: DEPTH - 1})
            times = []
            for _ in range(3):
                chains = [Window(s, self._tokens(w), range(w - 1), w) for s, w in zip(allocations, widths, strict=True)]
                start = time.perf_counter()
                runner.commit(runner.run(chains), {window: len(window.tokens) - 1 for window in chains})
                times.append(time.perf_counter() - start)
            for allocation in allocations:
                runner.pool.close(allocation)
            return times[1:]  # the first has no drafts to replay

        return median(elapsed for _ in range(self._repeats) for elapsed in seconds())

    def admits(self, rows: int) -> bool:
        """Whether a round of drafts can have so many rows."""
        limits, streams = self.lanes.runner.limits, self._streams_for(rows)
        return streams <= limits.streams and rows - streams <= limits.drafts

    @staticmethod
    def context_for(rows: int) -> int:
        """The context that `round_s` needs for so many rows."""
        return DEPTH + 3 * rows

    @staticmethod
    def room_for(tokens: int, depth: int) -> int:
        """The tokens that a stream may come to hold: two of them come before those that are timed."""
        return depth + tokens + 3

    def request(self, prompt: int, max_tokens: int, draft: bool = False) -> Request:
        sampling = Sampling(self._rng.getrandbits(63))
        return Request(self._tokens(prompt), sampling, max_tokens, ignore_eos=True, draft=draft)

    def _streams_for(self, rows: int) -> int:
        return -(-rows // (self.lanes.runner.limits.depth + 1))

    def _tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._rng.choices(range(self.lanes.summary.vocab), k=count))

"""Times whole rounds of the real loop, drafter included, at the stream counts and widths that can be admitted."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from lanewise.core.errors import stop_if_abandoned
from lanewise.core.lanes.costs import FREE_ROWS, Costs
from lanewise.core.lanes.drafts import Drafter, Node, Prices, chain, walk
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.scheduler import Scheduler, window_of
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.messages.summary import CostTable, Summary

Clock = Callable[[], float]

SHORTEST_CONTEXT = 4  # that leaves a stream room for a draft
_PROMPT = 8  # tokens; live rounds add what longer contexts cost
_DEPTH = 15  # of the chains that fill a window
_PASSES = 3
_PATIENCE_S = 5.0  # after this, only what is indispensable is timed
_FIRST_GUESS_ONLY = Prices(round_ms=1.0, row_ms=1e6)


def calibrate(
    runner: Runner, drafters: Sequence[Drafter], summary: Summary, stream_drafts: int, clock: Clock = time.perf_counter
) -> CostTable:
    """Time rounds of each shape, and keep the fastest of a few passes.

    One stream and the most streams come first, and are timed however long it takes.
    """
    limits, buckets = runner.limits, runner.buckets
    counts = sorted({min(2**power, limits.streams) for power in range(limits.streams.bit_length() + 1)})
    rounds: dict[int, dict[int, float]] = {}
    drafts: dict[int, list[float]] = {}
    timer, start = TimingScheduler(runner, drafters, summary, clock), clock()
    for streams in [*dict.fromkeys([1, limits.streams, *counts])] * _PASSES:
        if clock() - start > _PATIENCE_S and {1, limits.streams} <= rounds.keys():
            break
        timed = rounds.setdefault(streams, {})
        for rows in _widths(streams, streams + min(limits.drafts, streams * stream_drafts), buckets):
            stop_if_abandoned()
            round_ms, draft_ms = timer.time(streams, rows)
            timed[rows] = min(round_ms, timed.get(rows, round_ms))
            drafts.setdefault(streams, []).append(draft_ms)
    timer.close()
    return CostTable(rounds, {streams: median(times) for streams, times in drafts.items()})


def _widths(narrowest: int, widest: int, buckets: Sequence[int]) -> list[int]:
    """Both sides of each bucket's edge, where the cost steps up, and a few beyond the last."""
    edges = {bucket + past for bucket in buckets for past in (0, 1)} | {buckets[-1] * 3 // 2}
    return sorted({narrowest, widest} | {rows for rows in edges if narrowest < rows < widest})


class TimingScheduler(Scheduler):
    """Runs rounds of a given shape on an idle runner: the drafters are asked, but random drafts fill the rows."""

    def __init__(
        self, runner: Runner, drafters: Sequence[Drafter], summary: Summary, clock: Clock = time.perf_counter
    ) -> None:
        super().__init__(runner.limits, drafters, Costs(FREE_ROWS), clock)
        self._lanes = Lanes(runner, self, None, summary)
        self._rng = random.Random(0)
        self._ready = 0  # the open streams, if all are decoding and have room for drafts
        self._rows = 0

    def time(self, streams: int, rows: int) -> tuple[float, float]:
        """The milliseconds of one round without its drafting, and of that drafting."""
        if self._ready != streams:
            self._open(streams)
        self._rows, start = rows, self._clock()
        self._lanes.advance()
        return 1e3 * (self._clock() - start) - self._draft_ms, self._draft_ms

    def close(self) -> None:
        for stream_id in range(self._limits.streams):
            self._lanes.cancel(stream_id)
        self._ready = 0

    def finish(self, windows: Mapping[Stream, Window]) -> None:
        self._ready = len(windows) if all(stream.decoding and stream.max_tokens_left > 1 for stream in windows) else 0

    def _open(self, streams: int) -> None:
        """Start so many streams, whose prompts all fit one round, so that they start to decode together."""
        self.close()
        length = min(self._limits.context, self._limits.cache_tokens // streams)
        for stream_id in range(streams):
            prompt = tuple(self._tokens(min(_PROMPT, length // 4, self._limits.rows // streams)))
            self._lanes.submit(stream_id, Request(prompt, Sampling(stream_id), length - len(prompt), ignore_eos=True))
        self._lanes.advance()

    def _draft(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        depths = {stream: min(_DEPTH, self._limits.depth, stream.max_tokens_left - 1) for stream in streams}
        for drafter in self.drafters if streams else ():
            start = self._clock()
            drafter.propose(depths, _FIRST_GUESS_ONLY)
            self._draft_ms += 1e3 * (self._clock() - start) * drafter.costly
        shares = (len(range(len(streams) + index, self._rows, len(streams))) for index in range(len(streams)))
        fill = self._tree if any(drafter.branches > 1 for drafter in self.drafters) else self._chains
        return {s: window_of(s, walk(fill(share, depths[s]))) for s, share in zip(streams, shares, strict=True)}

    def _tree(self, rows: int, depth: int) -> list[Node]:
        """About half of its nodes are leaves, as in a drafter's. Each leaf costs time, on the host and on a device."""
        root = Node(-1, 0)
        parents = [(root, 0)]
        for token in self._tokens(rows):
            parent, level = self._rng.choice(parents)
            parent.children.append(node := Node(token, 0))
            parents += [(node, level + 1)] * (level + 1 < depth)
        return root.children

    def _chains(self, rows: int, depth: int) -> list[Node]:
        return [node for first in range(0, rows, depth) for node in chain(self._tokens(min(depth, rows - first)), 0)]

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._lanes.summary.vocab), k=count)

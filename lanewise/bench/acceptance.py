"""What a drafter's network gains by itself: with copy drafts off, and with looping replies cut."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from lanewise.bench.drafted import Row, Tally
from lanewise.core.drafters.candidates import WIDTH
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.lanes.drafts import Prices, walk
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.scheduler import Scheduler, window_of
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Request

LOOP_TOKENS = 32  # a reply that repeats so many of its own in a row is taken to loop

# The candidates for each token, and whether the scheduler chooses among the drafts or all of them run.
MODES = {
    "served": (WIDTH, True),
    "served chains": (1, True),
    "full trees": (WIDTH, False),
    "full chains": (1, False),
}


class LoopFinder:
    """Follows a reply, token by token."""

    def __init__(self) -> None:
        self._last: tuple[int, ...] = ()
        self._seen: set[int] = set()

    def loops_with(self, token: int) -> bool:
        self._last = (*self._last[1 - LOOP_TOKENS :], token)
        known = len(self._seen)
        self._seen.add(hash(self._last))
        return len(self._seen) == known


def before_loop(reply: Sequence[int]) -> int:
    """The length of a reply up to where it starts to repeat itself."""
    finder = LoopFinder()
    return next((end - LOOP_TOKENS for end, token in enumerate(reply, 1) if finder.loops_with(token)), len(reply))


class _Forecasting(Scheduler):
    """Runs one stream with one drafter, and sums the tokens that the drafts' chances lead it to expect."""

    def __init__(self, lanes: Lanes, drafter: NetworkDrafter[Any], chooses: bool) -> None:
        super().__init__(lanes.runner.limits, [drafter], lanes.scheduler.costs)
        self._drafter, self._chooses = drafter, chooses
        self.expected = 0.0

    def _draft(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        if self._chooses:
            return super()._draft(streams)
        depths = {each: min(self._limits.depth, each.max_tokens_left - 1) for each in streams}
        due = {stream: depth for stream, depth in depths.items() if depth}
        forests = self._timed([self._drafter], due, Prices(0.0, 0.0))[0] if due else {}
        self.expected += len(streams) + sum(node.chance for forest in forests.values() for node, _ in walk(forest))
        return {stream: window_of(stream, walk(forests.get(stream, []))) for stream in streams}


def acceptance(
    lanes: Lanes,
    kinds: Mapping[str, Sequence[Request]],
    modes: Sequence[str] = tuple(MODES),
    out_of_time: Callable[[], bool] = lambda: False,
) -> Iterator[Row]:
    """A row for each kind of prompt and mode. One stream runs at a time, plain and then in each mode.

    The kinds take turns, so that all have had a prompt when time is first looked at. A kind whose replies all end or
    loop at once has no rows.
    """
    (drafter,) = [each for each in lanes.scheduler.drafters if isinstance(each, NetworkDrafter)]
    schedulers = {(kind, mode): _Forecasting(lanes, drafter, MODES[mode][1]) for kind in kinds for mode in modes}
    plain, drafted = {kind: Tally() for kind in kinds}, {key: Tally() for key in schedulers}
    cuts = dict.fromkeys(kinds, 0)
    for stream_id, turn in enumerate(zip_longest(*kinds.values())):
        for kind, request in zip(kinds, turn, strict=True):
            if request is None or (stream_id and out_of_time()):
                continue
            reply = plain[kind].run(lanes, {stream_id: replace(request, draft=False)}).replies[stream_id]
            if (length := before_loop(reply)) < len(reply):
                cuts[kind] += 1
                del reply[length:]
            for mode in modes:
                drafter.branches = MODES[mode][0]
                own = Lanes(lanes.runner, schedulers[kind, mode], lanes.tokenizer, lanes.summary)
                drafted[kind, mode].run(own, {stream_id: replace(request, max_tokens=length)})
            drafter.branches = WIDTH
    for (kind, mode), tally in drafted.items():
        if tally.tokens:
            expected = schedulers[kind, mode].expected / tally.windows
            counts = {"prompts": len(tally.replies), "cut": cuts[kind], "tokens": tally.tokens}
            yield {"kind": kind, "mode": mode, **counts, **tally.beside(plain[kind])} | {
                "expected_tokens_a_round": round(expected, 2) or None
            }

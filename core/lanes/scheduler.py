"""Chooses each round's rows. It is the policy, and has no say in their bits."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lanewise.core.lanes.costs import Costs
from lanewise.core.lanes.drafts import Drafter, Node, Prices, merge, walk
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits

Forests = Mapping[Stream, list[Node]]

_NO_PRICES = Prices(0.0, 0.0)  # a drafter that takes no time has nothing to weigh


class Scheduler:
    """Shares a round's rows between decoding, drafts and prompts, by what each costs and is likely to give."""

    def __init__(
        self, limits: Limits, drafters: Sequence[Drafter], costs: Costs, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.drafters, self.costs = drafters, costs
        self._limits, self._clock = limits, clock
        self._round = 0
        self._started = self._draft_ms = 0.0
        self._unlearned: tuple[int, int, float] | None = None  # a round's streams, rows and milliseconds

    def plan(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        """A row for every decoding stream, the drafts that pay, and a share of the oldest prompts."""
        self._round += 1
        self._started, self._draft_ms = self._clock(), 0.0
        windows = self._draft([stream for stream in streams if stream.decoding])

        rows = self._limits.mixed_rows if windows else self._limits.rows
        scored = self._limits.outputs - len(streams) - sum(len(window.draft_parents) for window in windows.values())
        for stream in streams:
            share = min(rows, scored) if stream.request.score else rows
            if not stream.decoding and share:
                window = windows[stream] = stream.chunk(share)
                rows -= window.certain
                scored -= window.certain if stream.request.score else 0
        return windows

    def stop_drafting(self) -> None:
        self.drafters = ()

    def finish(self, windows: Mapping[Stream, Window]) -> None:
        """Note a round's time, which will correct the costs unless it read prompts."""
        if all(window.allocation.length > stream.preset for stream, window in windows.items()):
            elapsed_ms = 1e3 * (self._clock() - self._started) - self._draft_ms
            self._unlearned = len(windows), sum(len(window.tokens) for window in windows.values()), elapsed_ms

    def learn(self) -> None:
        """Correct the costs, and price a round of as many streams. This is for when the device is busy."""
        if self._unlearned:
            (streams, rows, ms), self._unlearned = self._unlearned, None
            self.costs.learn_round(streams, rows, ms)
            self.costs.by_drafts_ms(streams, self._limits.drafts)

    def _draft(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        drafting = [
            stream for stream in streams if stream.drafting and stream.max_tokens_left > 1
        ]  # a last token needs no row
        depths = {stream: min(self._limits.depth, stream.max_tokens_left - 1) for stream in drafting}
        free = [drafter.propose(depths, _NO_PRICES) for drafter in self.drafters if depths and not drafter.costly]
        costly = [drafter for drafter in self.drafters if drafter.costly]
        due = {stream: depth for stream, depth in depths.items() if stream.backoff.due(self._round)} if costly else {}
        if not due and not any(any(proposal.values()) for proposal in free):
            return {stream: Window(stream.allocation, stream.tokens[-1:], outputs=1) for stream in streams}

        ms = self.costs.by_drafts_ms(len(streams), self._limits.drafts)
        if due and not _could_pay(len(streams), ms[: 1 + sum(due.values())], self.costs.draft_ms(len(due))):
            due = {}
        few = min(4 * len(streams), self._limits.drafts)
        paid = self._timed(costly, due, Prices(ms[0], max(ms[few] - ms[0], 0) / few)) if due else []
        offered = {stream: None for proposal in (*free, *paid) for stream, forest in proposal.items() if forest}
        forests = {stream: merge(proposal.get(stream, []) for proposal in (*free, *paid)) for stream in offered}
        draft_ms = self.costs.draft_ms(len(due))
        chosen = _choose(forests, len(streams), ms + draft_ms)

        ms_per_row = (ms[len(chosen)] - ms[0]) / max(len(chosen), 1)
        for stream in due:
            chances = [node.chance for node, _ in walk(forests.get(stream, [])) if node in chosen]
            spent_ms = draft_ms / len(due) + ms_per_row * len(chances)
            stream.backoff.learn(sum(chances) - spent_ms * len(streams) / ms[0], draft_ms / ms[0])
        return {stream: window_of(stream, forests.get(stream, []), chosen) for stream in streams}

    def _timed(self, drafters: Sequence[Drafter], due: Mapping[Stream, int], prices: Prices) -> list[Forests]:
        start = self._clock()
        proposals = [drafter.propose(due, prices) for drafter in drafters]
        self._draft_ms = 1e3 * (self._clock() - start)
        if not any(stream.backoff.resting for stream in due):  # a probe also pays for catching up
            self.costs.learn_draft(len(due), self._draft_ms)
        return proposals


def _could_pay(streams: int, ms: np.ndarray, draft_ms: float) -> bool:
    """Whether any count of drafts would beat a plain round, if all were right."""
    return bool(((streams + np.arange(len(ms))) * ms[0] > streams * (ms + draft_ms)).any())


def _choose(forests: Forests, streams: int, ms: np.ndarray) -> set[Node]:
    """The drafts that get rows: the likeliest of any stream, up to the count with most expected tokens for its time.

    `ms` prices each count of drafts. It rises in steps, so all counts are tried.
    """
    nodes = [node for forest in forests.values() for node, _ in walk(forest)]
    nodes.sort(key=lambda node: -node.chance)  # stable, so a parent stays ahead of a child with its chance
    tokens = np.cumsum([streams, *(node.chance for node in nodes[: len(ms) - 1])])
    return set(nodes[: int(np.argmax(tokens / np.maximum.accumulate(ms[: len(tokens)])))])


def window_of(stream: Stream, forest: list[Node], chosen: set[Node] | None = None) -> Window:
    """The stream's pending token, then the chosen drafts, or all."""
    tokens, parents = [stream.tokens[-1]], []
    rows: dict[Node | None, int] = {None: 0}
    for node, parent in walk(forest):
        if parent in rows and (chosen is None or node in chosen):
            rows[node] = len(tokens)
            tokens.append(node.token)
            parents.append(rows[parent])
    return Window(stream.allocation, tokens, parents, outputs=len(tokens))

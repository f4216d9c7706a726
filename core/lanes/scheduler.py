"""Chooses each round's rows. It is the policy, and has no say in their bits."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import NamedTuple

from lanewise.core.lanes.backoff import DraftBackoff
from lanewise.core.lanes.chunks import ChunkSizer
from lanewise.core.lanes.costs import Costs
from lanewise.core.lanes.draft_count import DeviceTrees, choose, could_pay
from lanewise.core.lanes.drafts import Branch, Drafter, Node, Prices, merge, walk, with_drafts
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits

Forests = Mapping[Stream, list[Node]]

_MOST_PASSES = 7  # rounds in a row in which shorter prompts may take all the rows
_MOST_LOSSES = 4
_FIRST_SAVINGS, _MOST_SAVINGS, _MOST_LENT = 0.25, 50.0, 5.0  # tokens that costly drafts have gained, over all streams
_AHEAD_EFFORT = 4  # the host's work on a round that drafts ahead, as a multiple of its work until then, at the most
_NO_PRICES = Prices(0.0, 0.0)  # a drafter that takes no time has nothing to weigh


class _Trial(NamedTuple):
    """What a round's drafts were expected to give and to cost."""

    chances: Mapping[Stream, list[float]]  # of the drafts that got rows, for each stream that asked a costly drafter
    streams: int
    drafts: int
    plain_ms: float  # of the round without drafts
    priced_ms: float  # with them
    draft_ms: float


class Scheduler:
    """Shares a round's rows between decoding, drafts and prompts, by what each costs and is likely to give."""

    def __init__(
        self,
        limits: Limits,
        drafters: Sequence[Drafter],
        costs: Costs,
        clock: Callable[[], float] = time.perf_counter,
        chunks: ChunkSizer | None = None,
        choice_rows: int = 0,
    ) -> None:
        """Without `chunks`, prompts take all the rows that the limits allow.

        The runner's device can lay out the drafts of a round that has at most `choice_rows`.
        """
        self.drafters, self.costs, self.choice_rows = drafters, costs, choice_rows
        self.device_trees: DeviceTrees | None = None  # of the round under way
        self._suits_device = False  # the round under way
        self._limits, self._clock, self._chunks = limits, clock, chunks
        self._round = self._passed_over = self._decoding_rows = self._prompt_rows = 0
        self._started = self._asked = self._draft_ms = 0.0
        self._unlearned: tuple[int, int, float] | None = None  # a round's streams, rows and milliseconds
        self._trial: _Trial | None = None  # of the round under way
        self._backoff, self._losses = DraftBackoff(), 0  # of the stream that drafted last; drafts in a row that lost
        self._savings = _FIRST_SAVINGS
        self._plain_ms: dict[int, float] = {}  # by streams. The table's price also rises when drafted rounds are dear

    def open(self, stream: Stream) -> None:
        """A new stream's credit for drafts comes from what others have gained.

        While drafting loses for everyone, it starts at rest, so that short replies pay for no trial.
        """
        losing = self._losses >= _MOST_LOSSES and not self._savings
        stream.backoff = copy(self._backoff) if losing else DraftBackoff(min(self._savings, _MOST_LENT))

    def plan(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        """A row for every decoding stream, the drafts that pay, and a share for prompts.

        If this leaves `device_trees`, the windows still lack their drafts, and `chosen` gives them whole.
        """
        self._round += 1
        self._started, self._draft_ms, self._trial, self.device_trees = self._clock(), 0.0, None, None
        self._suits_device = self._device_can_lay_out(streams)
        windows = self._draft([stream for stream in streams if stream.decoding])
        self._decoding_rows = sum(len(window.tokens) for window in windows.values())
        drafts = self._decoding_rows - len(windows)
        prompts = [stream for stream in streams if not stream.decoding and stream.readable]
        chunks = self._read(prompts, self._limits.outputs - len(streams) - drafts) if prompts else {}
        self._prompt_rows = sum(window.certain for window in chunks.values())
        return windows | chunks

    def chosen(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        """The windows that the device has made of its trees, once their drafts have been counted."""
        assert self.device_trees
        kept = dict(zip(streams, self.device_trees.branches(), strict=True))
        self._note_drafting(streams, self.device_trees.counted_at)
        self._decoding_rows += sum(map(len, kept.values()))
        return self._try(kept, streams, self.device_trees.draft_ms)

    def may_draft_ahead(self, streams: Collection[Stream]) -> bool:
        """Whether to start on the next round's drafts before this round's draws are known."""
        return all(stream.takes_any_draw for stream in streams) and self._ahead_pays(streams)

    def _ahead_pays(self, streams: Iterable[Stream]) -> bool:
        """Whether drafts gain, and the device will be busy for as long as the host needs. A small model's may not."""
        if self._trial is None or not all(stream.backoff.gaining for stream in streams):
            return False
        spent_ms = 1e3 * (self._clock() - self._started) - self._draft_ms
        return _AHEAD_EFFORT * spent_ms < self._trial.priced_ms

    def stop_drafting(self) -> None:
        self.drafters = ()

    def finish(self, windows: Mapping[Stream, Window]) -> None:
        """Note a round's time, which will correct the costs unless it read prompts."""
        elapsed_ms = 1e3 * (self._clock() - self._started)
        if self._chunks:
            self._chunks.learn(self._decoding_rows, self._prompt_rows, all(map(self._is_long, windows)), elapsed_ms)
        if self._trial:
            self._judge(self._trial, self._trial.priced_ms if self._prompt_rows else elapsed_ms - self._draft_ms)
        if not self._prompt_rows:
            self._unlearned = len(windows), self._decoding_rows, elapsed_ms - self._draft_ms

    def learn(self) -> None:
        """Correct the costs, and price a round of as many streams. This is for when the device is busy."""
        if self._unlearned:
            (streams, rows, ms), self._unlearned = self._unlearned, None
            if rows == streams:
                self._plain_ms[streams] = (self._plain_ms.get(streams, ms) + ms) / 2
            self.costs.learn_round(streams, rows, ms)
            self.costs.by_drafts_ms(streams, self._limits.drafts)

    def _read(self, prompts: Sequence[Stream], outputs: int) -> dict[Stream, Window]:
        """Chunks of the prompts that are nearest their ends. The oldest goes first when it has long been passed over.

        `outputs` is the most rows whose logits may be asked for.
        """
        oldest, windows = prompts[0], dict[Stream, Window]()
        order = sorted(prompts, key=lambda stream: -1 if stream is oldest and self._is_starving else stream.pending)
        rows = self._rows_for(order[0])
        for stream in order:
            if windows and not self._decoding_rows and (stream.pending > rows or self._is_long(stream)):
                break  # it would only hold up those that can end here
            if share := min(rows, outputs) if stream.request.logits else rows:
                window = windows[stream] = stream.chunk(share)
                rows -= window.certain
                outputs -= window.certain if stream.request.logits else 0
        self._passed_over = 0 if oldest in windows else self._passed_over + 1
        return windows

    @property
    def _is_starving(self) -> bool:
        return self._passed_over >= _MOST_PASSES

    def _rows_for(self, first: Stream) -> int:
        """The prompt rows of a round in which this prompt comes first."""
        if self._decoding_rows:
            return self._chunks.beside(self._decoding_rows) if self._chunks else self._limits.mixed_rows
        if first.request.expected:
            return self._chunks.in_passing() if self._chunks else self._limits.mixed_rows
        return self._chunks.alone() if self._chunks and self._is_long(first) else self._limits.rows

    def _is_long(self, stream: Stream) -> bool:
        return stream.preset - stream.resumed > self._limits.rows

    def _draft(self, streams: Sequence[Stream]) -> dict[Stream, Window]:
        drafting = [each for each in streams if each.drafting and each.max_tokens_left > 1]  # a last token needs no row
        depths = {stream: min(self._limits.depth, stream.max_tokens_left - 1) for stream in drafting}
        free = [drafter.propose(depths, _NO_PRICES) for drafter in self.drafters if depths and not drafter.costly]
        costly = [drafter for drafter in self.drafters if drafter.costly]
        due = {stream: depth for stream, depth in depths.items() if stream.backoff.due(self._round)} if costly else {}
        any_free = any(any(proposal.values()) for proposal in free)
        if not due and not any_free:
            return {stream: _pending(stream) for stream in streams}

        ms = self.costs.by_drafts_ms(len(streams), self._limits.drafts)
        draft_ms = self.costs.draft_ms(len(due))
        if due and not could_pay(len(streams), ms[: 1 + sum(due.values())], draft_ms):
            due, draft_ms = {}, 0.0
        self._asked = self._clock()
        on_device = self._suits_device and len(due) == len(streams) and len(costly) == 1 and not any_free
        if on_device and (trees := costly[0].propose_on_device(due)) is not None:
            self.device_trees = DeviceTrees(trees, ms, draft_ms, self._clock)
            return {stream: _pending(stream) for stream in streams}
        few = min(4 * len(streams), self._limits.drafts)
        paid = self._timed(costly, due, Prices(ms[0], max(ms[few] - ms[0], 0) / few)) if due else []
        offered = {stream: None for proposal in (*free, *paid) for stream, forest in proposal.items() if forest}
        forests = {each: walk(merge([proposal.get(each, []) for proposal in (*free, *paid)])) for each in offered}
        chosen = choose(forests.values(), len(streams), ms, draft_ms)
        kept = {stream: [branch for branch in forests.get(stream, ()) if branch[0] in chosen] for stream in streams}
        return self._try(kept, due, draft_ms)

    def _device_can_lay_out(self, streams: Sequence[Stream]) -> bool:
        """Whether the device could lay out a round of these streams, however many drafts it takes."""
        recorded = len(streams) + self._limits.drafts <= self.choice_rows
        return recorded and all(stream.decoding and stream.offsets is None for stream in streams)

    def _try(self, kept: Mapping[Stream, list[Branch]], due: Iterable[Stream], draft_ms: float) -> dict[Stream, Window]:
        """Windows with these drafts, whose trial begins. The streams that were `due` asked a costly drafter."""
        streams, drafts = len(kept), sum(map(len, kept.values()))
        ms = self.costs.by_drafts_ms(streams, self._limits.drafts)
        chances = {stream: [node.chance for node, _ in kept[stream]] for stream in due}
        plain_ms = min(self._plain_ms.setdefault(streams, ms[0]), ms[0])
        self._trial = _Trial(chances, streams, drafts, plain_ms, ms[drafts], draft_ms)
        return {stream: window_of(stream, branches) for stream, branches in kept.items()}

    def _judge(self, trial: _Trial, round_ms: float) -> None:
        """Tell each stream that asked a costly drafter whether that paid, by the time that the round really took.

        The table may be too hopeful, since no draft is kept while it is timed. One stall counts only so far.
        """
        row_ms = max(min(round_ms, 2 * trial.priced_ms) - trial.plain_ms, 0) / max(trial.drafts, 1)
        for stream, chances in trial.chances.items():
            spent_ms = trial.draft_ms / len(trial.chances) + row_ms * len(chances)
            profit = sum(chances) - spent_ms * trial.streams / trial.plain_ms
            stream.backoff.learn(self._round, profit)
            self._savings = min(max(self._savings + profit, 0.0), _MOST_SAVINGS)
            self._backoff, self._losses = stream.backoff, 0 if profit > 0 else self._losses + 1

    def _timed(self, drafters: Sequence[Drafter], due: Mapping[Stream, int], prices: Prices) -> list[Forests]:
        proposals = [drafter.propose(due, prices) for drafter in drafters]
        self._note_drafting(due, self._clock())
        return proposals

    def _note_drafting(self, due: Collection[Stream], end: float) -> None:
        self._draft_ms = 1e3 * (end - self._asked)
        if not any(stream.backoff.resting for stream in due):  # a probe also pays for catching up
            self.costs.learn_draft(len(due), self._draft_ms)


def window_of(stream: Stream, branches: Iterable[Branch]) -> Window:
    """The stream's pending token, then these drafts."""
    return with_drafts(_pending(stream), branches)


def _pending(stream: Stream) -> Window:
    return Window(stream.allocation, stream.tokens[-1:], outputs=1, offsets=stream.offsets)

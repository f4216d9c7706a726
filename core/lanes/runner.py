"""Runs one model over a round's windows: the mechanism, with no say in which rows run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Draws
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.request import Sampling
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.model import Model
from lanewise.core.state.limits import Limits
from lanewise.core.state.store import Kept, Seat, Store, reach_of


@dataclass(frozen=True, eq=False)
class Forward:
    """What a round leaves on the device. The next round may overwrite it."""

    taps: list[Tensor]  # the residual [rows, width] after each tapped layer
    logits: Tensor | None = None
    draws: Draws | None = None


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a round drew at one window's outputs."""

    tokens: list[int]
    logprobs: list[float]
    forward: Forward
    outputs: slice  # of the round's

    @property
    def logits(self) -> Tensor:
        assert self.forward.logits is not None
        return self.forward.logits[self.outputs]

    def top_logprobs(self, output: int, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens at one output, with ties in the order of their ids."""
        assert self.forward.draws is not None
        logits = self.logits[output]
        tokens = (logits >= logits.topk(min(count, len(logits))).values[-1]).nonzero()[:, 0]
        tokens = tokens[logits[tokens].argsort(descending=True, stable=True)[:count]]
        logprobs = logits[tokens] - self.forward.draws.normalisers[self.outputs][output]
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


class Runner:
    def __init__(self, model: Model, limits: Limits, taps: Sequence[int] = ()) -> None:
        self.model, self.limits = model, limits
        self.store = Store(model.state, limits, model.ops)
        self.sampler = Sampler(limits.streams, model.vocab, model.ops.device)
        self._taps = taps
        self._recorded: dict[int, tuple[Batch, Forward, Callable[[], None]]] = {}
        self._batch = self._new_batch(1, 1)  # of the last round

    def open(self, tokens: int, sampling: Sampling, prompt: Sequence[int]) -> Seat:
        seat = self.store.open(tokens)
        self.sampler.open(seat.slot, sampling, prompt)
        return seat

    def padded(self, rows: int) -> int:
        """The rows that a round of so many really computes."""
        return next((bucket for bucket in self.model.ops.buckets if bucket >= rows), rows)

    def warm_up(self) -> None:
        """Compile and record ahead of the first request. Padding alone touches no stream's state."""
        with self.model.ops.compiling():
            for rows in self.model.ops.warm_rows:
                self._forward(self._new_batch(rows, min(rows, self.limits.outputs)).layout)
        for rows in reversed(self.model.ops.buckets):  # widest first, so that the others fit in its memory
            self._record(rows)

    def run(self, windows: Sequence[Window]) -> list[Outcome]:
        """One forward over all windows, with a draw at each output."""
        rows = self.padded(sum(len(window.tokens) for window in windows))
        if rows in self.model.ops.buckets:
            self._batch, forward, replay = self._record(rows)
            self._batch.fill(windows)
            replay()
        else:
            self._batch = self._new_batch(rows, sum(window.outputs for window in windows))
            self._batch.fill(windows)
            forward = self._forward(self._batch.layout)

        tokens = forward.draws.tokens.tolist() if forward.draws else []
        logprobs = forward.draws.logprobs.tolist() if forward.draws else []
        outcomes, first = [], 0
        for window in windows:
            window.seat.behind = 0
            outputs = slice(first, first := first + window.outputs)
            outcomes.append(Outcome(tokens[outputs], logprobs[outputs], forward, outputs))
        return outcomes

    def commit(self, last_rows: Mapping[Window, int]) -> list[Kept]:
        """Keep each window of the last round down to the given row, which is its last certain one or a draft."""
        paths = [self._batch.kept(window, row) for window, row in last_rows.items()]
        self.store.commit(paths)
        return paths

    def _new_batch(self, rows: int, outputs: int) -> Batch:
        return Batch(rows, outputs, self.limits, reach_of(self.model.state), self.model.ops.device)

    def _record(self, rows: int) -> tuple[Batch, Forward, Callable[[], None]]:
        if rows not in self._recorded:
            batch = self._new_batch(rows, rows)
            self._recorded[rows] = batch, *self.model.ops.record(lambda: self._forward(batch.layout))
        return self._recorded[rows]

    def _forward(self, layout: Layout) -> Forward:
        model, tapped = self.model, {}
        x = model.embed(layout)
        for index in range(len(model.blocks)):
            x = model.layer(index, x, layout, self.store.pools)
            if index in self._taps:
                tapped[index] = x
        taps = [tapped[index] for index in self._taps]
        if not len(layout.outputs):
            return Forward(taps)
        logits = model.head(model.ops.take(x, layout.outputs))
        return Forward(taps, logits, model.ops.draw(logits, self.sampler.tables, layout))

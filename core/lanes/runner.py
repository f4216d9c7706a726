"""Runs one model over a round's windows: the mechanism, with no say in which rows run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Draws
from lanewise.core.lanes.recorder import Recorder
from lanewise.core.lanes.request import Sampling
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.model import Model
from lanewise.core.state.limits import Limits
from lanewise.core.state.store import Kept, Seat, Store, reach_of


@dataclass(frozen=True, eq=False)
class Forward:
    """What a round leaves on the device. The next round may overwrite it."""

    taps: dict[int, Tensor]  # the residual [rows, width] after each tapped layer
    logits: Tensor
    draws: Draws


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a round drew at one window's outputs."""

    tokens: list[int]
    logprobs: list[float]
    forward: Forward
    outputs: slice  # of the round's

    @property
    def logits(self) -> Tensor:
        return self.forward.logits[self.outputs]

    def top_logprobs(self, output: int, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens at one output, with ties in the order of their ids."""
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
        self.recorder = Recorder(model.ops, limits, reach_of(model.state), self._forward)
        self._taps = taps

    def open(self, tokens: int, sampling: Sampling, prompt: Sequence[int]) -> Seat:
        seat = self.store.open(tokens)
        self.sampler.open(seat.slot, sampling, prompt)
        return seat

    def run(self, windows: Sequence[Window]) -> list[Outcome]:
        """One forward over all windows, with a draw at each output."""
        self._batch, forward = self.recorder.run(windows)
        tokens, logprobs = forward.draws.tokens.tolist(), forward.draws.logprobs.tolist()
        outcomes, first = [], 0
        for window in windows:
            outputs = slice(first, first := first + window.outputs)
            outcomes.append(Outcome(tokens[outputs], logprobs[outputs], forward, outputs))
        return outcomes

    def commit(self, last_rows: Mapping[Window, int]) -> list[Kept]:
        """Keep each window of the last round down to the given row, which is its last certain one or a draft."""
        paths = [self._batch.kept(window, row) for window, row in last_rows.items()]
        self.store.commit(paths)
        return paths

    def _forward(self, layout: Layout) -> Forward:
        model, taps = self.model, {}
        x = model.embed(layout)
        for index in range(len(model.blocks)):
            x = model.layer(index, x, layout, self.store.pools)
            if index in self._taps:
                taps[index] = x
        logits = model.head(model.ops.take(x, layout.outputs))
        return Forward(taps, logits, model.ops.draw(logits, self.sampler.tables, layout))

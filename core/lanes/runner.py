"""Runs one model over a round's windows: the mechanism, with no say in which rows run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Draws
from lanewise.core.lanes.recorder import Recorder
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.model import Model
from lanewise.core.state.extents import reach_of
from lanewise.core.state.limits import Limits
from lanewise.core.state.store import Kept, Store


@dataclass(frozen=True, eq=False)
class Forward:
    """What a round leaves on the device. The next round may overwrite it."""

    taps: dict[int, Tensor]  # the residual [rows, width] after each tapped layer
    logits: Tensor
    draws: Draws
    draw: Callable[[Tensor, int], Draws]  # again at one output, from other logits [1, vocab]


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

    def draw_again(self, output: int, allowed: NDArray[np.bool_]) -> None:
        """The same draw among these tokens alone. Its logprob is still that of the unfiltered model."""
        logits, index = self.logits[output], self.outputs.start + output
        masked = torch.where(torch.from_numpy(allowed).to(logits.device), logits, -math.inf)
        token = self.tokens[output] = int(self.forward.draw(masked[None], index).tokens)
        self.logprobs[output] = float(logits[token] - self.forward.draws.normalisers[index])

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

    def run(self, windows: Sequence[Window], meanwhile: Callable[[], None] = lambda: None) -> list[Outcome]:
        """One forward over all windows, with a draw at each output. `meanwhile` is called while a GPU works on it."""
        self._batch, forward = self.recorder.run(windows)
        meanwhile()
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
                taps[index] = model.residual(x)
        logits = model.head(model.ops.take(x, layout.outputs))
        draws = model.ops.draw(logits, self.sampler.tables, layout)
        return Forward(taps, logits, draws, partial(self._draw_at, layout))

    def _draw_at(self, layout: Layout, logits: Tensor, output: int) -> Draws:
        outputs = layout.outputs[output : output + 1].clone()  # aligned, as the kernels were compiled for
        return self.model.ops.draw(logits, self.sampler.tables, replace(layout, outputs=outputs))

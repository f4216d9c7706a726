"""Runs a model's stages over a round's windows: the mechanism, with no say in which rows run."""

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
from lanewise.core.kernels.staging import Download
from lanewise.core.kernels.vision import vision_kernels
from lanewise.core.lanes.batch import RowMap
from lanewise.core.lanes.graph_runner import GraphRunner, Started
from lanewise.core.lanes.prompt_scorer import PromptScorer
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.pool import AcceptedPath, NewStorage, StatePool
from lanewise.core.memory.storage import Storage
from lanewise.core.memory.workspace import wide_buckets
from lanewise.core.messages.request import TokenScore
from lanewise.core.model import Model, Stage
from lanewise.core.model.tower import Tower
from lanewise.core.state.kinds import Pools
from lanewise.core.state.limits import Limits

Meanwhile = Callable[[Mapping[int, Tensor], Tensor], None]  # takes a round's taps, and its tokens on the device


@dataclass(frozen=True, eq=False)
class Forward:
    """What a round leaves on the device. The next round may overwrite it."""

    taps: dict[int, Tensor]  # the residual [rows, width] after each tapped layer
    x: Tensor  # what the last layer passed on
    logits: Tensor
    draws: Draws
    draw: Callable[[Tensor, int], Draws]  # again at one output, from other logits [1, vocab]


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a round drew at one window's outputs, and how it scored that window's targets."""

    tokens: list[int]
    logprobs: list[float]
    forward: Forward
    outputs: slice  # of the round's
    scores: Sequence[TokenScore] = ()

    @property
    def logits(self) -> Tensor:
        return self.forward.logits[self.outputs]

    def draw_again(self, output: int, allowed: NDArray[np.bool_]) -> None:
        """Repeat a draw among the allowed tokens alone. Its logprob is still that of the unfiltered model."""
        logits, index = self.logits[output], self.outputs.start + output
        masked = torch.where(torch.from_numpy(allowed).to(logits.device), logits, -math.inf)
        self.choose(output, int(self.forward.draw(masked[None], index).tokens))

    def choose(self, output: int, token: int) -> None:
        """Put this token in the place of a draw."""
        self.tokens[output] = token
        self.logprobs[output] = float(self.logits[output, token] - self.forward.draws.normalisers[self.outputs][output])

    def top_logprobs(self, output: int, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens at one output, with ties in the order of their ids."""
        logits = self.logits[output]
        tokens = (logits >= logits.topk(min(count, len(logits))).values[-1]).nonzero()[:, 0]
        tokens = tokens[logits[tokens].argsort(descending=True, stable=True)[:count]]
        logprobs = logits[tokens] - self.forward.draws.normalisers[self.outputs][output]
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Round:
    """A forward that has run, and is still to be committed."""

    outcomes: list[Outcome]  # of each window
    taps: dict[int, Tensor]
    row_map: RowMap
    moved: list[AcceptedPath] | None  # if no window had drafts, so that every row has been moved already
    download: Download  # of the draws


class _ImageRows:
    """Lays a tower's rows over a round's embeddings, from a place whose address never changes."""

    def __init__(self, model: Model, rows: int) -> None:
        self._kernels = vision_kernels(model.ops)
        self.rows = torch.zeros(rows, model.embedding.columns, device=model.ops.device)

    def receive(self, windows: Sequence[Window]) -> None:
        first = 0
        for window in windows:
            for row, rows in window.images:
                self.rows[first + row : first + row + len(rows)] = rows
            first += len(window.tokens)

    def over(self, x: Tensor, layout: Layout) -> Tensor:
        return self._kernels.overlay(x, self.rows[: len(x)], layout.pictured)


class _Layers:
    """Runs a stage's layers. All but the first read their input from an inbox, whose address never changes."""

    def __init__(self, stage: Stage, pools: Pools, taps: Sequence[int], rows: int, images: _ImageRows | None) -> None:
        self._stage, self._pools, self._taps, self._rows = stage, pools, taps, rows
        self._images = images if stage.first else None
        self._inbox: Tensor | None = None

    def receive(self, x: Tensor) -> None:
        if self._inbox is None:  # only the stage before can tell how much a family carries
            self._inbox = torch.zeros(self._rows, x.shape[1], device=self._stage.model.ops.device)
        self._inbox[: len(x)] = x

    def __call__(self, layout: Layout) -> tuple[Tensor, dict[int, Tensor]]:
        """What the last of them passes on, and the taps."""
        model, taps = self._stage.model, {}
        x = model.embed(layout) if self._inbox is None else self._inbox[: len(layout.tokens)]
        if self._images:
            x = self._images.over(x, layout)
        for index in self._stage.layers:
            x = self._stage.layer(index, x, layout, self._pools)
            if index in self._taps:
                taps[index] = model.residual(x)
        return x, taps


class Runner:
    """Runs the target. Its stages take turns, each with recordings of its own; the last has the head, and draws."""

    def __init__(
        self,
        stages: Sequence[Stage],
        limits: Limits,
        taps: Sequence[int] = (),
        taps_to: torch.device | None = None,
        tower: Tower | None = None,
        sees: bool = False,
        storage: NewStorage = Storage,
    ) -> None:
        """A `tower` lies on the first stage's device. A runner without one `sees` images if it is sent their rows."""
        self.stages, self.model, self.limits = stages, stages[-1].model, limits
        self.tower, sees = tower, sees or bool(tower)
        self._images = _ImageRows(stages[0].model, limits.rows) if sees else None
        homes = {kind: stage.model.ops for stage in stages for kind in stage.state.values()}
        self.pool = StatePool(list(homes), limits, homes, storage)
        self.sampler = Sampler(limits.streams, self.model.vocab, self.model.ops.device)
        self._scorer = PromptScorer(self.model, limits.outputs)
        self.buckets = sorted({rows for stage in stages for rows in limits.recorded_of(stage.model.ops.buckets)})

        layers = [_Layers(stage, self.pool.pools_as(stage.state), taps, limits.rows, self._images) for stage in stages]
        reach, self._last_layers = reach_of(list(homes)), layers[-1]
        self._relays = [
            (GraphRunner(stage.model.ops, limits, reach, own, sees, wide_buckets(stage.model, limits)), following)
            for stage, own, following in zip(stages, layers, layers[1:], strict=False)
        ]
        wide = wide_buckets(self.model, limits)
        self.graph_runner = GraphRunner(self.model.ops, limits, reach, self._forward, sees, wide)
        self._taps_to = taps_to if self._relays or taps_to != self.model.ops.device else None
        chooses = bool(taps) and self.model.ops.has_card and not (self._relays or self.model.ops.exchange)
        self.choice_rows = self.buckets[-1] if chooses else 0  # the most in a round whose drafts the device lays out

    def warm_up(self) -> None:
        """Compile and record, in a round's order, so that no scratch lies where an earlier stage leaves its result."""
        for graph_runner, following in self._relays:
            graph_runner.warm_up()
            following.receive(graph_runner.run([])[1][0][:0])
        self.graph_runner.warm_up()
        if self.choice_rows:
            self.graph_runner.warm_up_lay_out()

    def record_again(self) -> None:
        """After a change to a number that the model gives its kernels. They are compiled already."""
        for graph_runner, _ in self._relays:
            graph_runner.forget()
        self.graph_runner.forget()
        self.warm_up()

    def run(
        self,
        windows: Sequence[Window],
        meanwhile: Meanwhile = lambda taps, draws: None,
        started: Started[Forward] | None = None,
    ) -> Round:
        """One forward over all windows, with a draw at each output. `meanwhile` is called while a GPU works on it.

        Without drafts, every row will be kept, so their entries are moved without waiting for the draws. The next
        round is not launched ahead, though: drafts follow from these draws, and would start a round late.
        """
        taps: dict[int, Tensor] = {}
        self._place_images(windows)
        for graph_runner, following in self._relays:
            x, tapped = graph_runner.run(windows, last=False)[1]
            following.receive(x[: _rows(windows)])
            taps |= tapped
        row_map, forward = (started or self.graph_runner.run)(windows)
        download = Download(forward.draws.tokens, forward.draws.logprobs)
        drafted = any(window.draft_parents for window in windows)
        moved = None if drafted else self._move(row_map, {window: window.certain - 1 for window in windows})
        taps |= forward.taps
        if self._taps_to:  # devices pad a round differently
            taps = {layer: x[: _rows(windows)].to(self._taps_to) for layer, x in taps.items()}
        meanwhile(taps, forward.draws.tokens)
        scored = any(window.targets.tokens for window in windows)
        scores = self._scorer.score(forward.x, windows, len(forward.logits)) if scored else {}
        tokens, logprobs = (drawn.tolist() for drawn in download.wait())
        outcomes, first = [], 0
        for window in windows:
            outputs = slice(first, first := first + window.outputs)
            outcomes.append(Outcome(tokens[outputs], logprobs[outputs], forward, outputs, scores.get(window, ())))
        return Round(outcomes, taps, row_map, moved, download)

    def commit(self, round_: Round, last_rows: Mapping[Window, int]) -> list[AcceptedPath]:
        """Keep each window of a round down to the given row, which is its last certain one or a draft."""
        paths = round_.moved or self._move(round_.row_map, last_rows)
        for kept in paths:
            kept.extend_allocation()
        return paths

    def _place_images(self, windows: Sequence[Window]) -> None:
        if self._images:
            self._images.receive(windows)

    def _move(self, row_map: RowMap, last_rows: Mapping[Window, int]) -> list[AcceptedPath]:
        paths = [row_map.path(window, row) for window, row in last_rows.items()]
        self.pool.move(paths)
        return paths

    def _forward(self, layout: Layout) -> Forward:
        model, (x, taps) = self.model, self._last_layers(layout)
        logits = model.head(model.ops.take(x, layout.outputs))
        draws = model.ops.draw(logits, self.sampler.tables, layout)
        return Forward(taps, x, logits, draws, partial(self._draw_at, layout))

    def _draw_at(self, layout: Layout, logits: Tensor, output: int) -> Draws:
        outputs = layout.outputs[output : output + 1].clone()  # aligned, as the kernels were compiled for
        return self.model.ops.draw(logits, self.sampler.tables, replace(layout, outputs=outputs))


def _rows(windows: Sequence[Window]) -> int:
    return sum(len(window.tokens) for window in windows)

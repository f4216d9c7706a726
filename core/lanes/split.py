"""Rounds on a model that is split over ranks. Each rank has a runner, and the followers' repeat the leader's."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.graph_runner import GraphRunner, Started
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.prompt_scorer import PromptScorer
from lanewise.core.lanes.runner import Forward, Meanwhile, Round, Runner
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.split_storage import SplitStorage
from lanewise.core.memory.workspace import wide_buckets
from lanewise.core.messages.stats import Stats
from lanewise.core.model import Model, Stage
from lanewise.core.model.tower import Tower
from lanewise.core.ranks.group import Ranks
from lanewise.core.state.limits import Limits


class _SplitGraphRunner(GraphRunner[Forward]):
    """Sends each round's layout to the followers."""

    def __init__(
        self, ranks: Ranks, model: Model, limits: Limits, work: Callable[[Layout], Forward], sees: bool
    ) -> None:
        wide = wide_buckets(model, limits) if ranks.recordable else []
        super().__init__(model.ops, limits, reach_of(model.state), work, sees, wide)
        self._ranks, self.buckets = ranks, self.buckets if ranks.recordable else []

    def repeat(self, rows: int, outputs: int, layout: str) -> Forward:
        batch, launch = self._prepare(rows, outputs)
        batch.load(b64decode(layout))
        return launch()

    def _launch(self, batch: Batch, launch: Callable[[], Forward]) -> Forward:
        rows, outputs = len(batch.layout.tokens), len(batch.layout.outputs)
        with self._ranks.together("round", rows, outputs, b64encode(batch.dump()).decode()):
            return launch()


class _SplitScorer(PromptScorer):
    """Has the followers run their part of the head over the same rows."""

    def __init__(self, ranks: Ranks, model: Model, outputs: int) -> None:
        super().__init__(model, outputs)
        self._ranks = ranks

    def logits(self, x: Tensor, rows: list[int]) -> Tensor:
        with self._ranks.together("head", rows):
            return super().logits(x, rows)


class SplitRunner(Runner):
    """A rank's runner. A follower's draws go unused: its samplers are never opened."""

    def __init__(
        self,
        ranks: Ranks,
        stage: Stage,
        limits: Limits,
        sees: bool,
        taps: Sequence[int] = (),
        taps_to: torch.device | None = None,
        tower: Tower | None = None,
    ) -> None:
        """The model `sees` images if the leader has a tower."""
        super().__init__([stage], limits, taps, taps_to, tower, sees, partial(SplitStorage, ranks))
        model, self.ranks = stage.model, ranks
        self.graph_runner = self._rounds = _SplitGraphRunner(ranks, model, limits, self._forward, sees)
        self._scorer = _SplitScorer(ranks, model, limits.outputs)
        self._last: Forward | None = None  # a follower's, whose rows the leader may want scored
        ranks.duties |= {"round": self._repeat, "head": self._score, "images": self._share_images}
        ranks.forget_graphs = self._rounds.forget

    def run(
        self,
        windows: Sequence[Window],
        meanwhile: Meanwhile = lambda taps, draws: None,
        started: Started[Forward] | None = None,
    ) -> Round:
        round_ = super().run(windows, meanwhile, started)
        self.ranks.check()
        return round_

    def _place_images(self, windows: Sequence[Window]) -> None:
        super()._place_images(windows)
        if any(window.images for window in windows):
            with self.ranks.together("images", rows := sum(len(window.tokens) for window in windows)):
                self._share_images(rows)

    def _share_images(self, rows: int) -> None:
        assert self._images
        self.ranks.broadcast(self._images.rows[:rows])

    def _repeat(self, rows: int, outputs: int, layout: str) -> None:
        self._last = None  # which makes room
        self._last = self._rounds.repeat(rows, outputs, layout)

    def _score(self, rows: list[int]) -> None:
        assert self._last
        PromptScorer.logits(self._scorer, self._last.x, rows)


class SplitLanes(Lanes):
    """The leader's loop. Its followers end with it, and it ends with any of them, even while it is idle."""

    runner: SplitRunner

    def stats(self) -> Stats:
        self.runner.ranks.check()
        return super().stats()

    def close(self) -> None:
        super().close()
        self.runner.ranks.close()

"""Shares a run's time between writing replies, training on them and making checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Event

import numpy as np
from torch import Tensor

from lanewise.core.drafters.training.folder import DrafterFolder, History
from lanewise.core.drafters.training.trainer import Trainer
from lanewise.core.messages.protocol import Report
from lanewise.core.startup.training import Workshop
from lanewise.training.writer import Writer

Clock = Callable[[], float]

_WRITING_SHARE = 0.45  # of the time
_TURN_SHARE, _LONGEST_TURN_S = 0.12, 60.0  # of writing
_EARLY_TRAINING = 0.2  # for each second of writing, while all that was written can be kept for later
_CHECKPOINT_S = 30.0
_CHECKPOINT_SHARE = 0.05  # of the time, at most
_LINE_S = 15.0


@dataclass(frozen=True)
class Surroundings:
    """What a run has of the world outside it."""

    clock: Clock
    report: Report
    stop: Event  # is set to end the run early, with a checkpoint


class Session:
    """Writes ahead for as long as the store keeps everything, so that each step draws from as much as can be.

    It still trains a little between turns of writing, so that an early end leaves a drafter.
    """

    def __init__(
        self,
        workshop: Workshop,
        writer: Writer,
        make_trainer: Callable[[Tensor], Trainer],
        folder: DrafterFolder,
        seconds: float,
        surroundings: Surroundings,
    ) -> None:
        self._store, self._recipe, self._writer = workshop.store, workshop.recipe, writer
        self._make_trainer, self._folder, self._seconds = make_trainer, folder, seconds
        self._clock, self._report, self._stop = surroundings.clock, surroundings.report, surroundings.stop
        self._before = folder.history or History()
        self._trainer: Trainer | None = None  # made once there are taps to size it by
        self._rng = np.random.default_rng(self._before.steps)
        self._started = self._now = self._saved_at = self._shown_at = self._clock()
        self._writing_s = self._training_s = self._saving_s = 0.0
        self._saved_steps, self._loss = 0, ""

    def run(self) -> None:
        while self._writing_left_s > 0 and not self._stop.is_set():
            written_s = self._write()
            if self._writing_left_s > 0 and self._store.samples:
                later = (self._left_s - self._writing_left_s) / self._writing_left_s
                self._train(written_s * (later if self._store.overflowed else _EARLY_TRAINING))
        while not (self._writer.has_material or self._stop.is_set()):
            self._writer.advance()
            self._tick("writing")
        self._writer.finish()
        self._train(self._left_s - self._saving_s)
        self._save()
        self._show("stopped" if self._stop.is_set() else "done")

    @property
    def _left_s(self) -> float:
        return self._seconds - (self._now - self._started)

    @property
    def _writing_left_s(self) -> float:
        return min(_WRITING_SHARE * self._seconds - self._writing_s, self._left_s)

    def _write(self) -> float:
        """A turn, which ends before its replies could push each other out. Returns its seconds."""
        start, rows = self._now, self._store.written_rows + self._store.capacity // 3
        end = start + min(_TURN_SHARE * self._seconds, _LONGEST_TURN_S, self._writing_left_s)
        while True:
            self._writer.advance()
            self._writing_s += self._tick("writing")
            if self._now >= end or self._store.written_rows >= rows or self._stop.is_set():
                return self._now - start

    def _train(self, seconds: float) -> None:
        """At least one step, unless the run was stopped."""
        end = self._now + seconds
        while not self._stop.is_set():
            trainer = self._trainer = self._trainer or self._make_trainer(self._store.tap_sizes())
            ahead_s = max(self._left_s - max(self._writing_left_s, 0), 1e-9)
            trainer.step(self._store.batch(self._recipe, self._rng), self._training_s / (self._training_s + ahead_s))
            self._training_s += self._tick("training")
            over, pause_s = self._now >= end, max(_CHECKPOINT_S, self._saving_s / _CHECKPOINT_SHARE)
            if self._now - self._saved_at >= pause_s or (over and not self._folder.history):
                self._save()
            if over:
                return

    def _save(self) -> None:
        if not self._trainer or self._trainer.steps == self._saved_steps:
            return
        before, start, steps = self._before, self._now, self._trainer.steps
        seconds = round(before.seconds + start - self._started, 1)
        history = History(before.steps + steps, before.reply_tokens + self._store.reply_tokens, seconds)
        self._folder.save(self._recipe.sizes, self._recipe.config, self._trainer.weights(), history)
        self._saved_at = self._now = self._clock()
        self._saving_s, self._saved_steps = self._now - start, steps

    def _tick(self, doing: str) -> float:
        """The seconds since the last look at the clock."""
        before, self._now = self._now, self._clock()
        if self._now - self._shown_at >= min(_LINE_S, self._seconds / 5):
            self._show(doing)
        return self._now - before

    def _show(self, doing: str) -> None:
        self._shown_at, steps = self._now, self._trainer.steps if self._trainer else 0
        if self._trainer and (loss := self._trainer.mean_loss()) is not None:
            self._loss = f", loss {loss:.2f}"
        times = f"{as_time(self._now - self._started)} of {as_time(self._seconds)}"
        self._report(f"{times}  {doing:<8}  {self._store.reply_tokens:,} reply tokens, {steps:,} steps{self._loss}")


def as_time(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))

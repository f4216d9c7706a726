"""Keeps the target's streams busy with replies, whose taps go to the store."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from lanewise.bench.acceptance import LoopFinder
from lanewise.bench.workloads import advance
from lanewise.core.errors import SetupError
from lanewise.core.messages.request import Request
from lanewise.core.startup.training import Workshop
from lanewise.training.prompts import Question

_WAVE = 8  # new streams wait for one in so many to be free: a round that reads a prompt is too wide to be recorded
_PATIENCE = 256  # replies that may give no sample, before the first that does


@dataclass
class _Running:
    question: Question | None
    tokens: list[int] = field(default_factory=list)
    finder: LoopFinder = field(default_factory=LoopFinder)


class Writer:
    def __init__(self, workshop: Workshop, prompts: Iterator[Request | Question]) -> None:
        self._workshop, self._lanes, self._prompts = workshop, workshop.lanes, prompts
        self._running: dict[int, _Running] = {}
        self._asked: deque[Request] = deque()  # the answers to questions that have been written
        self._ids, self._replies = count(), 0

    @property
    def has_material(self) -> bool:
        """Whether there would be a sample after `finish`."""
        begun = (each.question is None and len(each.tokens) > 1 for each in self._running.values())
        return bool(self._workshop.store.samples) or any(begun)

    def advance(self) -> None:
        """Run a round. A reply that loops is ended, since the rest of it would crowd out all else."""
        free = (streams := self._lanes.summary.parallel) - len(self._running)
        for _ in range(free if free * _WAVE >= streams else 0):
            self._start(self._asked.popleft() if self._asked else next(self._prompts))
        for update in advance(self._lanes):
            running = self._running[update.stream_id]
            running.tokens += update.tokens
            if update.finish or any(map(running.finder.loops_with, update.tokens)):
                self._end(update.stream_id)
        if self._replies > _PATIENCE and not self.has_material:
            raise SetupError(f"{self._lanes.summary.name} ends every reply at once, so there is nothing to train on")

    def finish(self) -> None:
        """Make samples of the replies as far as they have come."""
        for stream_id in list(self._running):
            self._end(stream_id)

    def _start(self, prompt: Request | Question) -> None:
        self._running[stream_id := next(self._ids)] = _Running(prompt if isinstance(prompt, Question) else None)
        if isinstance(prompt, Question):
            self._lanes.submit(stream_id, replace(prompt.request, cache=False))
            return
        # The cache gives no row that is to be scored, so scoring the prompt's end makes sure of its taps.
        recipe = self._workshop.recipe
        unneeded = len(prompt.prompt) - recipe.reach if self._lanes.cache else 0
        request = replace(prompt, max_tokens=recipe.reply_tokens, cache=False)
        self._lanes.submit(stream_id, replace(request, cache=True, score_from=unneeded) if unneeded > 0 else request)

    def _end(self, stream_id: int) -> None:
        running = self._running.pop(stream_id)
        self._lanes.cancel(stream_id)
        self._workshop.recorder.finish(stream_id)
        if running.question is None:
            self._replies += 1
        elif answer := running.question.then(running.tokens):
            self._asked.append(answer)

"""Lanes over a fake model, whose rounds take what a cost curve says on a clock that nothing else moves."""

import random
from types import SimpleNamespace

import torch

from lanewise.core.lanes.calibration import calibrate
from lanewise.core.lanes.chunks import ChunkSizer
from lanewise.core.lanes.costs import FREE_ROWS, Costs
from lanewise.core.lanes.drafts import Drafter, chain
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.scheduler import Scheduler
from lanewise.core.memory.pool import StatePool
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.messages.summary import Summary
from lanewise.core.state.kinds import Pages
from lanewise.core.state.limits import Limits

VOCAB = 1000


def following(history):
    """The fake model's next token depends on all before it, so a wrong commit shows."""
    return hash(tuple(history)) % VOCAB


def continuation(history, count):
    history = list(history)
    for _ in range(count):
        history.append(following(history))
    return history[len(history) - count :]


class Clock:
    def __init__(self):
        self.ms = 0.0

    def __call__(self):
        return self.ms / 1e3


class FakeOps:
    device, cache_type = torch.device("cpu"), torch.float32

    def record(self, work):
        return None, None


class FakeRunner:
    tower, choice_rows = None, 0

    def __init__(self, limits, clock, curve, buckets):
        self.limits, self.buckets, self.pool = limits, buckets, StatePool([Pages((0,), 1)], limits, FakeOps())
        self.sampler = SimpleNamespace(open=lambda *_: None, count=lambda *_: None)
        self.curve, self.rounds, self.histories, self._clock = curve, [], {}, clock

    def run(self, windows, meanwhile, started):
        meanwhile({}, None)
        self.rounds.append([len(window.tokens) for window in windows])
        self._clock.ms += self.curve(len(windows), sum(self.rounds[-1]))
        outputs = [range(len(window.tokens) - window.outputs, len(window.tokens)) for window in windows]
        draws = [[following(self._path(w, row)) for row in rows] for w, rows in zip(windows, outputs, strict=True)]
        outcomes = [SimpleNamespace(tokens=tokens, logprobs=[-t for t in tokens]) for tokens in draws]
        return SimpleNamespace(outcomes=outcomes, taps={}, download=None)

    def commit(self, round_, last_rows):
        for window, row in last_rows.items():
            self.histories[window.allocation] = self._path(window, row)
            window.allocation.length = len(self.histories[window.allocation])
        return [SimpleNamespace(drafts=len(window.path(row)) - window.certain) for window, row in last_rows.items()]

    def _path(self, window, row):
        return self.histories.get(window.allocation, []) + [window.tokens[index] for index in window.path(row)]


class FakeDrafter(Drafter):
    """Drafts chains whose tokens are right at `rate(stream)`, says so, and takes `ms` to do it."""

    name = "fake"

    def __init__(self, clock, rate, ms=0.0, depth=15):
        self.rate, self.costly, self.calls = rate, ms > 0, []
        self._clock, self._ms, self._depth, self._rng = clock, ms, depth, random.Random(0)

    def propose(self, depths, prices):
        self._clock.ms += self._ms
        self.calls.append([stream.id for stream in depths])
        truths = {stream: continuation(stream.tokens, min(depth, self._depth)) for stream, depth in depths.items()}
        return {
            stream: chain([token + (self._rng.random() >= self.rate(stream)) for token in truth], self.rate(stream))
            for stream, truth in truths.items()
        }


def fake_lanes(
    clock=None, drafters=(), curve=None, buckets=(1, 2, 4, 8, 16, 32, 64), tokenizer=None, paced=False, **bounds
):
    """Given a curve of (streams, rows) to milliseconds, they are calibrated. Otherwise rows are free."""
    clock = clock or Clock()
    defaults = {"streams": 8, "context": 4096, "cache_tokens": 1 << 15, "rows": 256, "mixed_rows": 32}
    limits = Limits(**defaults | {"drafts": 64, "depth": 31, "outputs": 256} | bounds)
    runner = FakeRunner(limits, clock, curve or (lambda streams, rows: 1.0), buckets)
    summary = Summary("fake", "fake", "cpu", VOCAB, limits.context, limits.streams, (), 0, 0, 0, 0, limits.cache_tokens)
    table = calibrate(runner, drafters, summary, limits.depth, clock) if curve else FREE_ROWS
    if curve:
        clock.ms, runner.rounds = 0.0, []
        for drafter in drafters:
            drafter.calls = []
    return Lanes(
        runner,
        Scheduler(limits, drafters, Costs(table), clock, ChunkSizer(limits, buckets) if paced else None),
        tokenizer,
        summary,
    )


def request(prompt=(1, 2, 3), max_tokens=40, **fields):
    return Request(tuple(prompt), Sampling(0), max_tokens, **fields)

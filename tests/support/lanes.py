"""Runs real lanes with scripted drafts and arrivals, and notes the logits of every row."""

import random
from dataclasses import dataclass, field, replace

import torch

from lanewise.core.lanes.drafts import Drafter, Node
from lanewise.core.lanes.loop import Lanes
from lanewise.core.lanes.planner import Planner
from lanewise.core.lanes.request import Request, Sampling


class ScriptedDrafter(Drafter):
    """Knows each prompt's plain reply, and hides part of it among planted errors."""

    name = "scripted"

    def __init__(self, replies, vocab, seed, branches=True, survival=0.8):
        self._replies, self._vocab, self._rng = replies, vocab, random.Random(seed)
        self._branches, self._survival = branches, survival

    def open(self, stream):
        pass

    def close(self, stream):
        pass

    def absorb(self, paths, taps):
        pass

    def propose(self, depths):
        return {
            stream: self._grow(self._truth(stream)[: self._rng.randint(0, depth)], 1.0)
            for stream, depth in depths.items()
        }

    def _truth(self, stream):
        return self._replies[stream.id][len(stream.tokens) - len(stream.request.prompt) :]

    def _grow(self, truth, chance):
        """The right token is seldom ranked first, so the accepted path runs down side branches."""
        if not truth:
            return []
        rng, forest = self._rng, []
        tokens = [truth[0] if rng.random() < self._survival else rng.randrange(self._vocab)]
        tokens += [rng.randrange(self._vocab) for _ in range(rng.choice([0, 0, 1, 2]) if self._branches else 0)]
        for index, token in enumerate(tokens):
            own = chance * rng.uniform(0.8, 1)
            forest.append(Node(token, own, self._grow(truth[1:] if index == 0 else truth[1 : rng.randint(1, 2)], own)))
        return forest


@dataclass
class Trace:
    """What one request came to."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    finish: object = None
    error: str | None = None
    logits: dict = field(default_factory=dict)  # by the tokens that each row followed, itself included


def replanned(lanes, drafters=(), rows=None):
    """The same model and state under another policy: every draft that fits, and prompt chunks of so many rows."""
    limits = replace(lanes.runner.limits, rows=rows or lanes.runner.limits.rows)
    planner = Planner(limits, min(limits.rows, lanes.runner.model.ops.mixed_rows), drafters, lambda rows: 1.0)
    return Lanes(lanes.runner, planner, drafters, lanes.tokenizer, lanes.summary)


def trace(lanes, requests, arrivals=None):
    """Run requests to their ends. Each joins in the round that `arrivals` gives it; ids are their places."""
    traces = [Trace() for _ in requests]

    def observe(stream, window, outcome):
        committed, size = stream.tokens[: stream.seat.length], len(window.tokens)
        for output, row in enumerate(range(size - window.outputs, size)):
            context = (*committed, *(window.tokens[index] for index in window.path(row)))
            traces[stream.id].logits[context] = outcome.logits[output].clone()

    lanes.observer = observe
    due, round_ = dict(enumerate(arrivals or [0] * len(requests))), 0
    while due or lanes.busy:
        for index in [index for index, arrival in due.items() if arrival <= round_]:
            lanes.submit(index, requests[index])
            del due[index]
        for update in lanes.advance():
            found = traces[update.stream_id]
            found.tokens += update.tokens
            found.logprobs += update.logprobs
            found.text += update.text
            found.finish, found.error = update.finish, update.error
        round_ += 1
    lanes.observer = None
    return traces


def scored(lanes, tokens):
    """The logits after each of these tokens, from reading them as a prompt."""
    (found,) = trace(lanes, [Request(tuple(tokens), Sampling(0), score=True)])
    return found.logits


def assert_same_reply(got, plain):
    assert (got.tokens, got.logprobs, got.finish.reason) == (plain.tokens, plain.logprobs, plain.finish.reason)
    assert_same_logits(plain.logits, got.logits)


def assert_same_logits(some, others):
    for context, logits in some.items():
        assert torch.equal(logits, others[context]), f"after {len(context)} tokens"

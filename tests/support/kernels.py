"""Drives a kernel that keeps state through rounds, as the runner would, with inputs that follow from token ids."""

import random

import torch

from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits
from lanewise.core.state.store import Store, reach_of

TOKENS = 50


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(got, expected):
    return float((got.cpu().double() - expected).norm() / expected.norm())


def tolerance(ops):
    """Of a result's norm: a few roundings of the type that the back end multiplies in."""
    return 4 * torch.finfo(torch.float16).eps if ops.kind == "gpu" else 32 * torch.finfo(torch.float32).eps


class Rounds:
    """`kernel(tokens, pools, layout)` gives a result for each row. Every result is noted with its row's context."""

    def __init__(self, ops, kinds, kernel, context=1024):
        self.limits = Limits(3, context, 3 * context, rows=3 * context, drafts=36, depth=12, outputs=0)
        self._store, self._ops, self._reach = Store(kinds, self.limits, ops), ops, reach_of(kinds)
        for pool in self._store.pools.values():
            pool.data.fill_(torch.nan)
        self._kernel = kernel
        self.results = []

    def run(self, lengths, seed, chunk, drafts=12):
        """Streams of random chunks and trees, each kept down to a random row, until they reach their lengths."""
        rng = random.Random(seed)
        streams = {self._store.open(self.limits.context): ([], length) for length in lengths}
        while live := [seat for seat, (_, length) in streams.items() if seat.length < length]:
            windows = [_random_window(rng, seat, streams[seat][1] - seat.length, chunk, drafts) for seat in live]
            kept = self.round({window: streams[window.seat][0] for window in windows}, rng.randrange(3), rng)
            for window, row in kept.items():
                streams[window.seat][0].extend(window.tokens[index] for index in window.path(row))
        for seat in streams:
            self._store.close(seat)
        return self.results

    def whole(self, tokens):
        """The results of one sequence in one round."""
        seat, noted = self._store.open(self.limits.context), len(self.results)
        self.round({Window(seat, tokens): []}, 0, random.Random(0))
        self._store.close(seat)
        results, self.results[noted:] = self.results[noted:], []
        return torch.stack([result for _, result in results])

    def round(self, contexts, padding, rng):
        rows = sum(len(window.tokens) for window in contexts)
        batch = Batch(rows + padding, 0, self.limits, self._reach, self._ops.device)
        batch.fill(list(contexts))
        results = iter(self._kernel(batch.layout.tokens.long(), self._store.pools, batch.layout).cpu())
        for window, context in contexts.items():
            for row in range(len(window.tokens)):
                self.results.append(((*context, *(window.tokens[index] for index in window.path(row))), next(results)))
        kept = {window: rng.randrange(window.certain - 1, len(window.tokens)) for window in contexts}
        self._store.commit([batch.kept(window, row) for window, row in kept.items()])
        return kept


def _random_window(rng, seat, room, chunk, drafts):
    if rng.random() < 0.5:
        return Window(seat, [rng.randrange(TOKENS) for _ in range(min(rng.randint(1, chunk), room))])
    parents = [row if rng.random() < 0.6 else rng.randint(0, row) for row in range(rng.randint(0, drafts))]
    return Window(seat, [rng.randrange(TOKENS) for _ in range(len(parents) + 1)], parents)


def by_sequence(results):
    """Groups noted results under the longest sequences that they lie on: (tokens, [(position, result), ...])."""
    groups, leaf = {}, ()
    for context, result in sorted(results, key=lambda noted: noted[0], reverse=True):
        if leaf[: len(context)] != context:
            leaf = context
        groups.setdefault(leaf, []).append((len(context) - 1, result))
    return list(groups.items())

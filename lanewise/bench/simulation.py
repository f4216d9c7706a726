"""Drafted speed on random weights, where a real drafter is never right."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanewise.core.drafters.acceptance import Acceptance
from lanewise.core.drafters.blocks import MaskedDrafter
from lanewise.core.lanes.drafts import Drafter, Node, Prices, chain
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import AcceptedPath


class SimulatedDrafter(Drafter):
    """Runs the real drafter, then replaces its tokens by the plain reply, each left right with the survival's chance.

    The scheduler is not told that chance: it is learned from the rounds, as a real drafter's would be. A random
    model's tokens spread over the whole vocabulary, so the drafter is held to any short head, as code would hold it.
    """

    name = "simulated"
    costly = True

    def __init__(self, real: MaskedDrafter[Any], replies: Sequence[Sequence[int]], survival: float, vocab: int) -> None:
        self._real, self._replies, self._survival, self._vocab = real, replies, survival, vocab
        self.pool, real.wary_tokens = real.pool, 0
        self._rng, self._acceptance = random.Random(0), Acceptance(0.7, memory=0.98)
        self._guessed: dict[Stream, tuple[int, list[int]]] = {}

    def open(self, stream: Stream) -> None:
        self._real.open(stream)

    def close(self, stream: Stream) -> None:
        self._real.close(stream)

    def stage_taps(self, taps: Mapping[int, Tensor], windows: Mapping[Stream, Window]) -> None:
        self._real.stage_taps(taps, windows)

    def draft_ahead(self, draws: Tensor) -> None:
        self._real.draft_ahead(draws)

    def absorb(self, paths: Mapping[Stream, AcceptedPath], taps: Mapping[int, Tensor]) -> None:
        self._real.absorb(paths, taps)
        for stream, (start, guessed) in self._guessed.items():
            self._acceptance.learn(guessed, stream.tokens[start:])
        self._guessed = {}

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        self._real.catch_up(lengths)

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        self._real.propose(depths, prices)
        self._guess(depths, self._real.guesses)
        return {stream: chain(guessed, self._acceptance.rate) for stream, (_, guessed) in self._guessed.items()}

    def propose_on_device(self, depths: Mapping[Stream, int]) -> Tensor | None:
        """The real trees are grown, and then written over. The nodes beyond a chain have no chance."""
        if (trees := self._real.propose_on_device(depths)) is None:
            return None
        self._guess(depths, min(self._real.guesses, trees.shape[2]))
        chains = np.zeros(trees.shape, np.float32)
        for own, stream in zip(chains, depths, strict=True):
            parents = np.arange(len(guessed := self._guessed[stream][1]))
            own[:, : len(guessed)] = self._acceptance.rate ** (parents + 1), guessed, parents
        return trees.copy_(torch.from_numpy(chains), non_blocking=True)

    def _guess(self, depths: Mapping[Stream, int], most: int) -> None:
        for stream, depth in depths.items():
            truth = self._replies[stream.id][len(stream.tokens) - len(stream.request.prompt) :]
            guessed = [self._spoil(token) for token in truth[: min(depth, most)]]
            self._guessed[stream] = len(stream.tokens), guessed

    def _spoil(self, token: int) -> int:
        return token if self._rng.random() < self._survival else (token + 1) % self._vocab

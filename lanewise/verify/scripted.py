"""Drafts that are often right on any model, random weights included."""

import random
from collections.abc import Mapping, Sequence

from lanewise.core.lanes.drafts import Drafter, Node, Prices
from lanewise.core.lanes.stream import Stream

_SURVIVAL = 0.8  # the chance that a draft on the reply's path is left right


class ScriptedDrafter(Drafter):
    """Knows the plain reply of each stream id, and hides part of it among planted errors."""

    name = "scripted"

    def __init__(self, replies: Sequence[Sequence[int]], vocab: int, seed: int, branches: bool = True) -> None:
        self._replies, self._vocab, self._branches = replies, vocab, branches
        self._rng = random.Random(seed)

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        return {
            stream: self._grow(self._truth(stream)[: self._rng.randint(0, depth)], 1.0)
            for stream, depth in depths.items()
        }

    def _truth(self, stream: Stream) -> Sequence[int]:
        return self._replies[stream.id][len(stream.tokens) - len(stream.request.prompt) :]

    def _grow(self, truth: Sequence[int], chance: float) -> list[Node]:
        """The right token is often not ranked first, so the accepted path runs down side branches."""
        if not truth:
            return []
        rng, forest = self._rng, []
        tokens = [truth[0] if rng.random() < _SURVIVAL else rng.randrange(self._vocab)]
        tokens += [rng.randrange(self._vocab) for _ in range(rng.choice([0, 0, 1, 2]) if self._branches else 0)]
        for index, token in enumerate(tokens):
            own = chance * rng.uniform(0.8, 1)
            forest.append(Node(token, own, self._grow(truth[1:] if index == 0 else truth[1 : rng.randint(1, 2)], own)))
        return sorted(forest, key=lambda node: -node.chance)

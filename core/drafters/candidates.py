"""From a drafter's logits to its likeliest tokens, and the trees that they make."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.kernels.reference import noise_at
from lanewise.core.lanes.drafts import Node
from lanewise.core.lanes.request import Sampling

WIDTH = 8  # candidates for each token
_GROUP = 128
_NOISE_WEIGHT = 0.8  # under 1, since the drafter's logits are not quite the target's
_EDGES = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95])
_MEMORY = 0.995  # of the evidence so far, at each token that is judged


@dataclass(frozen=True)
class Candidates:
    """For some tokens of a reply, likeliest first."""

    tokens: NDArray[np.int64]  # [tokens, WIDTH]
    beliefs: NDArray[np.float64]  # the drafter's own probabilities

    def __getitem__(self, rows: slice) -> "Candidates":
        return Candidates(self.tokens[rows], self.beliefs[rows])


def candidates(logits: Tensor, draws: Sequence[tuple[Sampling, int]]) -> Candidates:
    """Each row guesses a draw with these settings at this position, whose noise is known beforehand."""
    values, ids = _highest(logits[: len(draws)])
    tokens, scores = ids.cpu().numpy(), np.nan_to_num(values.cpu().numpy()).astype(np.float64)
    temperatures = np.array([sampling.temperature for sampling, _ in draws])
    if temperatures.any():
        seeds = np.array([sampling.seed % 2**64 for sampling, _ in draws], np.uint64)
        positions = np.array([position for _, position in draws])
        scores += _NOISE_WEIGHT * temperatures[:, None] * noise_at(seeds[:, None], positions[:, None], tokens)
    order = np.argsort(-scores, 1)
    scores = np.take_along_axis(scores, order, 1)
    weights = np.exp(scores - scores[:, :1])
    return Candidates(np.take_along_axis(tokens, order, 1), weights / weights.sum(1, keepdims=True))


def _highest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The highest logits lie in the groups with the highest maxima, and those are much quicker to find."""
    rows, vocab = logits.shape
    if vocab % _GROUP or vocab < WIDTH * _GROUP:
        values, ids = logits.topk(min(WIDTH, vocab))
        return values, ids
    groups = logits.view(rows, -1, _GROUP)
    best = groups.amax(2).topk(WIDTH, sorted=False).indices
    values, places = groups.gather(1, best[..., None].expand(-1, -1, _GROUP)).flatten(1).topk(WIDTH, sorted=False)
    return values, best.gather(1, places // _GROUP) * _GROUP + places % _GROUP


class Confidence:
    """Learns how far a drafter's beliefs can be trusted: how often those of each size come true."""

    def __init__(self) -> None:
        self._believed, self._came_true = np.zeros((2, len(_EDGES) + 1))

    def chances(self, guesses: Candidates) -> NDArray[np.float64]:
        """For each candidate, the chance that it comes if all before it did."""
        trust = (self._came_true + 1) / (self._believed + 1)
        chances = np.minimum.accumulate(guesses.beliefs * trust[_EDGES.searchsorted(guesses.beliefs)], 1)
        return np.asarray(chances / np.maximum(chances.sum(1, keepdims=True), 1))

    def learn(self, guesses: Candidates, actual: Sequence[int]) -> None:
        count = min(len(actual), len(guesses.tokens))
        beliefs, hits = guesses.beliefs[:count].ravel(), guesses.tokens[:count] == np.array(actual[:count])[:, None]
        bins, fade = _EDGES.searchsorted(beliefs), _MEMORY**count
        self._believed = fade * self._believed + np.bincount(bins, beliefs, len(self._believed))
        self._came_true = fade * self._came_true + np.bincount(bins, hits.ravel(), len(self._believed))


def best_first(tokens: list[list[int]], chances: list[list[float]], budget: int, chained: bool = False) -> list[Node]:
    """The `budget` likeliest paths through the candidates of each depth, which makes the most expected tokens.

    If `chained`, a depth's candidates were guessed after the first of the depth before, and follow that one alone.
    """
    root = Node(-1, 1.0)
    heap = [(-chances[0][0], 0, 0, 0, root)]
    for order in range(1, budget + 1):
        if not heap:
            break
        negated, _, depth, rank, parent = heapq.heappop(heap)
        parent.children.append(node := Node(tokens[depth][rank], -negated))
        if rank + 1 < len(tokens[depth]):
            heapq.heappush(heap, (-parent.chance * chances[depth][rank + 1], 2 * order + 1, depth, rank + 1, parent))
        if depth + 1 < len(tokens) and not (chained and rank):
            heapq.heappush(heap, (negated * chances[depth + 1][0], 2 * order, depth + 1, 0, node))
    return root.children

"""From a drafter's likeliest tokens to their chances, and the trees that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.kernels.reference import noise_at, noise_keys
from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.drafts import Node
from lanewise.core.messages.request import Sampling

WIDTH = 8  # candidates for each token
LARGEST = 1e38  # of a score, so that differences are finite
NOISE_WEIGHT = 0.8  # under 1, since the drafter's logits are not quite the target's
EDGES = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95])
_MEMORY = 0.995  # of the evidence so far, at each token that is judged

Draw = tuple[Sampling, int]  # the settings and position of a draw that is guessed, whose noise is known beforehand


@dataclass(frozen=True)
class Candidates:
    """A row holds the candidates for one token of a reply, likeliest first. Row 0 is for the next token."""

    tokens: NDArray[np.int64]  # [rows, WIDTH]
    beliefs: NDArray[np.float64]  # the drafter's own probabilities
    follows: NDArray[np.int64] | None = None  # the row after each, if not simply the next; past the last if none

    def __getitem__(self, rows: slice | list[int]) -> "Candidates":
        """These rows, each followed by the next."""
        return Candidates(self.tokens[rows], self.beliefs[rows])

    def along(self, actual: Sequence[int]) -> "Candidates":
        """The rows that were guesses at these tokens. What was guessed after another token says nothing."""
        if self.follows is None:
            return self
        rows = [0]
        for token in actual:
            after = self.follows[rows[-1], self.tokens[rows[-1]] == token]
            if not len(after) or after[0] >= len(self.tokens):
                break
            rows.append(after[0])
        return self[rows]


def candidates(found: Tensor, draws: Sequence[Draw]) -> Candidates:
    """Each row of `likeliest` tokens guesses one of the draws."""
    return downloaded(Download(found), draws)


def downloaded(download: Download, draws: Sequence[Draw]) -> Candidates:
    """The same, from a download of those tokens."""
    lean = leanings(draws)
    (rows,) = download.wait()
    tokens = rows[: len(draws), 1].astype(np.int64)
    return ranked(tokens, rows[: len(draws), 0] + lean(tokens))


def leanings(draws: Sequence[Draw]) -> Callable[[NDArray[np.int64]], NDArray[np.float64]]:
    """What each draw's noise adds to the scores of a row of tokens. Most of that is done before they are known."""
    weights = NOISE_WEIGHT * np.array([sampling.temperature for sampling, _ in draws])[:, None]
    if not weights.any():
        return lambda tokens: np.zeros(tokens.shape)
    seeds = np.array([sampling.seed % 2**64 for sampling, _ in draws], np.uint64)
    keys = noise_keys(seeds, np.array([position for _, position in draws]))[:, None]
    return lambda tokens: weights * noise_at(keys, tokens)


def ranked(
    tokens: NDArray[np.int64], scores: NDArray[np.float64], follows: NDArray[np.int64] | None = None
) -> Candidates:
    scores = np.fmin(np.fmax(scores, -LARGEST), LARGEST)  # which also replaces NaN
    order = (-scores).argsort(1) + np.arange(0, scores.size, scores.shape[1])[:, None]
    scores = scores.take(order)
    weights = np.exp(scores - scores[:, :1])
    beliefs = weights / weights.sum(1, keepdims=True)
    return Candidates(tokens.take(order), beliefs, None if follows is None else follows.take(order))


class Confidence:
    """Learns how far a drafter's beliefs can be trusted: how often those of each size come true."""

    def __init__(self) -> None:
        self._believed, self._came_true = np.zeros((2, len(EDGES) + 1))

    @property
    def trust(self) -> NDArray[np.float64]:
        """The factor for the beliefs between each two edges."""
        return (self._came_true + 1) / (self._believed + 1)

    def chances(self, guesses: Candidates) -> NDArray[np.float64]:
        """For each candidate, the chance that it comes if all before it did."""
        return chances_of(guesses, self.trust)

    def learn(self, guesses: Candidates, actual: Sequence[int]) -> None:
        count = min(len(actual), len(guesses.tokens))
        beliefs, hits = guesses.beliefs[:count].ravel(), guesses.tokens[:count] == np.array(actual[:count])[:, None]
        bins, fade = EDGES.searchsorted(beliefs), _MEMORY**count
        self._believed = fade * self._believed + np.bincount(bins, beliefs, len(self._believed))
        self._came_true = fade * self._came_true + np.bincount(bins, hits.ravel(), len(self._believed))


def chances_of(guesses: Candidates, trust: NDArray[np.float64]) -> NDArray[np.float64]:
    """The beliefs under this trust, kept falling and to a sum of at most 1."""
    chances = np.minimum.accumulate(guesses.beliefs * trust[EDGES.searchsorted(guesses.beliefs)], 1)
    return np.asarray(chances / np.maximum(chances.sum(1, keepdims=True), 1))


def best_first(guesses: Candidates, chances: NDArray[np.float64], budget: int, deepest: int) -> list[Node]:
    """The `budget` likeliest paths of at most `deepest` candidates, which makes the most expected tokens."""
    return likeliest_paths(guesses, chances, budget, deepest)[0].children


def likeliest_paths(guesses: Candidates, chances: NDArray[np.float64], budget: int, deepest: int) -> list[Node]:
    """The nodes of that tree, likeliest first, after one for the pending token."""
    nodes, (rows, width) = [Node(-1, 1.0)], chances.shape
    tokens, chance_at, follows = guesses.tokens.tolist(), chances.tolist(), guesses.follows
    heap = [(-chance_at[0][0], 0, 1, 0, 0, nodes[0])]
    for order in range(2, 2 * budget + 1, 2):
        if not heap:
            break
        negated, _, depth, row, rank, parent = heappop(heap)
        parent.children.append(node := Node(tokens[row][rank], -negated, []))
        nodes.append(node)
        if rank + 1 < width:
            heappush(heap, (-parent.chance * chance_at[row][rank + 1], order + 1, depth, row, rank + 1, parent))
        if depth < deepest and (below := row + 1 if follows is None else follows.item(row, rank)) < rows:
            heappush(heap, (negated * chance_at[below][0], order, depth + 1, below, 0, node))
    return nodes

"""Which chunks are most worth keeping."""

import numpy as np
from numpy.typing import NDArray

from lanewise.core.compression.chunks import CHUNK, Chunks

_SMOOTHING = CHUNK + 1  # tokens; so wide that a sentence across two chunks lifts both
_ENDS = 3, 24  # the depths to which a recent passage's ends are kept: always, and if there is room
_QUESTION = 96  # the last tokens, whose 4-grams are looked for in the rest
_ECHOES = ((2048, 8, 32), (1024, 4, 16), (0, 2, 8))  # from so many chunks: the radius, and the most occurrences


def essential(chunks: Chunks) -> NDArray[np.bool_]:
    return ~chunks.cuttable | (chunks.depths < _ENDS[0])


def ranked(chunks: Chunks, scores: NDArray[np.float32], budget: int) -> NDArray[np.intp]:
    """The other chunks, best first: the ends, then those that the question echoes, then by the scores of their tokens.

    Ends and echoes each get about a third of a budget of so many tokens at most.
    """
    free, share = ~essential(chunks), budget // CHUNK // 3
    means = np.add.reduceat(_smoothed(scores), np.cumsum(chunks.sizes) - chunks.sizes) / chunks.sizes
    ends = _best(-chunks.depths, free & (chunks.depths < _ENDS[1]), share - int((chunks.cuttable & ~free).sum()))
    echoes = _echoes(chunks)
    order = np.concatenate([ends, _best(echoes, free & (echoes > 0), share), _best(means, free, len(free))])
    return order[np.sort(np.unique(order, return_index=True)[1])]


def _best(merits: NDArray[np.float64], among: NDArray[np.bool_], count: int) -> NDArray[np.intp]:
    candidates = np.flatnonzero(among)
    return candidates[np.argsort(-merits[candidates], kind="stable")[: max(count, 0)]]


def _smoothed(scores: NDArray[np.float32]) -> NDArray[np.float64]:
    window = np.ones(_SMOOTHING)
    return _spread(scores.astype(float), window) / _spread(np.ones(len(scores)), window)


def _spread(values: NDArray[np.float64], window: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.convolve(values, window)[len(window) // 2 :][: len(values)].astype(float)


def _echoes(chunks: Chunks) -> NDArray[np.float64]:
    """How near each chunk is to the question's 4-grams. Rare ones weigh more, and common ones nothing."""
    tokens, count = chunks.tokens, len(chunks.sizes)
    radius, most = next((radius, most) for least, radius, most in _ECHOES if count >= least)
    grams = tokens[:-3] << 45 ^ tokens[1:-2] << 30 ^ tokens[2:-1] << 15 ^ tokens[3:]
    places = np.flatnonzero(np.isin(grams[:-_QUESTION], grams[3 - _QUESTION :]))
    _, which, occurrences = np.unique(grams[places], return_inverse=True, return_counts=True)
    owners = np.searchsorted(np.cumsum(chunks.sizes), places, side="right")
    weights = np.bincount(owners, ((occurrences <= most) / occurrences)[which], count)
    return _spread(weights.astype(float), 0.5 ** np.abs(np.arange(-radius, radius + 1)))

"""The target's replies with their taps, kept on the device, and the batches that are drawn from them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.drafters.training.loss import NO_LABEL
from lanewise.core.drafters.training.recipe import Recipe

TAP_TYPE = torch.bfloat16

_LENGTH_STEP = 16  # a batch's length is a multiple of this, which attention's kernels want of their masks
_MEASURED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Sample:
    """The end of a prompt, and its reply."""

    tokens: NDArray[np.int64]
    rows: NDArray[np.int64]  # of the store, with the taps of all tokens but the last
    reply_start: int

    @property
    def anchors(self) -> int:
        """The reply's tokens that have another after them."""
        return len(self.tokens) - 1 - self.reply_start


@dataclass(frozen=True, eq=False)
class Batch:
    features: Tensor  # [sequences, tokens, taps * width]
    anchors: Tensor  # [sequences, anchors]: positions
    inputs: Tensor  # [sequences, anchors, block size]: each anchor's token, then masks
    labels: Tensor  # [sequences, anchors, block size - 1]


class SampleStore:
    """Holds a row of taps for each token. When the rows run out, the oldest samples give theirs up."""

    def __init__(self, capacity: int, width: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.samples: deque[Sample] = deque()
        self.overflowed = False
        self.written_rows = self.reply_tokens = 0  # in all, evicted ones included
        self._taps = torch.empty(capacity, width, dtype=TAP_TYPE, device=device)
        self._untouched, self._freed = 0, list[int]()  # the first row that was never used; those that are free again
        self._odds: NDArray[np.int64] | None = None  # the samples' anchors, summed up

    def write(self, features: Tensor) -> list[int]:
        """Keep these taps. Returns their rows, which belong to the caller until it passes them to `add` or `free`."""
        count = len(features)
        rows = list(range(self._untouched, min(self._untouched + count, self.capacity)))
        self._untouched += len(rows)
        while len(rows) + len(self._freed) < count:
            self.free(self.samples.popleft().rows.tolist())
            self.overflowed, self._odds = True, None
        rows += [self._freed.pop() for _ in range(count - len(rows))]
        self._taps.index_copy_(0, self.upload(np.array(rows, np.int64)), features.to(TAP_TYPE))
        self.written_rows += count
        return rows

    def free(self, rows: Sequence[int]) -> None:
        self._freed += rows

    def add(self, tokens: Sequence[int], rows: Sequence[int], reply_start: int) -> None:
        sample = Sample(np.array(tokens, np.int64), np.array(rows, np.int64), reply_start)
        if sample.anchors < 1:
            self.free(rows)
            return
        self.samples.append(sample)
        self.reply_tokens += len(tokens) - reply_start
        self._odds = None

    def tap_sizes(self) -> Tensor:
        """The root mean square of each value over the replies' tokens, but never far below its neighbours'."""
        rows = np.concatenate([sample.rows[sample.reply_start :] for sample in self.samples])
        some = self._taps[self.upload(rows[:: -(-len(rows) // _MEASURED_ROWS)].copy())]
        sizes = some.float().square_().mean(0).sqrt()
        return sizes.clamp_min((0.1 * sizes.quantile(0.1)).clamp_min(1e-6))

    def batch(self, recipe: Recipe, rng: np.random.Generator) -> Batch:
        """Samples in proportion to their replies' lengths, each with distinct anchors of its own."""
        if self._odds is None:
            self._odds = np.cumsum([sample.anchors for sample in self.samples])
        drawn = self._odds.searchsorted(rng.integers(self._odds[-1], size=recipe.sequences), "right")
        samples, size = [self.samples[index] for index in drawn], recipe.config.block_size
        length = -(-max(len(sample.rows) for sample in samples) // _LENGTH_STEP) * _LENGTH_STEP
        rows = np.empty((len(samples), length), np.int64)
        anchors = np.zeros((len(samples), recipe.anchors), np.int64)
        labels = np.full((*anchors.shape, size - 1), NO_LABEL)
        inputs = np.full((*anchors.shape, size), recipe.config.mask_token)
        for index, sample in enumerate(samples):
            rows[index], rows[index, : len(sample.rows)] = sample.rows[-1], sample.rows  # no block sees the padding
            own = sample.reply_start + rng.permutation(sample.anchors)[: recipe.anchors]
            blocks = np.concatenate([sample.tokens, np.full(size, NO_LABEL)])[own[:, None] + np.arange(size)]
            used = index, slice(len(own))
            anchors[used], inputs[*used, 0], labels[used] = own, blocks[:, 0], blocks[:, 1:]
        return Batch(self._taps[self.upload(rows)], *map(self.upload, (anchors, inputs, labels)))

    def upload(self, values: NDArray[np.int64]) -> Tensor:
        """Through pinned memory, so that the host does not wait for the device."""
        host = torch.from_numpy(values)
        return host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host

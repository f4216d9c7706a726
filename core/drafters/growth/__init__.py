"""Grows a block's trees on a GPU, as `candidates`, `Confidence.chances` and `best_first` do on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.drafters.candidates import NOISE_WEIGHT, Draw
from lanewise.core.kernels.ops import Ops


class TreeSettings(NamedTuple):
    """What a stream's tree follows from, beside its likeliest tokens."""

    draw: Draw  # that the block's first row guesses
    deepest: int  # 2 or more, so that there are paths enough for any budget
    trust: NDArray[np.float64]


def grow(ops: Ops, found: Tensor, guesses: int, settings: Sequence[TreeSettings], budget: int) -> Tensor:
    """The trees, as `tree_rows` takes them. Each stream has so many `guesses` among the rows of `likeliest` tokens."""
    table = np.empty((len(settings), 4 + len(settings[0].trust)))
    for row, ((sampling, position), deepest, trust) in zip(table, settings, strict=True):
        row.view(np.uint64)[0] = sampling.seed % 2**64
        row[1:4], row[4:] = (position, NOISE_WEIGHT * sampling.temperature, min(deepest, guesses)), trust
    uploaded, trees = torch.from_numpy(table).to(ops.device, non_blocking=True), ops.empty(len(table), 3, budget)
    ops.own_kernels(__name__).grow(ops, found, guesses, uploaded, trees)
    return trees

"""Seeded inputs, in the three diets that the gates feed a kernel."""

import math
from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from lanewise.core.contract.rigs import Rig


class Diet(Enum):
    RANDOM = auto()
    NON_FINITE = auto()  # random, with a NaN and both infinities planted in each input
    EXACT = auto()  # integers that float32 adds exactly, and that 16 bits cannot


class Values:
    """Makes a case's inputs on its rig. Each planted value takes the next of `spots`, so none hides another."""

    def __init__(self, rig: Rig, diet: Diet, count: int, spots: Sequence[int]) -> None:
        self.rig, self.count = rig, count
        self.exact, self.spoilt = diet is Diet.EXACT, diet is Diet.NON_FINITE
        self.device = rig.ops.device
        self.generator = torch.Generator(self.device).manual_seed(0)
        self._spots = iter(spots)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """As float32."""
        return torch.randint(low, high, shape, generator=self.generator, device=self.device).float()

    def rows(self, *shape: int) -> Tensor:
        """Normal values [count, *shape]."""
        return self.plant(self.normal(self.count, *shape))

    def outliers(self, width: int) -> Tensor:
        """Normal rows [count, width]; every fourth holds a value of 1e6."""
        x = self.normal(self.count, width)
        x[3::4, width // 3] = 1e6
        return self.plant(x)

    def plant(self, x: Tensor) -> Tensor:
        if self.spoilt:
            for value in (math.nan, math.inf, -math.inf):
                row = x[next(self._spots)].view(-1)
                row[int(self.integers(0, len(row)))] = value
        return x

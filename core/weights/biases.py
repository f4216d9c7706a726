"""A matrix with a bias."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lanewise.core.weights.matrices import Matrix


@dataclass(frozen=True, eq=False)
class Biased(Matrix):
    """Each product with it gains the bias."""

    bias: Tensor  # float32 [rows]

    def times(self, factor: float) -> Self:
        return replace(super().times(factor), bias=self.bias * factor)


def with_bias(matrix: Matrix, bias: Tensor) -> Biased:
    return Biased(matrix.parts, matrix.sizes, bias)

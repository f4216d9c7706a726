"""The operations that only images need, on both back ends. A model without a tower never imports their kernels."""

from abc import ABC, abstractmethod

from torch import Tensor

from lanewise.core.kernels.ops import Operand, Ops


class VisionKernels(ABC):
    """The conventions are those of `Ops`."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """(x - mean) / sqrt(variance + eps) * weight + bias, for each row."""

    @abstractmethod
    def gelu(self, x: Tensor, exact: bool = False) -> Operand:
        """The GELU that tanh approximates, or the `exact` one."""

    @abstractmethod
    def attend_all(self, qkv: Tensor, heads: int, turns: Tensor | None) -> Tensor:
        """Attention of every row over all rows, at the scale size ** -0.5: [rows, heads * size].

        A row of qkv holds all its queries, then its keys, then its values. A head's size is a multiple of 4. `turns`
        are contiguous [rows, 2, size / 2]: the cosines and the sines by which values i and i + size / 2 of each query
        and key turn.
        """

    @abstractmethod
    def overlay(self, x: Tensor, other: Tensor, marks: Tensor) -> Tensor:
        """The rows of x, but those of `other` wherever the int32 marks are not 0."""


def vision_kernels(ops: Ops) -> VisionKernels:
    kernels: VisionKernels = ops.own_kernels(__name__).KERNELS(ops)
    return kernels

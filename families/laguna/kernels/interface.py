"""The operations of this family alone. The rules of the shared operations hold here too."""

from abc import ABC, abstractmethod

from torch import Tensor

from lanewise.core.kernels.ops import Operand


class Kernels(ABC):
    @abstractmethod
    def softplus_gate(self, x: Tensor, gate: Tensor) -> Operand:
        """x [rows, width] times the softplus of gate [rows, gates]. Each gate has width / gates adjacent values."""

    @abstractmethod
    def group_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of each group in x [rows, groups * size], times its own row of weight [groups, size]."""

"""The operations of this family alone. The rules of the shared operations hold here too, and N is their RMS norm."""

from abc import ABC, abstractmethod

from torch import Tensor

from lanewise.core.kernels.ops import Operand


class Kernels(ABC):
    @abstractmethod
    def norm_and_mix(self, h: Tensor, e: Tensor, weight: Tensor, shares: Tensor, eps: float) -> tuple[Operand, Operand]:
        """a = N(h; weight), and shares[0] * e + shares[1] * a."""

    @abstractmethod
    def add_and_norm(
        self, h: Tensor, y: Tensor, weight: Tensor, next_weight: Tensor, eps: float
    ) -> tuple[Tensor, Operand]:
        """s = h + N(y; weight), and N(s; next_weight)."""

    @abstractmethod
    def add_and_carry(self, h: Tensor, y: Tensor, e: Tensor, weight: Tensor, eps: float) -> Tensor:
        """h + N(y; weight), with e beside it: [rows, 2 * width]."""

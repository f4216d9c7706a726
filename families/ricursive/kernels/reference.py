"""What this family's operations mean, in plain float64."""

from torch import Tensor

from lanewise.core.kernels.reference import norm


def mix(e: Tensor, a: Tensor, shares: Tensor) -> Tensor:
    return shares[0].double() * e.double() + shares[1].double() * a.double()


def add_normed(h: Tensor, y: Tensor, weight: Tensor, eps: float) -> Tensor:
    return h.double() + norm(y, weight, eps)

"""What this family's operations mean, in plain float64."""

from torch import Tensor

from lanewise.core.kernels.reference import norm, swiglu


def mix(e: Tensor, a: Tensor, shares: Tensor) -> Tensor:
    return shares[0].double() * e.double() + shares[1].double() * a.double()


def add_normed(h: Tensor, y: Tensor, weight: Tensor, eps: float) -> Tensor:
    return h.double() + norm(y, weight, eps)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return swiglu(gate.clamp(max=limit), up.clamp(-limit, limit))

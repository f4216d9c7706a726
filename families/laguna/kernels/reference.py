"""What this family's operations mean, in plain float64."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lanewise.core.kernels.reference import norm


def softplus_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x.double() * softplus(gate.double(), threshold=40).repeat_interleave(x.shape[1] // gate.shape[1], 1)


def group_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(torch.unflatten(x, 1, weight.shape), weight, eps).flatten(1)

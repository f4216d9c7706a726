"""What the operations for images mean, in plain float64."""

import torch
from torch import Tensor

from lanewise.core.kernels.reference import gelu_argument, norm


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return norm(x.double() - x.double().mean(-1, keepdim=True), weight, eps) + bias


def gelu(x: Tensor, exact: bool) -> Tensor:
    return x.double() * ((1 + (x.double() * 0.5**0.5).erf()) / 2 if exact else gelu_argument(x).sigmoid())


def heads(qkv: Tensor, count: int, turns: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [rows, heads, size], as they meet."""
    q, k, v = torch.unflatten(qkv.double(), 1, (3, count, -1)).unbind(1)
    if turns is None:
        return q, k, v
    cos, sin = turns.double().split(1, 1)
    q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], 2) for a, b in (q.chunk(2, 2), k.chunk(2, 2)))
    return q, k, v

"""What this family's operations mean, in plain float64, over one whole sequence from position 0."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from lanewise.core.kernels.reference import norm
from lanewise.families.qwen35.kernels.interface import Delta


class Steps(NamedTuple):
    """Each is [tokens, value heads, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    decays: Tensor
    betas: Tensor


def delta_net(qkv: Tensor, alpha: Tensor, beta: Tensor, delta: Delta) -> Tensor:
    """`delta_steps`, then `delta_recur`: [tokens, value heads * size]."""
    steps = delta_steps(qkv, alpha, beta, delta)
    return torch.stack([read(state, q).flatten() for state, q in zip(states(steps), steps.q, strict=True)])


def convolve(qkv: Tensor, conv: Tensor) -> Tensor:
    padded = pad(qkv.double(), (0, 0, len(conv) - 1, 0))
    return torch.stack([tap * padded[index : index + len(qkv)] for index, tap in enumerate(conv.to(padded))]).sum(0)


def split_heads(mixed: Tensor, delta: Delta) -> tuple[Tensor, Tensor, Tensor]:
    """The q, k and v that each value head reads."""
    heads = torch.unflatten(mixed, 1, (-1, delta.size))
    q, k, v = heads.split_with_sizes([delta.key_heads, delta.key_heads, delta.value_heads], 1)
    key_head = torch.arange(delta.value_heads, device=mixed.device) % delta.key_heads
    return q[:, key_head], k[:, key_head], v


def delta_steps(qkv: Tensor, alpha: Tensor, beta: Tensor, delta: Delta) -> Steps:
    q, k, v = split_heads(silu(convolve(qkv, delta.conv)), delta)
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decays = (delta.a.to(v) * softplus(alpha.double() + delta.dt_bias.to(v), threshold=40)).exp()
    return Steps(q * delta.size**-0.5, k, v, decays, beta.double().sigmoid())


def states(steps: Steps) -> Iterator[Tensor]:
    """The state [value heads, key, value] after each token."""
    state = steps.v.new_zeros(*steps.k.shape[1:], steps.v.shape[2])
    for _, k, v, decay, beta in zip(*steps, strict=True):
        state = state * decay[:, None, None]
        state = torch.addcmul(state, k[:, :, None], (beta[:, None] * (v - read(state, k)))[:, None, :])
        yield state


def read(state: Tensor, key: Tensor) -> Tensor:
    return (key[:, None, :] @ state)[:, 0]


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1) * silu(z.double())

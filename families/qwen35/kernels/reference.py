"""What this family's operations mean, in plain float64, over one whole sequence from position 0."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from lanewise.core.kernels.reference import norm
from lanewise.families.qwen35.kernels.interface import Delta


def delta_net(qkv: Tensor, alpha: Tensor, beta: Tensor, delta: Delta) -> Tensor:
    """`delta_steps`, then `delta_recur`: [tokens, value heads * size]."""
    taps, tokens = delta.conv.cpu().double(), len(qkv)
    padded = pad(qkv.double(), (0, 0, len(taps) - 1, 0))
    mixed = silu(torch.stack([tap * padded[index : index + tokens] for index, tap in enumerate(taps)]).sum(0))
    heads = mixed.unflatten(1, (-1, delta.size))
    q, k, v = heads.split_with_sizes([delta.key_heads, delta.key_heads, delta.value_heads], 1)
    key_head = torch.arange(delta.value_heads) % delta.key_heads
    q, k = ((x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt())[:, key_head] for x in (q, k))
    decays = (delta.a.cpu().double() * softplus(alpha.double() + delta.dt_bias.cpu())).exp()

    state, reads = torch.zeros(delta.value_heads, delta.size, delta.size, dtype=torch.float64), []
    for t in range(tokens):
        state = state * decays[t, :, None, None]
        change = beta[t, :, None].double().sigmoid() * (v[t] - torch.einsum("hkv,hk->hv", state, k[t]))
        state = state + k[t, :, :, None] * change[:, None, :]
        reads.append(torch.einsum("hkv,hk->hv", state, q[t] * delta.size**-0.5).flatten())
    return torch.stack(reads)


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1) * silu(z.double())


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x.double() * gate.double().flatten(1).sigmoid()

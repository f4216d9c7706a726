"""What the shared operations mean, in plain float64. Kernels are held to these; nothing is served by them."""

import math

import numpy as np
import torch
from torch import Tensor

from lanewise.core.kernels.ops import Attention

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate.double() * gate.double().sigmoid() * up.double()


def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention, window: int = 0) -> Tensor:
    """Causal attention over one whole sequence from position 0: [tokens, heads * size]."""
    tokens, heads, size = q.shape
    q, k = _turn(q, attention.q_norm, attention), _turn(k, attention.k_norm, attention)
    k, v = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    age = torch.arange(tokens)[:, None] - torch.arange(tokens)
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(size)
    weights = scores.masked_fill((age < 0) | (age >= (window or tokens)), -math.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


def _turn(x: Tensor, weight: Tensor | None, attention: Attention) -> Tensor:
    x = x.double() if weight is None else norm(x, weight.cpu(), attention.eps)
    angles = (torch.arange(len(x), dtype=torch.float32)[:, None, None] * attention.frequencies.cpu()).double()
    pairs = len(attention.frequencies)
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)


def noise(seed: int, position: int, vocab: int) -> Tensor:
    """Gumbel noise for each token, hashed from the seed, the position of the row that draws, and the token's id."""
    key = _hash(_hash(np.array([seed % 2**64], np.uint64), np.array([0])), np.array([position]))
    uniform = ((_hash(key, np.arange(vocab)) >> np.uint64(12)) + 0.5) / 2**52
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _hash(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Output `counter` of the splitmix64 generator that starts from `key`."""
    z = key + (counter + 1).astype(np.uint64) * _GOLDEN
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ z >> np.uint64(31))


def kept(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Which scores [vocab] the filters leave. Masses are whole 2 ** -32ths of the highest one."""
    scores = scores.double()
    ranked = scores.sort(descending=True).values
    bar = float(ranked[top_k - 1]) if 0 < top_k < len(scores) else -math.inf
    if top_p < 1:
        mass = ((ranked[ranked >= bar] - ranked[0]).exp() * 2**32).long().cumsum(0)
        bar = float(ranked[int((mass < max(math.ceil(top_p * int(mass[-1])), 1)).sum())])
    if min_p > 0:
        bar = max(bar, float(ranked[0]) + math.log(min_p))
    return scores >= bar

"""What the shared operations mean, in plain float64. Kernels are held to these; nothing is served by them."""

import math

import numpy as np
import torch
from torch import Tensor

from lanewise.core.kernels.ops import Attention, DrawTables, Router

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def deflect(x: Tensor, direction: Tensor, scale: float) -> Tensor:
    return x.double() - scale * direction.double() * (x.double() * direction).sum(-1, keepdim=True)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * (x.double() / cap).tanh()


def gelu_argument(x: Tensor) -> Tensor:
    """The tanh form of GELU is x times the sigmoid of this."""
    return math.sqrt(8 / math.pi) * x.double() * (1 + 0.044715 * x.double().square())


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate.double() * gelu_argument(gate).sigmoid() * up.double()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate.double() * gate.double().sigmoid() * up.double()


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return swiglu(gate.clamp(max=limit), up.clamp(-limit, limit))


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x.double() * gate.double().flatten(1).sigmoid()


def convolve(x: Tensor, taps: Tensor, changes: Tensor) -> Tensor:
    """Along whole windows: x is [windows, rows, width], and changes [windows, rows, lags, groups]."""
    weights = taps.double() + changes.double().repeat_interleave(x.shape[2] // changes.shape[3], 3)
    out = torch.zeros_like(x, dtype=torch.float64)
    for lag in range(min(len(taps), x.shape[1])):
        out[:, lag:] += weights[:, lag:, lag] * x[:, : x.shape[1] - lag]
    return out


def route(logits: Tensor, router: Router, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, used]."""
    scores = logits.double().sigmoid() if router.score == "sigmoid" else logits.double()
    if router.score == "sqrt_softplus":
        scores = scores.logaddexp(scores.new_zeros(())).sqrt()
    keys = scores if router.bias is None else scores + router.bias
    if router.table is not None:
        keys = torch.nn.functional.one_hot(router.table[tokens].long(), logits.shape[1]).sum(1).double()
        scores = (scores * keys).where(keys > 0, 0)
    experts = keys.where(~keys.isnan(), math.inf).argsort(dim=1, descending=True, stable=True)[:, : router.used]
    scores = scores.gather(1, experts)
    weights = router.scale * (scores.softmax(1) if router.score == "softmax" else scores / scores.sum(1, True))
    return experts, weights if router.gains is None else weights * router.gains[experts]


def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention, window: int = 0) -> Tensor:
    """Causal attention over one whole sequence from position 0: [tokens, heads * size]."""
    seen, (q, k, v) = visible(len(q), window, q.device), heads(q, k, v, attention)
    return weighted(attention_weights(q, k, seen, attention), v, seen)


def heads(
    q: Tensor, k: Tensor, v: Tensor, attention: Attention, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values from position 0, as they meet. `offsets` are [tokens, 3]."""
    q, k = turn(q, attention.q_norm, attention, offsets), turn(k, attention.k_norm, attention, offsets)
    if sharpening := attention.sharpening:
        spans = torch.arange(len(q), device=q.device) // sharpening.span
        q = q * (1 + sharpening.rate * spans.double().log1p())[:, None, None]
    return q, k, norm(v, v.new_ones(()), attention.eps) if attention.normed_values else v.double()


def visible(tokens: int, window: int, device: torch.device) -> Tensor:
    """Which keys each query sees: [tokens, tokens]."""
    age = torch.arange(tokens, device=device)[:, None] - torch.arange(tokens, device=device)
    return (age >= 0) & (age < (window or tokens))


def scores(q: Tensor, k: Tensor) -> Tensor:
    """[heads, queries, keys]."""
    return torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) / math.sqrt(q.shape[2])


def attention_weights(q: Tensor, k: Tensor, seen: Tensor, attention: Attention) -> Tensor:
    logits = (soft_cap(scores(q, k), attention.cap) if attention.cap else scores(q, k)).masked_fill(~seen, -math.inf)
    if attention.sinks is None:
        return logits.softmax(-1)
    sinks = attention.sinks.double()[:, None, None].expand(-1, len(q), 1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


def weighted(weights: Tensor, v: Tensor, seen: Tensor) -> Tensor:
    """Each query's sum of values. One that is not finite reaches only the queries that see it."""
    v = v.repeat_interleave(len(weights) // v.shape[1], 1)
    sums = torch.einsum("hqk,khd->qhd", weights, v.nan_to_num(0, 0, 0)).flatten(1)
    for key in (~v.isfinite()).flatten(1).any(1).nonzero()[:, 0]:
        sums[seen[:, key]] += torch.where(v[key].isfinite(), 0, v[key]).flatten()
    return sums


def turn(x: Tensor, weight: Tensor | None, attention: Attention, offsets: Tensor | None = None) -> Tensor:
    """Heads [tokens, heads, size] from position 0, after their norm and rotation."""
    x = x.double() if weight is None else norm(x, weight.to(x.device), attention.eps)
    positions, pairs = torch.arange(len(x), dtype=torch.float32, device=x.device)[:, None], len(attention.frequencies)
    if offsets is not None and (sections := attention.sections):
        positions = positions + offsets[:, [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(pairs)]]
    angles = (positions[:, None] * attention.frequencies.to(x.device)).double()
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)


def draw(logits: Tensor, tables: DrawTables, slot: int, position: int) -> int:
    """The token after a row that follows no drafts, from its logits [vocab]."""
    x = logits.double()
    if tables.adjusted[slot]:
        seen, repetition = tables.seen[slot], tables.repetition[slot]
        x = torch.where(seen > 0, torch.where(x > 0, x / repetition, x * repetition), x)
        x = x - (seen > 1) * (tables.presence[slot] + (seen >> 1) * tables.frequency[slot]) + tables.bias[slot]
    if temperature := float(tables.temperature[slot]):
        x = x / temperature
        left = kept(x, int(tables.top_k[slot]), float(tables.top_p[slot]), float(tables.min_p[slot]))
        x = (x + noise(int(tables.seeds[slot]), position, len(x)).to(x.device)).masked_fill(~left, -math.inf)
    return int(x.argmax())


def noise(seed: int, position: int, vocab: int) -> Tensor:
    keys = noise_keys(np.array([seed % 2**64], np.uint64), np.array([position]))
    return torch.from_numpy(noise_at(keys, np.arange(vocab)))


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Hashed from the seed, and the position of the row that draws."""
    return _hash(_hash(seeds, np.array([0])), positions)


def noise_at(keys: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Gumbel noise, hashed from a draw's key and the token's id."""
    bits = _hash(keys, tokens)
    return np.asarray(-np.log(-np.log1p(-((bits >> np.uint64(12)) + 0.5) / 2**52)))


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

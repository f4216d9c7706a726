"""What this family's operations mean, in plain float64, over one whole sequence from position 0."""

import math

import torch
from torch import Tensor

from lanewise.core.kernels import reference
from lanewise.families.deepseek4.kernels.codecs import ROUNDINGS, Codec, Rounding
from lanewise.families.deepseek4.kernels.interface import COPIES, Compressor, Head, Mixing


def gates(logits: Tensor, mixing: Mixing) -> Tensor:
    """[rows, COPIES]."""
    return (logits.double() * mixing.scales + mixing.base)[:, :COPIES].sigmoid() + mixing.delta


def gains_and_matrix(logits: Tensor, mixing: Mixing) -> tuple[Tensor, Tensor]:
    """[rows, to] and [rows, from, to]."""
    mixed = logits.double() * mixing.scales + mixing.base
    matrix = mixed[:, 2 * COPIES :].view(-1, COPIES, COPIES).softmax(2) + mixing.delta
    for axis in (1, *(2, 1) * (mixing.rounds - 1)):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + mixing.delta)
    return 2 * mixed[:, COPIES : 2 * COPIES].sigmoid(), matrix


def gather(x: Tensor, logits: Tensor, mixing: Mixing) -> Tensor:
    """Before the norm."""
    return (gates(logits, mixing)[..., None] * x.view(len(x), COPIES, -1)).sum(1)


def spread(x: Tensor, y: Tensor, logits: Tensor, mixing: Mixing) -> Tensor:
    gains, matrix = gains_and_matrix(logits, mixing)
    return (gains[..., None] * y[:, None] + (matrix[..., None] * x.view(len(x), COPIES, 1, -1)).sum(1)).flatten(1)


def rotate(x: Tensor, frequencies: Tensor, positions: Tensor) -> Tensor:
    """x is [rows, heads, size]. An angle is a float32 product."""
    angles, still = (positions.float()[:, None, None] * frequencies).double(), x.shape[2] - 2 * len(frequencies)
    u, v = x[..., still::2].double(), x[..., still + 1 :: 2].double()
    turned = torch.stack([u * angles.cos() - v * angles.sin(), u * angles.sin() + v * angles.cos()], 3)
    return torch.cat([x[..., :still], turned.flatten(2)], 2)


def turn(x: Tensor, head: Head, positions: Tensor) -> Tensor:
    """[rows, heads, size], before the codec."""
    heads = x.reshape(len(x), x.shape[1] // head.codec.size, head.codec.size)
    return rotate(
        heads if head.norm is None else reference.norm(heads, head.norm, head.eps), head.frequencies, positions
    )


def hadamard(x: Tensor) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64, device=x.device)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return x.double() @ matrix / math.sqrt(len(matrix))


def round_groups(x: Tensor, rounding: Rounding) -> Tensor:
    groups = torch.unflatten(x.double(), -1, (-1, rounding.group))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=rounding.least_peak)
    fraction, above = (peaks / torch.full_like(peaks, rounding.largest)).frexp()
    least = above - (fraction == 0.5).int() + rounding.least_exponent
    steps = ((groups.frexp().exponent - 1).maximum(least) - rounding.mantissa).double().exp2()
    return ((groups / steps).round() * steps).where(peaks.isfinite(), math.nan).flatten(-2)


def stored(x: Tensor, codec: Codec) -> Tensor:
    """The values that an entry of x [..., size] stands for, but for the cache type's own rounding."""
    if not codec.bits:
        return x.double()
    rounding = ROUNDINGS[codec.bits]
    x = hadamard(x) if rounding.hadamard else x.double()
    return torch.cat([round_groups(x[..., : codec.rounded], rounding), x[..., codec.rounded :]], -1)


def unpacked(entries: Tensor, codec: Codec) -> Tensor:
    """The values [entries, size] in entries [entries, width]."""
    kept = codec.size - codec.rounded
    if not codec.bits:
        return entries
    rounding, count = ROUNDINGS[codec.bits], codec.rounded * codec.bits // 8
    packed = entries[:, kept:].contiguous().view(torch.uint8).long()
    codes = torch.stack([packed[:, :count] >> at & (1 << codec.bits) - 1 for at in range(0, 8, codec.bits)], 2).flatten(
        1
    )
    sizes, sign = codes & (1 << codec.bits - 1) - 1, codes >> codec.bits - 1
    above = ((sizes >> rounding.mantissa) - 1).clamp(min=0)
    scales = (packed[:, count : count + codec.rounded // rounding.group] << 23).int().view(torch.float32)
    steps = (above + rounding.least_exponent - rounding.mantissa).double().exp2()
    values = (
        (1 - 2 * sign) * (sizes - (above << rounding.mantissa)) * steps * scales.repeat_interleave(rounding.group, 1)
    )
    return torch.cat([values, entries[:, :kept]], 1)


def pools(x: Tensor, compressor: Compressor) -> tuple[Tensor, Tensor]:
    """The values and the gates of each finished block: both [blocks, pool, size]."""
    ratio, width = compressor.ape.shape
    blocks = x[: len(x) // ratio * ratio].double().view(-1, ratio, 2 * width)
    values, gates = blocks[..., :width], blocks[..., width:] + compressor.ape
    if compressor.pool == ratio:
        return values, gates

    def overlapped(x: Tensor, missing: float) -> Tensor:
        first, second = x.chunk(2, 2)
        return torch.cat([torch.cat([torch.full_like(first[:1], missing), first[:-1]]), second], 1)

    return overlapped(values, 0), overlapped(gates, -math.inf)


def finished(tokens: int, ratio: int, device: torch.device) -> Tensor:
    """Which blocks each token sees: [tokens, blocks]."""
    return torch.arange(tokens // ratio, device=device) < torch.arange(1, tokens + 1, device=device)[:, None] // ratio


def select(queries: Tensor, weights: Tensor, keys: Tensor, seen: Tensor, count: int) -> Tensor:
    """From queries [tokens, heads, size] and keys [blocks, size]."""
    scores = (weights.double()[..., None] * (queries.double() @ keys.double().T).relu()).sum(1)
    ranked = (
        scores.where(~scores.isnan(), math.inf)
        .masked_fill(~seen, -math.inf)
        .argsort(dim=1, descending=True, stable=True)
    )
    chosen = torch.full((len(queries), count), -1, device=queries.device)
    for row, visible in enumerate(seen.sum(1).clamp(max=count).tolist()):
        chosen[row, :visible] = ranked[row, :visible].sort().values
    return chosen


def attention_weights(queries: Tensor, keys: Tensor, sinks: Tensor, seen: Tensor) -> Tensor:
    """[tokens, heads, keys], where `seen` is [tokens, keys]."""
    scores = (queries.double() @ keys.double().T / math.sqrt(keys.shape[1])).masked_fill(~seen[:, None], -math.inf)
    return torch.cat([scores, sinks[:, None].expand(len(queries), -1, 1)], 2).softmax(2)[..., :-1]


def weighted(weights: Tensor, keys: Tensor, seen: Tensor) -> Tensor:
    """[tokens, heads, size]. A key that is not seen is left out, whatever it holds."""
    return torch.stack([own[:, visible] @ keys[visible].double() for own, visible in zip(weights, seen, strict=True)])

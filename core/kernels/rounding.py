"""What the cache types mean. Kernels are held to this; nothing is served by it."""

import math

import torch
from torch import Tensor

from lanewise.core.state.cache_types import CENTROIDS, LARGEST_HALF, LONGEST_GROUP, SIGNS, CacheType, Side


def rotated(x: Tensor, side: Side, back: bool = False) -> Tensor:
    """Heads as a side keeps them, or back from that: in float64, times its rotation if it has one."""
    if not side.form.rotated:
        return x.double()
    places = range(side.group)
    before, after = (torch.tensor([(-1) ** (signs >> i & 1) for i in places]) for signs in SIGNS)
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for j in places] for i in places], dtype=torch.float64)
    rotation = (after[:, None] * hadamard * before / math.sqrt(side.group)).to(x.device)
    return (x.double().reshape(-1, side.group) @ (rotation if back else rotation.T)).view(x.shape)


def rounded(x: Tensor, side: Side) -> Tensor:
    """The float64 values that float32 heads come back as. A NaN spoils all that share a scale with it."""
    form = side.form
    x = x.float().clamp(-form.limit, form.limit)
    if form.low == 16:
        return (x if form.high else x.half() if form.half else x.bfloat16()).double()
    groups = x.reshape(-1, side.group)
    values = rotated(_nearest(rotated(groups, side)), side, back=True) if form.rotated else _stepped(groups, form)
    return values.masked_fill(groups.isnan().any(1, keepdim=True), math.nan).view(x.shape)


def _stepped(blocks: Tensor, form: CacheType) -> Tensor:
    """ggml's quantisers, whose float32 operations are part of the type."""
    levels, least = 1 << form.low + form.high, blocks.amin(1, keepdim=True) * form.offset
    peaks = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    if form.offset:
        spans, count, middle = blocks.amax(1, keepdim=True) - least, levels - 1, 0
    else:
        spans, count, middle = (peaks.abs(), 127, 0) if form.low == 8 else (peaks, -levels // 2, levels // 2)
    scales = spans / torch.full_like(spans, count)  # a GPU divides by a plain number through its rounded reciprocal
    steps = (blocks - least) * torch.where(scales == 0, 0, scales.reciprocal())
    if form.low == 8:
        codes = steps.trunc() + (2 * steps.frac()).trunc()
    else:
        codes = (steps + (middle + 0.5)).trunc().clamp(max=levels - 1) - middle
    return codes.double() * scales.half().double() + least.half().double()


def _nearest(groups: Tensor) -> Tensor:
    """A shorter group has larger values for its length, and so larger centroids."""
    lengths, sizes = groups.norm(dim=1, keepdim=True), groups.new_tensor(CENTROIDS)
    shares = groups.abs() / lengths * math.sqrt(groups.shape[1] / LONGEST_GROUP)
    centroids = sizes[(shares[..., None] - sizes).abs().argmin(-1)].copysign(groups)
    scales: Tensor = lengths / centroids.norm(dim=1, keepdim=True)
    return centroids * scales.clamp(max=LARGEST_HALF).half().double()

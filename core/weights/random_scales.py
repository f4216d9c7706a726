"""Scales for blocks of random bytes, in the formats that keep theirs as a float32 or in pieces."""

import torch
from torch import Tensor

from lanewise.core.weights import formats
from lanewise.core.weights.formats import FP8_FORMATS, IQ1_M, Format

DEVIATIONS = {  # of random codes, under a scale of 1
    **dict.fromkeys(FP8_FORMATS, 100.1),
    formats.INT4_32: 6.52,
    formats.INT4_128: 6.52,
    formats.INT8_32: 104.5,
    IQ1_M: 7.3,
}


def set_scales(form: Format, blocks: Tensor, deviation: float, generator: torch.Generator) -> None:
    """Give the weights of blocks [count, bytes] this deviation."""
    scale = deviation / DEVIATIONS[form]
    if form == IQ1_M:
        bits = int(torch.tensor(scale).half().view(torch.int16))
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | blocks.new_tensor([(bits >> at & 15) << 4 for at in (0, 4, 8, 12)])
        return
    scales = torch.empty(len(blocks), 1, device=blocks.device).uniform_(0.48 * scale, 1.44 * scale, generator=generator)
    blocks[:, :4] = scales.view(torch.uint8)
    if form in FP8_FORMATS:
        blocks[:, 4:].masked_fill_(blocks[:, 4:] | 0x80 == 0xFF, 0)  # NaN

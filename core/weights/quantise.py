"""Quantises matrices as they load, to the very blocks that llama.cpp would write."""

from dataclasses import replace

import torch
from torch import Tensor

from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import Q4_0, Q8_0, Format, Stored

FORMAT_OF_BITS = {8: Q8_0, 4: Q4_0}

_SLAB = 1 << 22  # weights that are held in float32 at a time


def narrowed(stored: Stored, bits: int, device: torch.device) -> Stored:
    """The matrix in 8 or 4 bits; or as it is, if it is no larger already or its rows are not whole blocks."""
    form = FORMAT_OF_BITS[bits]
    if stored.columns % form.block or stored.data.shape[1] <= form.row_bytes(stored.columns):
        return stored
    return quantise(stored, form, device)


def quantise(stored: Stored, form: Format, device: torch.device) -> Stored:
    """From any format to Q8_0 or Q4_0. The work is done on the device, and the result stays there."""
    encode = {Q8_0: _q8_0, Q4_0: _q4_0}[form]
    data = torch.empty(stored.rows, form.row_bytes(stored.columns), dtype=torch.uint8, device=device)
    rows = max(_SLAB // stored.columns, 1)
    for index, out in enumerate(data.split(rows)):
        source = stored.take(slice(index * rows, (index + 1) * rows))
        scales, codes = encode(decode(replace(source, data=source.data.to(device))).view(-1, form.block))
        out[:] = torch.cat([scales.half().view(torch.uint8), codes], 1).view(out.shape)
    return Stored(form, data)


def _q8_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    peaks = blocks.abs().amax(1, keepdim=True)
    scales = peaks / torch.full_like(peaks, 127)  # a GPU divides by a plain number through its rounded reciprocal
    steps = blocks * _inverse(scales)
    rounded = steps.trunc() + (2 * steps.frac()).trunc()  # halves go away from zero
    return scales, rounded.to(torch.int8).view(torch.uint8)


def _q4_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The largest weight, of either sign, gets the code 0, which stands for -8."""
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    low, high = (blocks * _inverse(scales) + 8.5).clamp(0, 15).to(torch.uint8).chunk(2, 1)
    return scales, low | high << 4


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, scales.reciprocal())

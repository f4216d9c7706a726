"""Lucebox's ROCmFP formats. A block is 32 codes, then a scale byte for all of them or one for each half."""

import torch
from torch import Tensor

from lanewise.core.weights.bits import fields

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 10, 0, -1, -2, -3, -4, -6, -8, -10)
FP3_LEVELS = (0, 1, 2, 4, 0, -1, -2, -4) * 2  # twice, since a table has 16
LARGEST_SCALE = 0x7E  # any byte above it stands for 0
_SAMPLE = 4096  # blocks

_SCALES = torch.tensor(
    [
        (byte / 2**10 if byte < 8 else (8 + byte % 8) * 2.0 ** (byte // 8 - 11)) * (byte <= LARGEST_SCALE)
        for byte in range(256)
    ]
)


def scales(data: Tensor) -> Tensor:
    return _SCALES.to(data.device)[data.int()]


def has_offsets(data: Tensor) -> bool:
    """Whether blocks of type 107 end in a scale and an offset, as some builds write them. No key says so.

    Of two halves' scales, either is as often the larger. An offset that centres the codes 0 to 3 is 1.5 scales or so.
    """
    scale, second = data.view(-1, 10)[:_SAMPLE, 8:].unbind(1)
    return len(scale) == _SAMPLE and int((second > scale).sum()) > 0.75 * _SAMPLE


def stream(data: Tensor, bits: int) -> Tensor:
    """The codes of a little-endian bit stream."""
    places = torch.arange(bits, dtype=torch.uint8, device=data.device)
    return (torch.unflatten(fields(data, 1), -1, (-1, bits)) << places).sum(-1, dtype=torch.uint8)

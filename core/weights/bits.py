"""Reads the fields of blocks, which lie along the last axis as bytes."""

import torch
from torch import Tensor


def half(blocks: Tensor, offset: int) -> Tensor:
    """The float16 at an offset, as float32 [..., 1]."""
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16).float()


def single(blocks: Tensor, offset: int) -> Tensor:
    """The float32 at an offset: [..., 1]."""
    return words(blocks[..., offset : offset + 4], torch.float32)


def fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each `run` bytes hold 8 / bits runs of values: the first in their lowest bits, the next above, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (torch.unflatten(data, -1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(-3)


def words(data: Tensor, kind: torch.dtype) -> Tensor:
    """Bytes at any alignment, read as a wider type."""
    return data.clone(memory_format=torch.contiguous_format).view(kind)

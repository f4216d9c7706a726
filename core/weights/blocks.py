"""Takes quantised blocks apart into codes and scales, which each back end then lays out in its own way."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.weights.formats import FLOAT_TYPES, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, Format, Stored


@dataclass(frozen=True, eq=False)
class Codes:
    """weight = (code - zero) * scale - minimum, with one scale and minimum for each group of columns."""

    codes: Tensor  # uint8 [rows, columns]
    zero: int
    scales: Tensor  # float32 [rows, groups]
    minimums: Tensor | None = None


def unpack(stored: Stored) -> Codes:
    """The codes and scales of a quantised matrix, on the device that holds it."""
    parts = _UNPACKERS[stored.format](stored.data.reshape(stored.rows, -1, stored.format.block_bytes))
    minimums = None if parts.minimums is None else parts.minimums.flatten(1)
    return Codes(parts.codes.flatten(1), parts.zero, parts.scales.flatten(1), minimums)


def decode(stored: Stored) -> Tensor:
    """The float32 weights [rows, columns] that a matrix of any format stands for."""
    if stored.format in FLOAT_TYPES:
        return stored.data.contiguous().view(FLOAT_TYPES[stored.format]).float()
    parts = unpack(stored)
    weights = (parts.codes.float() - parts.zero).view(*parts.scales.shape, -1) * parts.scales[..., None]
    if parts.minimums is not None:
        weights -= parts.minimums[..., None]
    return weights.flatten(1)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold 8 / bits runs of values: the first in their lowest bits, the next above, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (torch.unflatten(data, -1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(-3)


def _q8_0(blocks: Tensor) -> Codes:
    return Codes(blocks[..., 2:] ^ 0x80, 128, _half(blocks, 0))


def _q4_0(blocks: Tensor) -> Codes:
    return Codes(_fields(blocks[..., 2:], 4, 16), 8, _half(blocks, 0))


def _k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit scales and minimums in 12 bytes: the last four of each borrow the top bits of the first four."""
    scales, minimums, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1)
    return scales * _half(blocks, 0), minimums * _half(blocks, 2)


def _q4_k(blocks: Tensor) -> Codes:
    return Codes(_fields(blocks[..., 16:], 4, 32), 0, *_k_scales(blocks))


def _q5_k(blocks: Tensor) -> Codes:
    return Codes(_fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4, 0, *_k_scales(blocks))


def _q6_k(blocks: Tensor) -> Codes:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    return Codes(codes, 32, blocks[..., 192:208].view(torch.int8) * _half(blocks, 208))


_UNPACKERS: dict[Format, Callable[[Tensor], Codes]] = {Q8_0: _q8_0, Q4_0: _q4_0, Q4_K: _q4_k, Q5_K: _q5_k, Q6_K: _q6_k}

"""Takes quantised blocks apart into codes and scales, which each back end then lays out in its own way."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import gguf.quants
import torch
from torch import Tensor

from lanewise.core.weights import formats, rocmfp, ternary
from lanewise.core.weights.bits import fields, half, single
from lanewise.core.weights.formats import FLOAT_TYPES, GRID_FORMATS, TERNARY_FORMATS, Format, Stored
from lanewise.core.weights.grids import SIGN_SHIFT, grid_levels, grid_ranks, points

IQ4_LEVELS: tuple[int, ...] = gguf.quants.IQ4_NL.kvalues
MXFP4_LEVELS: tuple[int, ...] = gguf.quants.MXFP4.kvalues  # twice the 4-bit floats, so that they are integers
E4M3_LEVELS = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist())


@dataclass(frozen=True, eq=False)
class Codes:
    """weight = value * scale - minimum, with one scale and minimum for each group of columns.

    The value is `levels[code]` in a format that has levels, and `code - zero` in the others, less any `zeros`.
    """

    codes: Tensor  # uint8 [rows, columns]
    zero: int
    scales: Tensor  # float32 [rows, groups]
    minimums: Tensor | None = None
    levels: tuple[float, ...] = ()
    zeros: Tensor | None = None  # uint8 [rows, groups]


def unpack(stored: Stored) -> Codes:
    """The codes and scales of a quantised matrix, on the device that holds it, before its global scale."""
    if stored.format in GRID_FORMATS:
        return _grid_codes(stored)
    if stored.format in TERNARY_FORMATS:
        return _ternary_codes(stored)
    parts = _UNPACKERS[stored.format](stored.blocks)
    minimums, zeros = (None if part is None else part.flatten(1) for part in (parts.minimums, parts.zeros))
    return replace(parts, codes=parts.codes.flatten(1), scales=parts.scales.flatten(1), minimums=minimums, zeros=zeros)


def decode(stored: Stored) -> Tensor:
    """The float32 weights [rows, columns] that a matrix of any format stands for."""
    if isinstance(stored.scale, Tensor) or stored.scale != 1:
        return decode(replace(stored, scale=1.0)) * stored.row_scales()
    if stored.format in FLOAT_TYPES:
        return stored.data.contiguous().view(FLOAT_TYPES[stored.format]).float()
    parts = unpack(stored)
    values = parts.scales.new_tensor(parts.levels)[parts.codes.int()] if parts.levels else parts.codes.float()
    zeros = parts.zero if parts.zeros is None else parts.zeros[..., None]
    weights = (values.view(*parts.scales.shape, -1) - zeros) * parts.scales[..., None]
    if parts.minimums is not None:
        weights -= parts.minimums[..., None]
    return weights.flatten(1)


def _grid_codes(stored: Stored) -> Codes:
    parts = points(stored)
    ranks = grid_ranks(stored.format).to(stored.data.device)[parts.indices.int()].flatten(1)
    return Codes(fields(parts.signs, 1) << SIGN_SHIFT | ranks, 0, parts.scales, levels=grid_levels(stored.format))


def _ternary_codes(stored: Stored) -> Codes:
    parts = ternary.shifted_points(stored)
    values = ternary.grid().to(stored.data.device)[parts.indices.int() % ternary.POINTS]
    lowered = (parts.indices // ternary.POINTS * ternary.LOWERED).to(torch.uint8)
    return Codes((values | lowered[..., None]).flatten(1), 0, parts.scales.flatten(1), levels=ternary.LEVELS)


def _nibbles(data: Tensor) -> Tensor:
    return fields(data, 4, 16)


def _five_bits(data: Tensor) -> Tensor:
    return _nibbles(data[..., 4:]) | fields(data[..., :4], 1) << 4


def _q8_0(blocks: Tensor) -> Codes:
    return Codes(blocks[..., 2:] ^ 0x80, 128, half(blocks, 0))


def _q4_0(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 2:]), 8, half(blocks, 0))


def _q4_1(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 4:]), 0, half(blocks, 0), -half(blocks, 2))


def _q5_0(blocks: Tensor) -> Codes:
    return Codes(_five_bits(blocks[..., 2:]), 16, half(blocks, 0))


def _q5_1(blocks: Tensor) -> Codes:
    return Codes(_five_bits(blocks[..., 4:]), 0, half(blocks, 0), -half(blocks, 2))


def _q2_k(blocks: Tensor) -> Codes:
    scales, minimums = blocks[..., :16] & 15, blocks[..., :16] >> 4
    return Codes(fields(blocks[..., 16:80], 2, 32), 0, scales * half(blocks, 80), minimums * half(blocks, 82))


def _q3_k(blocks: Tensor) -> Codes:
    codes = fields(blocks[..., 32:96], 2, 32) | fields(blocks[..., :32], 1, 32) << 2
    scales = fields(blocks[..., 96:104], 4, 8) | fields(blocks[..., 104:108], 2, 4) << 4
    return Codes(codes, 4, (scales.float() - 32) * half(blocks, 108))


def _k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit scales and minimums in 12 bytes: the last four of each borrow the top bits of the first four."""
    scales, minimums, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1)
    return scales * half(blocks, 0), minimums * half(blocks, 2)


def _q4_k(blocks: Tensor) -> Codes:
    return Codes(fields(blocks[..., 16:], 4, 32), 0, *_k_scales(blocks))


def _q5_k(blocks: Tensor) -> Codes:
    return Codes(fields(blocks[..., 48:], 4, 32) | fields(blocks[..., 16:48], 1, 32) << 4, 0, *_k_scales(blocks))


def _q6_k(blocks: Tensor) -> Codes:
    codes = fields(blocks[..., :128], 4, 64) | fields(blocks[..., 128:192], 2, 32) << 4
    return Codes(codes, 32, blocks[..., 192:208].view(torch.int8) * half(blocks, 208))


def _iq4_nl(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 2:]), 0, half(blocks, 0), levels=IQ4_LEVELS)


def _iq4_xs(blocks: Tensor) -> Codes:
    scales = fields(blocks[..., 4:8], 4) | fields(blocks[..., 2:4], 2) << 4
    return Codes(_nibbles(blocks[..., 8:]), 0, (scales.float() - 32) * half(blocks, 0), levels=IQ4_LEVELS)


def _mxfp4(blocks: Tensor) -> Codes:
    """The scale is 2 ** (byte - 128), built from its bits: the two smallest are subnormal."""
    exponent = blocks[..., :1].int()
    bits = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return Codes(_nibbles(blocks[..., 1:]), 0, bits.view(torch.float32), levels=MXFP4_LEVELS)


def _nvfp4(blocks: Tensor) -> Codes:
    """Its scales have no sign and no NaN: the byte 0x7F is zero."""
    stored = blocks[..., :4]
    scales = ((stored & 0x7F).short() << 7).view(torch.float16).float() * 2**7
    return Codes(fields(blocks[..., 4:], 4, 8), 0, scales * (stored != 0x7F), levels=MXFP4_LEVELS)


def _nvfp4_modelopt(blocks: Tensor) -> Codes:
    scales = blocks[..., :1].view(torch.float8_e4m3fn).float() / 2
    return Codes(fields(blocks[..., 1:], 4), 0, scales, levels=MXFP4_LEVELS)


def _rocmfp2(blocks: Tensor) -> Codes:
    return Codes(fields(blocks[..., :8], 2), 1, rocmfp.scales(blocks[..., 8:]))


def _rocmfp3(blocks: Tensor) -> Codes:
    return Codes(rocmfp.stream(blocks[..., :12], 3), 0, rocmfp.scales(blocks[..., 12:]), levels=rocmfp.FP3_LEVELS)


def _rocmfp4(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., :16]), 0, rocmfp.scales(blocks[..., 16:]), levels=rocmfp.FP4_LEVELS)


def _rocmfp6(blocks: Tensor) -> Codes:
    """The file's codes are a sign over a magnitude."""
    codes = rocmfp.stream(blocks[..., :24], 6)
    return Codes(torch.where(codes < 32, 32 + codes, 64 - codes), 32, rocmfp.scales(blocks[..., 24:]))


def _rocmfp8(blocks: Tensor) -> Codes:
    return Codes(blocks[..., :32] ^ 0x80, 128, rocmfp.scales(blocks[..., 32:]))


def _fp8(blocks: Tensor) -> Codes:
    return Codes(blocks[..., 4:], 0, single(blocks, 0), levels=E4M3_LEVELS)


def _int4(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 6:]), 0, single(blocks, 0), zeros=blocks[..., 4:5] & 15)


def _int8(blocks: Tensor) -> Codes:
    return Codes(blocks[..., 6:], 0, single(blocks, 0), zeros=blocks[..., 4:5])


_UNPACKERS: dict[Format, Callable[[Tensor], Codes]] = {
    formats.Q8_0: _q8_0,
    formats.Q4_0: _q4_0,
    formats.Q4_1: _q4_1,
    formats.Q5_0: _q5_0,
    formats.Q5_1: _q5_1,
    formats.Q2_K: _q2_k,
    formats.Q3_K: _q3_k,
    formats.Q4_K: _q4_k,
    formats.Q5_K: _q5_k,
    formats.Q6_K: _q6_k,
    formats.IQ4_NL: _iq4_nl,
    formats.IQ4_XS: _iq4_xs,
    formats.ROCMFP2: _rocmfp2,
    formats.ROCMFP3: _rocmfp3,
    formats.ROCMFP4: _rocmfp4,
    formats.ROCMFP4_FAST: _rocmfp4,
    formats.ROCMFP6: _rocmfp6,
    formats.ROCMFP8: _rocmfp8,
    formats.MXFP4: _mxfp4,
    formats.NVFP4: _nvfp4,
    formats.NVFP4_MODELOPT: _nvfp4_modelopt,
    formats.FP8_32: _fp8,
    formats.FP8_128: _fp8,
    formats.INT4_32: _int4,
    formats.INT4_128: _int4,
    formats.INT8_32: _int8,
}

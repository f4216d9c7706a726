"""Puts codes and scales, which a file keeps apart, together as blocks. Nothing here changes a weight's value."""

import torch
from torch import Tensor

from lanewise.core.weights.bits import fields
from lanewise.core.weights.formats import FP8_32, FP8_128, INT4_32, INT4_128, INT8_32, MXFP4, Q4_0, Q8_0, Format

NARROWEST = 32  # block, of those that are made here


def fp8_format(columns: int, group: int) -> Format:
    """For a matrix in which so many columns share a scale."""
    return FP8_32 if columns % 128 or group % 128 else FP8_128


def integer_format(bits: int, columns: int, group: int, plain: bool) -> Format:
    """The same for integers. `plain` ones have float16 scales and the middle code for zero, as ggml's types have."""
    if plain and bits in (4, 8):
        return Q4_0 if bits == 4 else Q8_0
    return INT8_32 if bits > 4 else INT4_32 if columns % 128 or group % 128 else INT4_128


def fp8_blocks(form: Format, codes: Tensor, scales: Tensor) -> Tensor:
    """From uint8 [rows, columns], and a scale for each block."""
    return _joined(_bytes(scales.float()), codes.reshape(*scales.shape, form.block))


def integer_blocks(form: Format, bits: int, stream: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """From uint8 [rows, bytes] that hold codes in order, lowest bits first, and a scale and a zero for each block."""
    if form in (Q8_0, INT8_32):
        codes = stream ^ 0x80 if form == Q8_0 else stream
    else:
        codes = _split_nibbles(stream) if bits == 4 else _paired(fields(stream, bits))
    heads = [_bytes(scales)] if form in (Q4_0, Q8_0) else [_bytes(scales.float()), _bytes(zeros.short())]
    return _joined(*heads, codes.reshape(*scales.shape, -1))


def mxfp4_blocks(stream: Tensor, exponents: Tensor) -> Tensor:
    """From 4-bit floats in order, and an E8M0 byte for each block."""
    return _joined(exponents[..., None], _split_nibbles(stream).view(*exponents.shape, MXFP4.block_bytes - 1))


def powers_of_two(exponents: Tensor) -> Tensor:
    """What E8M0 bytes stand for, as float32."""
    return exponents.contiguous().view(torch.float8_e8m0fnu).float()


def by_blocks(groups: Tensor, group: int, form: Format, columns: int) -> Tensor:
    """A value for each `group` columns, at each of the blocks that those make. The last group may be cut short."""
    return groups.repeat_interleave(group // form.block, -1)[..., : columns // form.block]


def _split_nibbles(stream: Tensor) -> Tensor:
    """From two neighbours in a byte to ggml's order, in which byte i of 16 holds the codes i and i + 16."""
    early, late = stream.reshape(-1, 16).clone().view(torch.int64).unbind(1)
    low = 0x0F0F0F0F0F0F0F0F
    evens, odds = (early & low | (late & low) << 4), (early >> 4 & low | late & ~low)
    return (odds.view(torch.uint8).short() << 8).bitwise_or_(evens.view(torch.uint8)).view(torch.uint8)


def _paired(codes: Tensor) -> Tensor:
    early, late = codes.reshape(-1, 2, 16).unbind(1)
    return early | late << 4


def _bytes(values: Tensor) -> Tensor:
    return values.flatten().clone().view(torch.uint8).view(*values.shape, -1)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts, -1).flatten()

"""Decoders of the formats that safetensors are repacked to: 8-bit floats, and integers with zero points.

Their float32 scales become float16, under one power of two for the matrix.
"""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, beside, fma, onto, shifted, spread
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.planes import STEP, Decoder, load, load_factors, steps, words
from lanewise.core.weights import formats
from lanewise.core.weights.bits import single
from lanewise.core.weights.blocks import unpack
from lanewise.core.weights.formats import Stored

_FP8 = constexpr(0xBF80 - 0x10000)  # the bits of a float16 that hold 2 ** -8 of an 8-bit float, as an int16
_SIGN = constexpr(-0x8000)


def _fp8_planes(stored: Stored, scale: float) -> list[Tensor]:
    """A word has one code in its place, and the sign and the magnitude of another in the bits that are left.

    A code that is NaN makes its block's scale one. A step's only scale is there twice, to fill a word of 32 bits.
    """
    parts = unpack(stored)
    spoilt = (parts.codes.view(*parts.scales.shape, -1) | 0x80).amax(2) == 0xFF
    scales = (parts.scales / scale * 256).masked_fill(spoilt, torch.nan).half()
    early, late = steps(parts.codes, STEP.value).short().chunk(2, 2)
    packed = early >> 7 << 15 | (early & 0x7F) << 7 | late >> 7 << 14 | late & 0x7F
    return [packed, steps(scales, 4) if stored.format.block == 32 else torch.stack([scales, scales], 2)]


@jit
def _floats(packed: Value, PTX: constexpr) -> Value:
    nothing = tl.full((1, 1), 0, tl.int16)
    late = onto(shifted(packed, -7, PTX), 0x3F80, onto(shifted(packed, -1, PTX), _SIGN, nothing, PTX), PTX)
    return beside(onto(packed, _FP8, nothing, PTX), late).to(tl.float16, bitcast=True)


@jit
def _fp8_32(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _floats(load(planes[0], step, row, 64), PTX) * across(load(planes[1], step, row, 4), STEP)


@jit
def _fp8_128(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _floats(load(planes[0], step, row, 64), PTX) * load_factors(planes[1], 2 * step, row)[0]


def _integer_planes(bits: int, stored: Stored, scale: float) -> list[Tensor]:
    """The codes, their scales, and what is added to a code that lies in the mantissa of a power of two.

    That power is 64 for the second nibble of a byte, which is read where it stands, and otherwise 1024. A step's only
    scale and zero point share a plane.
    """
    parts = unpack(stored)
    assert parts.zeros is not None
    scales, offsets = (parts.scales / scale).half(), -1024 - parts.zeros.half()
    if stored.format.block == STEP.value:
        return [words(parts.codes, bits), torch.stack([scales, offsets], 2)]
    if bits == 4:
        offsets[:, 1::2] += 1024 - 64
    return [words(parts.codes, bits), steps(scales, 4), steps(offsets, 4)]


@jit
def _nibble(packed: Value, INDEX: constexpr, PTX: constexpr) -> Value:
    at: constexpr = INDEX % 2 * 4
    power = tl.full((1, 1), 25 - at << 10, tl.int16)
    return onto(shifted(packed, INDEX // 2 * 8, PTX), 15 << at, power, PTX).to(tl.float16, bitcast=True)


@jit
def _plus(values: Value, offsets: Value, PTX: constexpr) -> Value:
    return fma(values, tl.full((1, 1), 1, tl.float16), offsets, PTX)


@jit
def _by_groups_of_32(biased: Value, planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = _plus(biased, across(load(planes[2], step, row, 4), STEP), PTX)
    return values * across(load(planes[1], step, row, 4), STEP)


@jit
def _int4_32(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    packed = load(planes[0], step, row, 32)
    early = beside(_nibble(packed, 0, PTX), _nibble(packed, 1, PTX))
    late = beside(_nibble(packed, 2, PTX), _nibble(packed, 3, PTX))
    return _by_groups_of_32(beside(early, late), planes, step, row, PTX)


@jit
def _int4_128(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    packed = load(planes[0], step, row, 32)
    scale, offset = load_factors(planes[1], 2 * step, row)
    offsets = offset, offset + tl.full((1, 1), 1024 - 64, tl.float16)
    quarters: Value = ()
    for index in tl.static_range(4):
        quarters += (_plus(_nibble(packed, index, PTX), offsets[index % 2], PTX),)
    return beside(beside(quarters[0], quarters[1]), beside(quarters[2], quarters[3])) * scale


@jit
def _int8_32(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    octets = spread(load(planes[0], step, row, 64), 8, 0, 16, 0, PTX)
    biased = onto(octets, 255, tl.full((1, 1), 25 << 10, tl.int16), PTX)
    return _by_groups_of_32(biased.to(tl.float16, bitcast=True), planes, step, row, PTX)


def _peak(largest: int, stored: Stored) -> Tensor:
    return single(stored.blocks, 0) * largest


DECODERS = {
    formats.FP8_32: Decoder(_fp8_planes, _fp8_32, peak=partial(_peak, 448)),
    formats.FP8_128: Decoder(_fp8_planes, _fp8_128, peak=partial(_peak, 448)),
    formats.INT4_32: Decoder(partial(_integer_planes, 4), _int4_32, peak=partial(_peak, 15)),
    formats.INT4_128: Decoder(partial(_integer_planes, 4), _int4_128, peak=partial(_peak, 15)),
    formats.INT8_32: Decoder(partial(_integer_planes, 8), _int8_32, peak=partial(_peak, 255)),
}

"""Decoders of the ROCmFP formats. Scales stay bytes, one for each 16 weights, and every weight is exact in float16."""

from functools import partial

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, codes, octets, onto, spread
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.levels import level_table, looked_up
from lanewise.core.kernels.gpu.planes import STEP, Decoder, load, words
from lanewise.core.weights import formats
from lanewise.core.weights.blocks import unpack
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.rocmfp import FP4_LEVELS, LARGEST_SCALE

_FP4 = level_table(FP4_LEVELS)


def _planes(low: int, high: int, stored: Stored, scale: float) -> list[Tensor]:
    """The codes' low bits, the scale bytes with the invalid ones cleared, and any high bits."""
    values, scales = unpack(stored).codes, stored.blocks[..., 4 * (low + high) :].expand(-1, -1, 2).flatten(1)
    planes = [words(values, low), words(scales * (scales <= LARGEST_SCALE), 8, 8)]
    return [*planes, words(values >> low, high)] if high else planes


@jit
def _scaled(values: Value, planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    """A scale byte is the middle of a float16 that is 128 times too small."""
    bits = onto(spread(load(planes[1], step, row, 4), 8, 0, 16, 7, PTX), 0x3F80, tl.full((1, 1), 0, tl.int16), PTX)
    return values * across(bits.to(tl.float16, bitcast=True) * tl.full((1, 1), 128, tl.float16), STEP)


@jit
def _fp2(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _scaled(codes(load(planes[0], step, row, 16), 2, 1, PTX), planes, step, row, PTX)


@jit
def _fp3(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    """As the exponent of a float16, two bits stand for 0, 1, 2 and 4 times 2 ** -14."""
    size = onto(spread(load(planes[0], step, row, 16), 2, 0, 16, 10, PTX), 0xC00, tl.full((1, 1), 0, tl.int16), PTX)
    signed = onto(spread(load(planes[2], step, row, 8), 1, 0, 16, 15, PTX), -0x8000, size, PTX)
    return _scaled(signed.to(tl.float16, bitcast=True) * tl.full((1, 1), 16384, tl.float16), planes, step, row, PTX)


@jit
def _fp4(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _scaled(looked_up(load(planes[0], step, row, 32), _FP4, PTX), planes, step, row, PTX)


@jit
def _fp6(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(load(planes[0], step, row, 32), 4, 32, PTX, load(planes[2], step, row, 16), 2)
    return _scaled(values, planes, step, row, PTX)


@jit
def _fp8(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _scaled(octets(load(planes[0], step, row, 64), 128, PTX), planes, step, row, PTX)


DECODERS = {
    formats.ROCMFP2: Decoder(partial(_planes, 2, 0), _fp2),
    formats.ROCMFP3: Decoder(partial(_planes, 2, 1), _fp3),
    formats.ROCMFP4: Decoder(partial(_planes, 4, 0), _fp4),
    formats.ROCMFP4_FAST: Decoder(partial(_planes, 4, 0), _fp4),
    formats.ROCMFP6: Decoder(partial(_planes, 4, 2), _fp6),
    formats.ROCMFP8: Decoder(partial(_planes, 8, 0), _fp8),
}

"""The decoder of NVFP4, whose codes and scales are small floats. Their bits are moved into those of a float16.

A code's sign goes to bit 15 and its three other bits to bits 11 to 9, which makes 2 ** -14 of its value, subnormals
included. A scale is kept as the exponent and first three mantissa bits of 2 ** 7 times itself. Their product is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, beside, onto, shifted, spread
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.planes import STEP, Decoder, load, steps, words
from lanewise.core.weights.blocks import unpack
from lanewise.core.weights.formats import NVFP4_FORMATS, Stored

_CODE = constexpr(0x8E00 - 0x10000)  # the bits of a float16 that a code fills, as an int16
_SCALE = constexpr(0x7F80)

# For each of a word's four codes: how far its sign, and its magnitude, lie below their places.
_DROPS = ((0, 0), (3, 3), (1, 6), (2, 9))

_UNIT = 2.0**7


def _planes(stored: Stored, scale: float) -> list[Tensor]:
    """Codes take on the sign of their scale, which leaves it eight bits."""
    parts = unpack(stored)
    negative = parts.codes.view(*parts.scales.shape, -1) >> 3 ^ parts.scales.signbit()[..., None]
    signs, magnitudes = (steps(x, STEP.value).int().chunk(4, 2) for x in (negative.flatten(1), parts.codes & 7))
    placed = [signs[n] << 15 - sign | magnitudes[n] << 9 - magnitude for n, (sign, magnitude) in enumerate(_DROPS)]
    scales = (parts.scales * (2**15 / _UNIT)).half().view(torch.int16)  # the levels are twice the codes' values
    return [torch.stack(placed).sum(0, dtype=torch.int32).short(), words(scales >> 7, 8, 8)]


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _raise_ptx(mask: int, factor: int) -> str:
    return f"{{ .reg .b32 own; and.b32 own, $1, {mask * 0x10001}; mul.lo.u32 $0, own, {factor}; }}"


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _drop(index: int, part: int) -> int:
    return _DROPS[index][part]


@jit
def _raised(packed: Value, SIGN: constexpr, MAGNITUDE: constexpr, PTX: constexpr) -> Value:
    """A code in its place, with rubbish around it. One product makes both shifts, and their strays carry no further."""
    mask: constexpr = 1 << 15 - SIGN | 7 << 9 - MAGNITUDE
    factor: constexpr = 1 << SIGN | 1 << MAGNITUDE
    if SIGN == MAGNITUDE:
        return shifted(packed, -SIGN, PTX)
    elif PTX:
        return tl.inline_asm_elementwise(_raise_ptx(mask, factor), "=r,r", [packed], tl.int16, True, 2)
    else:
        return ((packed.to(tl.int32) & mask) * factor).to(tl.int16)


@jit
def _only(bits: Value, MASK: constexpr, PTX: constexpr) -> Value:
    return onto(bits, MASK, tl.full((1, 1), 0, tl.int16), PTX).to(tl.float16, bitcast=True)


@jit
def _nvfp4(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    packed = load(planes[0], step, row, 32)
    quarters: Value = ()
    for index in tl.static_range(4):
        quarters += (_only(_raised(packed, _drop(index, 0), _drop(index, 1), PTX), _CODE, PTX),)
    scales = _only(spread(load(planes[1], step, row, 4), 8, 0, 16, 7, PTX), _SCALE, PTX)
    return beside(beside(quarters[0], quarters[1]), beside(quarters[2], quarters[3])) * across(scales, STEP)


DECODERS = dict.fromkeys(NVFP4_FORMATS, Decoder(_planes, _nvfp4, unit=_UNIT))

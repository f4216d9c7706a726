"""Decoders of the formats in which a nibble picks one of 16 levels."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, beside, octets
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.linear import block_planes
from lanewise.core.kernels.gpu.planes import STEP, Decoder, load
from lanewise.core.weights import formats
from lanewise.core.weights.blocks import IQ4_LEVELS, MXFP4_LEVELS, unpack
from lanewise.core.weights.formats import Stored


def level_table(levels: tuple[int, ...]) -> constexpr:
    return constexpr(int.from_bytes(bytes(level + 128 for level in levels), "little"))


_IQ4, _MXFP4 = level_table(IQ4_LEVELS), level_table(MXFP4_LEVELS)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _four_levels(table: int, index: int) -> int:
    return table >> 32 * index & 0xFFFFFFFF


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _lookup_ptx(table: int) -> str:
    """`prmt` picks four of eight bytes by nibbles: look in both halves of the table, then pick by the top bits."""
    a, b, c, d = (table >> 32 * index & 0xFFFFFFFF for index in range(4))
    return f"""{{ .reg .b32 index, half, low, high, first, second;
        and.b32 index, $2, 0x77777777; shr.b32 half, $2, 1; lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;
        prmt.b32 low, {a}, {b}, index; prmt.b32 high, {c}, {d}, index; prmt.b32 first, low, high, half;
        shr.b32 index, index, 16; shr.b32 half, half, 16;
        prmt.b32 low, {a}, {b}, index; prmt.b32 high, {c}, {d}, index; prmt.b32 second, low, high, half;
        prmt.b32 $0, first, second, 0x5410; prmt.b32 $1, first, second, 0x7632; }}"""


@jit
def _lookup(nibbles: Value, TABLE: constexpr) -> Value:
    low = tl.where((nibbles & 4) > 0, _four_levels(TABLE, 1), _four_levels(TABLE, 0))
    high = tl.where((nibbles & 4) > 0, _four_levels(TABLE, 3), _four_levels(TABLE, 2))
    four = tl.where((nibbles & 8) > 0, high.to(tl.int32), low.to(tl.int32))
    return four >> 8 * (nibbles & 3) & 255


@jit
def looked_up(packed: Value, TABLE: constexpr, PTX: constexpr) -> Value:
    if PTX:
        early, late = tl.inline_asm_elementwise(_lookup_ptx(TABLE), "=r,=r,r", [packed], (tl.int16, tl.int16), True, 2)
    else:
        wide = packed.to(tl.int32)
        early = (_lookup(wide, TABLE) | _lookup(wide >> 4, TABLE) << 8).to(tl.int16)
        late = (_lookup(wide >> 8, TABLE) | _lookup(wide >> 12, TABLE) << 8).to(tl.int16)
    return beside(octets(early, 128, PTX), octets(late, 128, PTX))


@jit
def _levels(planes: Pointer, step: Value, row: Value, TABLE: constexpr, PTX: constexpr) -> Value:
    return looked_up(load(planes[0], step, row, 32), TABLE, PTX) * across(load(planes[1], step, row, 4), STEP)


@jit
def _iq4(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _levels(planes, step, row, _IQ4, PTX)


@jit
def _mxfp4(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _levels(planes, step, row, _MXFP4, PTX)


def _peak(stored: Stored) -> Tensor:
    return unpack(stored).scales * 128


DECODERS = {
    formats.IQ4_NL: Decoder(partial(block_planes, 4, 0), _iq4),
    formats.IQ4_XS: Decoder(partial(block_planes, 4, 0), _iq4, peak=_peak),
    formats.MXFP4: Decoder(partial(block_planes, 4, 0), _mxfp4, peak=_peak),
}

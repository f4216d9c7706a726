"""Decoders of the formats in which an index picks the magnitudes of 8 or 4 weights from a grid.

A thread takes four magnitudes at a time, as the bytes of one word. Under a byte that holds its sign, a magnitude is
already a subnormal float16, so it needs only to be multiplied by a scale that is 2 ** 24 too large. The
ternary formats have no signs: their bytes go into the mantissa of 1024, which is then subtracted.
"""

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, beside, fma, integers, spread
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.planes import STEP, Decoder, factored, load, load_factors, steps, words
from lanewise.core.weights import ternary
from lanewise.core.weights.bits import fields
from lanewise.core.weights.formats import GRID_FORMATS, TERNARY_FORMATS, Format, Stored
from lanewise.core.weights.grids import grid, points

_SUBNORMAL = 2.0**24


def _planes(stored: Stored, scale: float) -> list[Tensor]:
    """The indices' low bytes; signs; a nibble n for each 16 columns, which scales them by 2n + 1; the factor; and the
    indices' high bits, if the grid needs them."""
    unit, factors = factored(stored, 0)
    parts, (size, width) = points(unit), grid(stored.format).shape
    odd = (parts.scales / parts.unit).repeat_interleave(stored.columns // 16 // parts.scales.shape[1], 1)
    factors = pad((factors[..., :1].view(torch.float16).float() * (parts.unit * _SUBNORMAL / scale)).half(), (0, 1))
    # Bit j of byte b is the sign of column 16j + b.
    signs = steps(fields(parts.signs, 1), STEP.value).unflatten(2, (8, 16))
    shifts = torch.arange(8, dtype=torch.uint8, device=signs.device)
    signs = (signs << shifts[:, None]).sum(2, dtype=torch.uint8).view(torch.int32)
    count = STEP.value // width
    high = [words(parts.indices >> 8, 2, count)] if size > 256 else []
    return [words(parts.indices, 8, count), signs, words(odd // 2, 4, 8), factors, *high]


def _peak(stored: Stored) -> Tensor:
    return points(stored).scales * _SUBNORMAL


@jit
def _sign_bytes(signs: Value, FIRST: constexpr = 0, COUNT: constexpr = 8) -> Value:
    if COUNT == 1:
        return signs << 7 - FIRST & -0x7F7F7F80
    else:
        return beside(_sign_bytes(signs, FIRST, COUNT // 2), _sign_bytes(signs, FIRST + COUNT // 2, COUNT // 2))


@jit
def _signed(magnitudes: Value, signs: Value, PTX: constexpr) -> Value:
    """Each byte of the magnitudes under that byte of the signs, as float16: [rows, 4 * words]."""
    if PTX:
        mix: constexpr = (
            "{ .reg .b32 t; prmt.b32 t, $4, $5, 0x5140; mov.b32 {$0, $1}, t;"
            " prmt.b32 t, $4, $5, 0x7362; mov.b32 {$2, $3}, t; }"
        )
        four = tl.inline_asm_elementwise(mix, "=h,=h,=h,=h,r,r", [magnitudes, signs], (tl.int16,) * 4, True, 1)
    else:
        four = ()
        for byte in tl.static_range(4):
            four += ((magnitudes >> 8 * byte & 255 | signs >> 8 * byte << 8).to(tl.int16),)
    halves = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
    return halves.reshape(magnitudes.shape[0], STEP).to(tl.float16, bitcast=True)


def _tables(form: Format, device: torch.device) -> list[Tensor]:
    """The grid, and for each word of a step the address of that word in the first point."""
    table = (8 * ternary.grid() if form in TERNARY_FORMATS else grid(form)).view(torch.int32).to(device)
    return [table, table.data_ptr() + 4 * (torch.arange(STEP.value // 4, device=device) % table.shape[1])]


@jit
def _gather(addresses: Value, table: Pointer, indices: Value, WORDS: constexpr, PTX: constexpr) -> Value:
    """Triton would prefetch a plain load into shared memory, which is several times slower for scattered words."""
    if PTX:
        fetch: constexpr = "{ .reg .b64 at; mad.wide.u32 at, $2, $3, $1; ld.global.nc.b32 $0, [at]; }"
        size = tl.full((1, 1), 4 * WORDS, tl.int32)
        return tl.inline_asm_elementwise(fetch, "=r,l,r,r", [addresses, indices, size], tl.int32, True, 1)
    else:
        return tl.load(table + indices * WORDS + tl.arange(0, STEP // 4)[None, :] % WORDS)


@jit
def _points(planes: Pointer, step: Value, row: Value, WORDS: constexpr, PTX: constexpr) -> Value:
    count: constexpr = STEP // 4 // WORDS
    indices = spread(load(planes[0], step, row, count // 2), 8, 0, 16, 0, 0).to(tl.int32) & 255
    if len(planes) == 7:
        high = spread(load(planes[4], step, row, count // 8), 2, 0, 16, 8, 0).to(tl.int32)
        indices |= high & 3 << 8
    magnitudes = _gather(planes[len(planes) - 1], planes[len(planes) - 2], across(indices, STEP // 4), WORDS, PTX)
    values = _signed(magnitudes, _sign_bytes(load(planes[1], step, row, 4)), PTX)

    nibbles = integers(spread(load(planes[2], step, row, 2), 4, 0, 16, 0, PTX), 4, 0, 0, PTX)
    odd = fma(nibbles, tl.full((1, 1), 2, tl.float16), tl.full((1, 1), 1, tl.float16), PTX)
    return values * across(odd * load_factors(planes[3], step, row)[0], STEP)


@jit
def _eights(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _points(planes, step, row, 2, PTX)


@jit
def _fours(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _points(planes, step, row, 1, PTX)


def _ternary_planes(stored: Stored, scale: float) -> list[Tensor]:
    """The indices' low bytes; their high bits, under one that is set for a point moved up; odd scales; the factor."""
    parts = ternary.shifted_points(stored)
    indices, factors = parts.indices.flatten(1) ^ ternary.POINTS, pad((parts.factors / 8 / scale).half(), (0, 1))
    return [words(indices, 8, 16), words(indices >> 8, 4, 16), words(parts.odds.flatten(1), 4, 8), factors]


def _ternary_peak(stored: Stored) -> Tensor:
    return ternary.shifted_points(stored).scales * max(ternary.LEVELS)


@jit
def _ternary(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    """A byte of the table is 0, 8 or 16, and 2 more once it is moved up. That is its level plus 9."""
    low = spread(load(planes[0], step, row, 8), 8, 0, 16, 0, 0).to(tl.int32) & 255
    high = spread(load(planes[1], step, row, 4), 4, 0, 16, 8, 0).to(tl.int32)
    point = _gather(planes[5], planes[4], across(low | high & 7 << 8, STEP // 4), 2, PTX)
    moved = point + across((high >> 11 & 1) * 0x02020202, STEP // 4)
    biased = _signed(moved, tl.full((1, 1), 0x64646464, tl.int32), PTX)
    levels = fma(biased, tl.full((1, 1), 1, tl.float16), tl.full((1, 1), -1024 - 9, tl.float16), PTX)
    odd = integers(spread(load(planes[2], step, row, 2), 4, 0, 16, 0, PTX), 4, 0, 0, PTX)
    return levels * across(odd * load_factors(planes[3], step, row)[0], STEP)


DECODERS = {
    form: Decoder(_planes, _eights if grid(form).shape[1] == 8 else _fours, peak=_peak, tables=_tables)
    for form in GRID_FORMATS
} | dict.fromkeys(TERNARY_FORMATS, Decoder(_ternary_planes, _ternary, peak=_ternary_peak, tables=_tables))

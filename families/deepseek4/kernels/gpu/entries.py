"""Finds, writes and reads cache entries inside other kernels. SIZE, ROUNDED and BITS are a codec's."""

import triton
import triton.language as tl
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import beside
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.state.kinds import PAGE
from lanewise.families.deepseek4.kernels.codecs import ROUNDINGS

_PAGE = constexpr(PAGE)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _of(bits: int, trait: str) -> int:
    return int(getattr(ROUNDINGS[bits], trait))


@jit
def block_entries(
    block: Value, there: Value, pages: Pointer, committed: Value, path: Pointer, RATIO: constexpr
) -> Value:
    """From the stream's row of the page table, or else the scratch entry of the ancestor that ended the block."""
    depth = (block + 1) * RATIO - 1 - committed
    own = tl.load(pages + block // _PAGE, there & (depth < 0), 0) + block % _PAGE
    return tl.where(depth < 0, own, tl.load(path + depth, there & (depth >= 0), 0))


@jit
def _power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).to(tl.float32, bitcast=True)


@jit
def _pairs(x: Value) -> Value:
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@jit
def rotate(x: Value, frequencies: Pointer, position: Value, PAIRS: constexpr) -> Value:
    """Heads [heads, size]."""
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (x.shape[1] // 2 - PAIRS)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair >= 0, 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    u, v = _pairs(x)
    u, v = tl.where(pair >= 0, tl.fma(u, cos, -v * sin), u), tl.where(pair >= 0, tl.fma(v, cos, u * sin), v)
    return tl.join(u, v).reshape(x.shape)


@jit
def _hadamard(x: Value) -> Value:
    """Each stage pairs neighbours and parts their sums from their differences, so the last restores the order."""
    for stage in tl.static_range(9):
        if 1 << stage < x.shape[1]:
            u, v = _pairs(x)
            x = beside(u + v, u - v)
    return x * x.shape[1] ** -0.5


@jit
def write_entries(
    entries: Pointer, there: Value, x: Value, WIDTH: constexpr, ROUNDED: constexpr, BITS: constexpr
) -> None:
    """`entries` and `there` are [heads, 1]."""
    heads: constexpr = x.shape[0]
    size: constexpr = x.shape[1]
    column = tl.arange(0, size)[None, :]
    tl.store(entries + column - ROUNDED, x.to(tl.float16), there & (column >= ROUNDED))
    if BITS:
        mantissa: constexpr = _of(BITS, "mantissa")
        least: constexpr = _of(BITS, "least_exponent")
        groups: constexpr = size // _of(BITS, "group")
        if _of(BITS, "hadamard"):
            x = _hadamard(x)
        bits = x.to(tl.int32, bitcast=True).reshape(heads, groups, size // groups)
        peak = tl.maximum(tl.max(bits & 0x7FFFFFFF, 2), _of(BITS, "least_peak_bits"))
        scale = peak - _of(BITS, "largest_bits") + 0x7FFFFF >> 23
        sizes = (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True) * _power_of_two(-scale)[:, :, None]
        exponent = tl.maximum((sizes.to(tl.int32, bitcast=True) >> 23) - 127, least)
        rounder = _power_of_two(exponent + 23 - mantissa)  # adding it leaves a count of steps in the low bits
        codes = (exponent - least << mantissa) + ((sizes + rounder).to(tl.int32, bitcast=True) & 255)
        codes = (codes & (1 << BITS - 1) - 1 | bits >> 31 & 1 << BITS - 1).reshape(heads, size)
        if BITS == 4:
            low, high = _pairs(codes)
            codes = low | high << 4

        octets, count = (entries + size - ROUNDED).to(tl.pointer_type(tl.uint8)), ROUNDED * BITS // 8
        place, group, spare = tl.arange(0, codes.shape[1])[None, :], tl.arange(0, groups)[None, :], tl.arange(0, 16)
        used = count + ROUNDED * groups // size
        tl.store(octets + place, codes.to(tl.uint8), there & (place < count))
        scale = tl.where(peak < 0x7F800000, scale + 127, 255)
        tl.store(octets + count + group, scale.to(tl.uint8), there & (count + group < used))
        tl.store(octets + used + spare[None, :], 0, there & (used + spare < 2 * (WIDTH - size + ROUNDED))[None, :])


@jit
def read_entries(entries: Pointer, there: Value, SIZE: constexpr, ROUNDED: constexpr, BITS: constexpr) -> Value:
    """float16 [entries, SIZE], with zeros for those that are not there. `entries` and `there` are [entries, 1]."""
    column = tl.arange(0, SIZE)[None, :]
    if BITS:
        groups: constexpr = SIZE // _of(BITS, "group")
        octets, count = (entries + SIZE - ROUNDED).to(tl.pointer_type(tl.uint8)), ROUNDED * BITS // 8
        place, group = tl.arange(0, SIZE * BITS // 8)[None, :], tl.arange(0, groups)[None, :]
        codes = tl.load(octets + place, there & (place < count), 0).to(tl.int16)
        if BITS == 4:
            codes = tl.join(codes & 15, codes >> 4).reshape(entries.shape[0], SIZE)
        # In the middle of a float16, a code stands for its value times a power of two, subnormal or not.
        halves = (codes & (1 << BITS - 1) - 1) << 10 - _of(BITS, "mantissa") | codes >> BITS - 1 << 15
        values = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (
            1 << 14 + _of(BITS, "least_exponent")
        )
        scales = tl.load(octets + count + group, there & (group < ROUNDED * groups // SIZE), 0).to(tl.int32)
        values = values.reshape(entries.shape[0], groups, SIZE // groups) * _power_of_two(scales - 127)[:, :, None]
        values = values.reshape(entries.shape[0], SIZE).to(tl.float16)
        if ROUNDED < SIZE:
            values = tl.where(
                column < ROUNDED, values, tl.load(entries + column - ROUNDED, there & (column >= ROUNDED), 0.0)
            )
        return values
    else:
        return tl.load(entries + column, there, 0.0)

"""Writes and reads keys and values in the cache types.

Reading gives each thread whole blocks, and works on 32-bit words that hold two neighbours each. Only joins and
reshapes follow, so a tile goes from its loads to its dot without any exchange between threads.
"""

from itertools import pairwise

import numpy as np
import triton.language as tl
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import beside
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.state.cache_types import (
    BLOCK,
    CENTROIDS,
    LARGEST_HALF,
    LONGEST_GROUP,
    SIGNS,
    Side,
    Types,
    packing_of,
)

_BLOCK, _LONGEST_GROUP, _LARGEST_HALF = constexpr(BLOCK), constexpr(LONGEST_GROUP), constexpr(LARGEST_HALF)
_CENTROIDS = constexpr(CENTROIDS)
_EDGES = constexpr(tuple((below + above) / 2 for below, above in pairwise(CENTROIDS)))
_CENTROID_PAIRS = constexpr(tuple(np.array(CENTROIDS, np.float16).view(np.int32).tolist()))
_SIGNS = constexpr(tuple(signs >> at & 0xFFFF for signs in SIGNS for at in range(0, LONGEST_GROUP, 16)))
_BOTH = constexpr(0x10001)  # times a 16-bit pattern: that in both halves of a word


def sides(types: Types | None, heads: int, size: int) -> tuple[Side | None, Side | None, int]:
    """A packing as kernels take it: the keys' side, the values', and an entry's width. Plain float16 has none."""
    if types is None:
        return None, None, 0
    packing = packing_of(types, heads, size)
    return packing.keys, packing.values, packing.width


@jit
def saturated(x: Value, LIMIT: constexpr) -> Value:
    return tl.where(tl.abs(x) > LIMIT, tl.where(x > 0, LIMIT, -LIMIT), x)


@jit
def _flipped(x: Value, WHICH: constexpr) -> Value:
    index = tl.arange(0, x.shape[1])[None, :]
    signs = 0 * index
    for piece in tl.static_range(x.shape[1] // 16):
        signs = tl.where(index // 16 == piece, _SIGNS[WHICH * _LONGEST_GROUP // 16 + piece], signs)
    return tl.where(signs >> index % 16 & 1 != 0, -x, x)


@jit
def rotated(x: Value, GROUP: constexpr, BACK: constexpr) -> Value:
    """R times each group of x, or R's transpose."""
    groups = _flipped(x.reshape(x.numel // GROUP, GROUP), BACK)
    for bit in tl.static_range(8):
        if 1 << bit < GROUP:
            even, odd = groups.reshape(x.numel // GROUP, GROUP // 2, 2).split()
            groups = beside(even + odd, even - odd)
    return (_flipped(groups, 1 - BACK) * GROUP**-0.5).reshape(x.shape)


@jit
def _stepped(x: Value, TYPE: constexpr) -> Value:
    """The codes, scales and minimums of blocks, by ggml's very operations."""
    levels: constexpr = 1 << TYPE.low + TYPE.high
    least = tl.min(x, 1, keep_dims=True)
    if TYPE.offset:
        scale = tl.div_rn(tl.max(x, 1, keep_dims=True) - least, levels - 1.0)
        x -= least
    else:
        peak = tl.max(tl.abs(x), 1, keep_dims=True)
        if TYPE.low == 8:
            scale = tl.div_rn(peak, 127.0)
        else:  # the first of the largest gets the code 0, whatever its sign
            order = 2 * tl.arange(0, _BLOCK)[None, :] + (x < 0).to(tl.int32)
            first = tl.min(tl.where(tl.abs(x) == peak, order, 2 * _BLOCK), 1, keep_dims=True)
            scale = tl.where(first % 2 == 1, peak, -peak) * (2.0 / levels)
    steps = x * tl.div_rn(1.0, tl.where(scale == 0, float("inf"), scale))
    if TYPE.low == 8:  # halves go away from zero
        whole = steps.to(tl.int32)
        codes = whole + (2 * (steps - whole.to(tl.float32))).to(tl.int32) + 128
    else:
        codes = tl.minimum((steps + (0.5 if TYPE.offset else levels / 2 + 0.5)).to(tl.int32), levels - 1)
    return codes, scale, least


@jit
def _nearest(x: Value) -> Value:
    """The codes and scales of rotated groups."""
    length = tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True))
    unit = length * (_LONGEST_GROUP / x.shape[1]) ** 0.5
    codes, sizes = tl.where(x < 0, 4, 0), tl.full(x.shape, _CENTROIDS[0], tl.float32)
    for edge in tl.static_range(3):
        beyond = tl.abs(x) > unit * _EDGES[edge]
        codes, sizes = codes + beyond.to(tl.int32), tl.where(beyond, _CENTROIDS[edge + 1], sizes)
    return codes, tl.minimum(tl.div_rn(length, tl.sqrt_rn(tl.sum(sizes * sizes, 1, keep_dims=True))), _LARGEST_HALF)


@jit
def _write_plane(
    plane: Pointer, words: Value, head: Value, HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr
) -> None:
    """Each head's words, which stand for BLOCK values though it has only SIZE."""
    padded: constexpr = words.numel // head.numel
    index, count = tl.arange(0, padded)[None, :], padded * SIZE // BLOCK
    tl.store(plane + head * count + index, words.reshape(head.numel, padded), (head < HEADS) & (index < count))


@jit
def _words(codes: Value, BITS: constexpr) -> Value:
    fields = (codes & (1 << BITS) - 1).reshape(codes.numel // _BLOCK, 16 // BITS, 2 * BITS)
    return tl.sum(fields << BITS * tl.arange(0, 16 // BITS)[None, :, None], 1).to(tl.int16)


@jit
def write(entry: Pointer, x: Value, head: Value, SIDE: constexpr, HEADS: constexpr, SIZE: constexpr) -> None:
    """Round these heads [n, block] into one side of an entry. A NaN stays one, or makes its group's scale one."""
    form: constexpr = SIDE.form
    block: constexpr = x.shape[1]
    x = saturated(x, form.limit)
    if form.half:
        low = x.to(tl.float16).to(tl.int16, bitcast=True)
    elif form.low == 16:
        bits = x.to(tl.int32, bitcast=True)
        low = tl.where(x != x, -1, bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int16)
    else:
        groups = x.reshape(x.numel // SIDE.group, SIDE.group)
        broken = tl.max((groups != groups).to(tl.int32), 1, keep_dims=True) != 0
        groups = tl.where(broken, 0.0, groups)
        if form.rotated:
            codes, scale = _nearest(rotated(groups, SIDE.group, 0))
        else:
            codes, scale, least = _stepped(groups, form)
        scales = tl.where(broken, -1, scale.to(tl.float16).to(tl.int16, bitcast=True)).to(tl.int16)
        if form.offset:
            scales = tl.join(scales, least.to(tl.float16).to(tl.int16, bitcast=True))
        _write_plane(entry + SIDE.scales_at, scales, head, HEADS, SIZE, block)
        if form.high:
            _write_plane(entry + SIDE.high_at, _words(codes >> form.low, 1), head, HEADS, SIZE, block)
        low = _words(codes, form.low)
    _write_plane(entry + SIDE.low_at, low, head, HEADS, SIZE, block)


@jit
def _halves(pairs: Value) -> Value:
    return pairs.to(tl.int16).to(tl.float16, bitcast=True), (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)


@jit
def _fma(a: Value, b: Value, c: Value, PTX: constexpr) -> Value:
    """Of the float16 pairs in words."""
    if PTX:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        wide = tl.join(*_halves(a)).to(tl.float32) * tl.join(*_halves(b)) + tl.join(*_halves(c))
        first, second = wide.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32).split()
        return first | second << 16


@jit
def _picked(lower: Value, upper: Value, picks: Value, PTX: constexpr) -> Value:
    """For each half of `picks`, that one of the four halves of `lower` and `upper`."""
    nibbles = picks * 0x222200 + 0x10100000 >> 16  # for each byte of the result, which of the eight it is
    if PTX:
        permute: constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(permute, "=r,r,r,r", [lower, upper, nibbles], tl.int32, True, 1)
    else:
        first = tl.where(nibbles & 4 != 0, upper, lower) >> (nibbles & 3) * 8
        return first & 0xFFFF | tl.where(nibbles & 0x400 != 0, upper, lower) >> (nibbles >> 8 & 3) * 8 << 16


@jit
def places(SIDE: constexpr, KEYS: constexpr, BLOCK: constexpr) -> Value:
    """The key of a tile that each of `read`'s entries is for.

    Blocks are in the order of [pairs of blocks, keys, 2]. Two threads then fill a sector of a load, and eight meet in
    no bank of shared memory.
    """
    if SIDE.form.low == 16:
        return tl.arange(0, KEYS)
    else:
        return tl.arange(0, KEYS * BLOCK // _BLOCK) // min(BLOCK // _BLOCK, 2) % KEYS


@jit
def _read_blocks(entries: Pointer, present: Value, block: Value, SIDE: constexpr, PTX: constexpr) -> Value:
    """One block of each entry [n, 1], in 32-bit words: float16 [n, 32]."""
    form: constexpr = SIDE.form
    column, zero = tl.arange(0, 4)[None, :], tl.full((1, 1), 0, tl.int32)
    lows = entries + SIDE.low_at // 2 + block * form.low
    low = tl.load(lows + tl.arange(0, min(form.low, 4))[None, :], present, 0)
    if form.low == 8:
        later = tl.load(lows + 4 + column, present, 0)
    elif form.low == 2:
        low = beside(low, low >> 2)
    if form.high:
        high = tl.load(entries + SIDE.high_at // 2 + block, present, 0)
    at = block // (SIDE.group // _BLOCK) * (1 + form.offset)
    factors = tl.load(entries + SIDE.scales_at // 2 + at // 2, present, 0)
    scale = (factors >> at % 2 * 16 & 0xFFFF) * _BOTH
    least = (factors >> 16 & 0xFFFF) * _BOTH if form.offset else zero
    if form.rotated:
        lower = _fma(zero + _CENTROID_PAIRS[0], scale, zero, PTX)
        upper = _fma(zero + _CENTROID_PAIRS[1], scale, zero, PTX)

    middle: constexpr = 0 if form.offset else 1 << form.low + form.high - 1
    less: constexpr = (0xE400 + middle) * _BOTH - (1 << 32)  # -(1024 + middle)
    quarters: Value = ()
    for quarter in tl.static_range(4):
        if form.low == 8:
            codes = (later if quarter % 2 else low) >> quarter // 2 * 8 & 0xFF * _BOTH
        else:
            codes = low >> 4 * quarter & ((1 << form.low) - 1) * _BOTH
        if form.rotated:
            pairs = _picked(lower, upper, codes, PTX) ^ high << 15 - 4 * quarter - column & -0x7FFF8000
        else:  # in the mantissa of 1024, a code is its own number
            if form.high:
                codes |= (high << 4 - column if quarter == 0 else high >> 4 * quarter - 4 + column) & 16 * _BOTH
            pairs = _fma(_fma(codes | 0x6400 * _BOTH, zero + 0x3C00 * _BOTH, zero + less, PTX), scale, least, PTX)
        quarters += (pairs,)
    first, second = _halves(beside(beside(quarters[0], quarters[1]), beside(quarters[2], quarters[3])))
    return tl.join(first, second).reshape(block.shape[0], _BLOCK)


@jit
def read(
    entries: Pointer, present: Value, head: Value,
    SIDE: constexpr, KEYS: constexpr, SIZE: constexpr, BLOCK: constexpr, PTX: constexpr,
) -> Value:  # fmt: skip
    """One head of a tile's entries, as float16 [KEYS, BLOCK]. Whatever is not present is zero."""
    if SIDE.form.low == 16:
        index = tl.arange(0, BLOCK)[None, :]
        at, there = entries[:, None] + SIDE.low_at + head * SIZE + index, present[:, None] & (index < SIZE)
        if SIDE.form.half:
            return tl.load(at.to(tl.pointer_type(tl.float16)), there, 0.0)
        else:
            return (tl.load(at, there, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True).to(tl.float16)
    else:
        together: constexpr = min(BLOCK // _BLOCK, 2)
        row = tl.arange(0, entries.shape[0])[:, None]
        block = row // (together * KEYS) * together + (row & together - 1)  # with %, Triton would pair the loads
        there = present[:, None] & (block < SIZE // _BLOCK)
        words = entries.to(tl.pointer_type(tl.int32))[:, None]
        blocks = _read_blocks(words, there, head * (SIZE // _BLOCK) + block, SIDE, PTX)
        return (
            blocks.reshape(BLOCK // _BLOCK // together, KEYS, together * _BLOCK).permute(1, 0, 2).reshape(KEYS, BLOCK)
        )

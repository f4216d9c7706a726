"""Writes and reads keys and values in the cache types. A type is an argument, so one kernel serves them all."""

import math
from itertools import pairwise

import numpy as np

from lanewise.core.kernels.cpu.arrays import Array, local, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.maths import copy, fill, sum_of_squares
from lanewise.core.kernels.cpu.vectors import (
    LANES,
    Vector,
    fma,
    from_bits,
    from_half_bits,
    iota,
    load,
    splat,
    store,
    to_bits,
    to_float,
    to_half_bits,
    where,
    widened,
)
from lanewise.core.state.cache_types import BLOCK, CENTROIDS, LARGEST_HALF, LONGEST_GROUP, SIGNS, CacheType, Side

_EDGES = tuple((below + above) / 2 for below, above in pairwise(CENTROIDS))
_SIGNS = tuple(signs >> at & 0xFFFF for signs in SIGNS for at in range(0, LONGEST_GROUP, 16))


@inline
def _flip(x: Array, which: int, factor: float) -> None:
    for at in range(0, len(x), LANES):
        flipped = _SIGNS[(which * LONGEST_GROUP + at) // 16] >> iota(LANES) & 1
        store(x, at, load(x, at, LANES) * where(flipped > 0, splat(-factor, LANES), factor))


@inline
def rotate(head: Array, group: int, back: int) -> None:
    """Multiply each group by R, or by R's transpose."""
    for first in range(0, len(head), group):
        x, stride = span(head, first, group), 1
        _flip(x, back, 1.0)
        while stride < group:
            for pair in range(group // 2):
                i = pair + (pair & -stride)
                x[i], x[i + stride] = x[i] + x[i + stride], x[i] - x[i + stride]
            stride *= 2
        _flip(x, 1 - back, group**-0.5)


@inline
def _stepped(x: Array, form: CacheType, codes: Array) -> tuple[float, float]:
    """The codes, scale and minimum of a block, by ggml's very operations."""
    levels, least, most, peak = 1 << form.low + form.high, x[0], x[0], x[0]
    for i in range(BLOCK):
        least, most, peak = min(least, x[i]), max(most, x[i]), x[i] if abs(x[i]) > abs(peak) else peak
    if form.offset:
        scale, middle = (most - least) / np.float32(levels - 1), np.float32(0.5)
    else:
        scale = abs(peak) / np.float32(127) if form.low == 8 else peak / np.float32(-levels // 2)
        least, middle = np.float32(0), np.float32(levels // 2 + 0.5)
    inverse = np.float32(1) / scale if abs(scale) > 1e-30 else np.float32(0)  # a smaller one is zero in float16
    for i in range(BLOCK):
        steps = (x[i] - least) * inverse
        codes[i] = int(steps + math.copysign(0.5, float(steps))) + 128 if form.low == 8 else int(steps + middle)
        codes[i] = min(codes[i], levels - 1)
    return float(scale), float(least)


@inline
def _nearest(x: Array, codes: Array) -> float:
    """The codes and scale of a rotated group."""
    length, squares = math.sqrt(sum_of_squares(x)), 0.0
    unit = length * math.sqrt(LONGEST_GROUP / len(x))
    for i in range(len(x)):
        size = 0
        for edge in _EDGES:
            size += abs(x[i]) > unit * edge
        codes[i] = size + 4 * (x[i] < 0)
        squares += CENTROIDS[size] ** 2
    return min(length / math.sqrt(squares), LARGEST_HALF)


@inline
def _float_codes(x: Vector, form: CacheType) -> Vector:
    bits = to_bits(x)
    if form.half:
        return to_half_bits(x)
    if form.high:
        return bits
    return where((bits & 0x7FFFFFFF) > 0x7F800000, -1, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


@inline
def _put(codes: Array, shift: int, bits: int, words: Array) -> None:
    for word in range(2 * bits):
        fields = 0
        for field in range(16 // bits):
            fields |= (codes[2 * bits * field + word] >> shift & (1 << bits) - 1) << bits * field
        words[word] = fields


@inline
def write(values: Array, side: Side, first: int, entry: Array) -> None:
    """Round a head into an entry, from value `first` of a side. A NaN stays one, or makes its group's scale one."""
    form, codes, x = side.form, local(np.int32, LONGEST_GROUP), span(local(np.float32, LONGEST_GROUP), 0, side.group)
    for start in range(0, len(values), side.group):
        copy(span(values, start, side.group), x)
        broken = False
        for i in range(side.group):
            broken |= math.isnan(x[i])
            if abs(x[i]) > form.limit:
                x[i] = math.copysign(form.limit, x[i])
        if form.low == 16:
            for at in range(0, BLOCK, LANES):
                store(codes, at, _float_codes(load(x, at, LANES), form))
        else:
            if broken:
                scale, least = math.nan, 0.0
                fill(codes, 0)
            elif form.rotated:
                rotate(x, side.group, 0)
                scale, least = _nearest(x, codes), 0.0
            else:
                scale, least = _stepped(x, form, codes)
            at = side.scales_at + (first + start) // side.group * (1 + form.offset)
            entry[at] = to_half_bits(splat(scale, 1))[0]
            if form.offset:
                entry[at + 1] = to_half_bits(splat(least, 1))[0]
        for at in range(0, side.group, BLOCK):
            own, before = span(codes, at, BLOCK), (first + start + at) // 16
            _put(own, 0, form.low, span(entry, side.low_at + before * form.low, 0))
            if form.high:
                _put(own, form.low, form.high, span(entry, side.high_at + before * form.high, 0))


@inline
def _fields(entry: Array, at: int, bits: int, first: int) -> Vector:
    """A plane's fields for the values from `first`, a multiple of LANES."""
    at += first // BLOCK * 2 * bits
    place = iota(LANES) + first % BLOCK
    if bits == 16:
        return widened(load(entry, at + first % BLOCK, LANES))
    if bits == 8:
        return widened(load(entry, at, LANES)) >> (place >> 4) * 8 & 0xFF
    if bits == 4:
        return widened(load(entry, at, 8)) >> (place >> 3) * 4 & 15
    if bits == 2:
        return widened(load(entry, at, 4)) >> (place >> 2) * 2 & 3
    return widened(load(entry, at, 2)) >> (place >> 1) & 1


@inline
def read(entry: Array, side: Side, first: int, out: Array) -> None:
    """The head that starts at value `first` of a side. A rotated one stays so."""
    form = side.form
    for start in range(0, len(out), side.group):
        scale, least = np.float32(0), np.float32(0)
        if form.low < 16:
            scales = side.scales_at + (first + start) // side.group * (1 + form.offset)
            scale = from_half_bits(widened(load(entry, scales, 1)))[0]
            if form.offset:
                least = from_half_bits(widened(load(entry, scales + 1, 1)))[0]
        for at in range(start, start + side.group, LANES):
            codes = _fields(entry, side.low_at, form.low, first + at)
            if form.high:
                codes = codes | _fields(entry, side.high_at, form.high, first + at) << form.low
            if form.half:
                values = from_half_bits(codes)
            elif form.low == 16:
                values = from_bits(codes << 16 - form.high)
            elif form.rotated:
                sizes = splat(CENTROIDS[0], LANES)
                for size in range(1, len(CENTROIDS)):
                    sizes = where((codes & 3) > size - 1, CENTROIDS[size], sizes)
                values = where(codes > 3, -sizes, sizes) * scale
            else:
                values = fma(to_float(codes - (0 if form.offset else 1 << form.low + form.high - 1)), scale, least)
            store(out, at, values)

"""The kernels that write and read entries. Each is made for a codec's bits.

They share a file with the codecs, since a compiled kernel is kept until its own file changes. An entry is passed
twice, as floats and as bytes.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from lanewise.core.kernels.cpu.arrays import Array, local, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, exp, fill, lane_max, lane_sum, larger, rms_norm
from lanewise.core.kernels.cpu.vectors import LANES, fma, load, splat, store
from lanewise.core.kernels.layout import Layout
from lanewise.core.state.kinds import PAGE, Pool
from lanewise.families.deepseek4.kernels.codecs import ROUNDINGS, Codec
from lanewise.families.deepseek4.kernels.interface import SIZES, Head

TASK_HEADS = 8  # that share one reading of the keys

_ROOM = max(SIZES)

Move = Callable[[Array, Codec, Array, Array], None]  # between a head's values and an entry


@inline
def _write_plain(values: Array, codec: Codec, entry: Array, octets: Array) -> None:
    copy(values, entry)


@inline
def _read_plain(values: Array, codec: Codec, entry: Array, octets: Array) -> None:
    for at in range(0, len(values), LANES):
        store(values, at, load(entry, at, LANES))


@inline
def _hadamard(values: Array) -> None:
    gap = 1
    while gap < len(values):
        for i in range(len(values)):
            if not i & gap:
                values[i], values[i + gap] = values[i] + values[i + gap], values[i] - values[i + gap]
        gap *= 2
    for i in range(len(values)):
        values[i] *= np.float32(1 / math.sqrt(len(values)))


@cache
def _codec(bits: int) -> tuple[Move, Move]:
    """Its writer, which may spoil the values, and its reader."""
    if not bits:
        return _write_plain, _read_plain
    rounding, sign = ROUNDINGS[bits], 1 << bits - 1
    mantissa, least, group, hadamard = rounding.mantissa, rounding.least_exponent, rounding.group, rounding.hadamard
    largest, least_peak = float(rounding.largest), rounding.least_peak

    @inline
    def write(values: Array, codec: Codec, entry: Array, octets: Array) -> None:
        if hadamard:
            _hadamard(values)
        kept = codec.size - codec.rounded
        fill(entry, 0.0)
        copy(span(values, codec.rounded, kept), span(entry, 0, kept))
        for first in range(0, codec.rounded, group):
            peak, finite = least_peak, True
            for i in range(first, first + group):
                peak, finite = max(peak, abs(values[i])), finite and math.isfinite(values[i])
            fraction, scale = math.frexp(peak / largest)
            scale -= fraction == 0.5
            octets[4 * kept + codec.rounded * bits // 8 + first // group] = scale + 127 if finite else 255
            for i in range(first, first + group * finite):
                size = max(math.ldexp(abs(np.float64(values[i])), -scale), 2.0**-60)
                exponent = max(math.frexp(size)[1] - 1, least)
                code = (exponent - least << mantissa) + int(np.rint(math.ldexp(size, mantissa - exponent)))
                octets[4 * kept + i * bits // 8] |= code + sign * (values[i] < 0) << i * bits % 8

    @inline
    def read(values: Array, codec: Codec, entry: Array, octets: Array) -> None:
        kept = codec.size - codec.rounded
        copy(entry, span(values, codec.rounded, kept))
        for first in range(0, codec.rounded, group):
            scale = int(octets[4 * kept + codec.rounded * bits // 8 + first // group])
            step = math.ldexp(1.0, scale - 127 + least - mantissa) if scale < 255 else math.nan
            for i in range(first, first + group):
                code = int(octets[4 * kept + i * bits // 8]) >> i * bits % 8
                above = max((code % sign >> mantissa) - 1, 0)
                values[i] = (code % sign - (above << mantissa) << above) * (-step if code & sign else step)

    return write, read


@inline
def _turns(frequencies: Array, position: int, turns: Array) -> None:
    for i in range(len(frequencies)):
        angle = np.float32(position) * frequencies[i]
        turns[2 * i], turns[2 * i + 1] = math.cos(angle), math.sin(angle)


@inline
def _rotate(values: Array, turns: Array, pairs: int) -> None:
    still = len(values) - 2 * pairs
    for i in range(0, 2 * pairs, 2):
        u, v, cos, sin = values[still + i], values[still + i + 1], turns[i], turns[i + 1]
        values[still + i], values[still + i + 1] = u * cos - v * sin, u * sin + v * cos


@inline
def _shape(values: Array, head: Head, turns: Array) -> None:
    norm: Array = head.norm
    if len(norm):
        rms_norm(values, norm, head.eps, values)
    _rotate(values, turns, len(head.frequencies))


@inline
def _dot(a: Array, b: Array) -> np.float32:
    sums = splat(0.0, LANES)
    for at in range(0, len(a), LANES):
        sums = fma(load(a, at, LANES), load(b, at, LANES), sums)
    return lane_sum(sums)


@inline
def _ancestor(row: int, position: int, layout: Layout) -> int:
    """The row at a position of this row's path, or -1 if that is committed."""
    depth = position - layout.positions[row] + layout.depths[row]
    return int(layout.ancestors[layout.lineages[row] + depth]) if depth >= 0 else -1


@inline
def _in_ring(row: int, position: int, ring: Pool, layout: Layout) -> int:
    return ring.base + int(layout.slots[row]) * ring.span + position % ring.span


@inline
def _of_block(row: int, block: int, ratio: int, pages: Pool, layout: Layout) -> int:
    ancestor = _ancestor(row, (block + 1) * ratio - 1, layout)
    return ancestor if ancestor >= 0 else int(pages.table[layout.slots[row], block // PAGE]) + block % PAGE


@cache
def turn(bits: int) -> Kernel:
    write, _ = _codec(bits)

    @Kernel
    def turn(row: int, x: Array, head: Head, positions: Array, out: Array, octets: Array) -> None:
        size, turns = head.codec.size, local(np.float32, _ROOM)
        values, heads = span(local(np.float32, _ROOM), 0, size), x.shape[1] // size
        _turns(head.frequencies, positions[row], turns)
        for index in range(heads):
            copy(span(x[row], index * size, size), values)
            _shape(values, head, turns)
            write(values, head.codec, out[row * heads + index], octets[row * heads + index])

    return turn


@cache
def compress(bits: int) -> Kernel:
    write, _ = _codec(bits)

    @Kernel
    def compress(
        row: int, x: Array, ape: Array, head: Head, pending: Pool, layout: Layout, out: Array, octets: Array
    ) -> None:
        if layout.notes[row] >= 0:
            copy(x[row], pending.data[layout.notes[row]])
        (ratio, width), size, end = ape.shape, head.codec.size, int(layout.positions[row]) + 1
        if layout.slots[row] < 0 or end % ratio:
            return
        values, turns = span(local(np.float32, _ROOM), 0, size), local(np.float32, _ROOM)
        for at in range(0, size, LANES):
            peak, mass, total = splat(-1e30, LANES), splat(0.0, LANES), splat(0.0, LANES)
            for position in range(max(end - ratio * width // size, 0), end):
                ancestor = _ancestor(row, position, layout)
                token = x[ancestor] if ancestor >= 0 else pending.data[_in_ring(row, position, pending, layout)]
                column = at + (width - size) * (position >= end - ratio)
                gate = load(token, width + column, LANES) + load(ape[position % ratio], column, LANES)
                higher = larger(peak, gate)
                fade, weight, peak = exp(peak - higher), exp(gate - higher), higher
                mass, total = fma(mass, fade, weight), fma(total, fade, weight * load(token, column, LANES))
            store(values, at, total / mass)
        _turns(head.frequencies, end - ratio, turns)
        _shape(values, head, turns)
        write(values, head.codec, out[row], octets[row])

    return compress


@inline
def _worst(scores: Array) -> int:
    """The last of the lowest."""
    worst = 0
    for place in range(len(scores)):
        if scores[place] <= scores[worst]:
            worst = place
    return worst


@cache
def select(bits: int) -> Kernel:
    _, read = _codec(bits)

    @Kernel
    def select(
        task: int, queries: Array, query_octets: Array, weights: Array, codec: Codec, pages: Pool, octets: Array,
        ratio: int, layout: Layout, all_heads: Array, all_scores: Array, out: Array,
    ) -> None:  # fmt: skip
        """A task takes rows in turn. The best blocks so far stay in order, and a better one pushes out the worst."""
        heads, scores, count = all_heads[task], all_scores[task], out.shape[1]
        key = span(local(np.float32, _ROOM), 0, codec.size)
        for row in range(task, len(out), len(all_heads)):
            blocks, chosen, worst = (layout.positions[row] + 1) // ratio * (layout.slots[row] >= 0), out[row], 0
            for place in range(count):
                chosen[place] = place if place < blocks else -1
            if blocks <= count:
                continue
            for head in range(len(heads)):
                read(heads[head], codec, queries[row * len(heads) + head], query_octets[row * len(heads) + head])
            for block in range(blocks):
                entry, score = _of_block(row, block, ratio, pages, layout), np.float32(0)
                read(key, codec, pages.data[entry], octets[entry])
                for head in range(len(heads)):
                    product = _dot(heads[head], key)
                    score += weights[row, head] * (np.float32(0) if product < 0 else product)
                score = np.float32(math.inf) if math.isnan(score) else score
                if block < count or score > scores[worst]:
                    for place in range(worst, (count - 1) * (block >= count)):
                        scores[place], chosen[place] = scores[place + 1], chosen[place + 1]
                    last = min(block, count - 1)
                    scores[last], chosen[last] = score, block
                    worst = _worst(span(scores, 0, last + 1))

    return select


@inline
def _absorb(query: Array, keys: Array, count: int, running: Array, out: Array) -> None:
    """Merge a tile of keys into a head's peak, mass and unnormalised result."""
    weights = local(np.float32, LANES)
    for i in range(LANES):
        weights[i] = _dot(query, keys[i]) / math.sqrt(len(query)) if i < count else -math.inf
    peak = lane_max(larger(splat(running[0], LANES), load(weights, 0, LANES)))
    shares, fade = exp(load(weights, 0, LANES) - peak), exp(splat(running[0] - peak, LANES))
    store(weights, 0, shares)
    running[0], running[1] = peak, running[1] * fade[0] + lane_sum(shares)
    for at in range(0, len(out), LANES):
        total = load(out, at, LANES) * fade
        for i in range(count):
            total = fma(load(keys[i], at, LANES), weights[i], total)
        store(out, at, total)


@cache
def attend(bits: int) -> Kernel:
    _, read = _codec(bits)

    @Kernel
    def attend(
        task: int, queries: Array, head: Head, sinks: Array, causal: bool, window: Pool, window_octets: Array,
        pages: Pool, page_octets: Array, ratio: int, chosen: Array, layout: Layout, out: Array,
    ) -> None:  # fmt: skip
        """A row's keys are one list: its window, then its blocks. `ratio` may be 0, and `chosen` empty."""
        row, share = divmod(task, (len(sinks) + TASK_HEADS - 1) // TASK_HEADS)
        first, position = share * TASK_HEADS, int(layout.positions[row])
        heads = min(TASK_HEADS, len(sinks) - first)
        keys, running = local(np.float32, LANES, _ROOM), local(np.float32, TASK_HEADS, 2)
        for index in range(heads):
            running[index, 0], running[index, 1] = sinks[first + index], 1.0
            fill(out[row, first + index], 0.0)
        if layout.slots[row] < 0:
            return

        oldest = max((position + 1 if causal else position - int(layout.depths[row])) - window.span, 0)
        near = position + (1 if causal else int(layout.run_ends[row]) - row) - oldest
        far = (position + 1) // ratio if ratio else 0
        total = near + (min(far, chosen.shape[1]) if chosen.shape[1] else far)
        for start in range(0, total, LANES):
            count = min(LANES, total - start)
            for i in range(start, start + count):
                if i < near:
                    entry = _ancestor(row, oldest + i, layout)
                    entry = entry if entry >= 0 else _in_ring(row, oldest + i, window, layout)
                    floats, octets = window.data[entry], window_octets[entry]
                else:
                    entry = _of_block(row, chosen[row, i - near] if chosen.shape[1] else i - near, ratio, pages, layout)
                    floats, octets = pages.data[entry], page_octets[entry]
                read(span(keys[i - start], 0, head.codec.size), head.codec, floats, octets)
            for index in range(heads):
                _absorb(queries[row, first + index], keys, count, running[index], out[row, first + index])

        _turns(head.frequencies, -position, keys[0])
        for index in range(heads):
            result = out[row, first + index]
            for at in range(0, len(result), LANES):
                store(result, at, load(result, at, LANES) / running[index, 1])
            _rotate(result, keys[0], len(head.frequencies))

    return attend

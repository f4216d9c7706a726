"""Attention over pages or a ring, and over the window's own rows.

Each row lists where its keys lie, a tile of absolute positions at a time, and merges the tiles in order. A key has
the same place in the same sums whether it is committed, in a chain or in a tree; rows share a task only for the cache.
"""

import math
from functools import cache

import numpy as np
from torch import Tensor

from lanewise.core.kernels.cpu import packed
from lanewise.core.kernels.cpu.arrays import Array, local, prefetch, shifted, span
from lanewise.core.kernels.cpu.host import has_wide_registers
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import (
    capped,
    copy,
    exp,
    fill,
    lane_max,
    lane_sum,
    larger,
    pair_sums,
    rms_norm,
    sum_of_squares,
)
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, Vector, fma, iota, load, splat, store, where
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Sharpening
from lanewise.core.state.cache_types import Packing, packing_of
from lanewise.core.state.kinds import PAGE, Pool

_TILE = PAGE  # positions
_TASK_ROWS = 16
_TASK_HEADS = 4  # at most
_AHEAD = 16  # entries between the key in use and the one requested

Range = tuple[int, int]  # of places in a tile


def rotate(q: Tensor, k: Tensor, v: Tensor, attention: Attention, pool: Pool, layout: Layout, out: Tensor) -> Launch:
    """Put the queries in `out`, and the keys and values in the rows' scratch entries."""
    frequencies, normed = attention.frequencies, attention.q_norm is not None
    norms = (attention.q_norm, attention.k_norm) if normed else (frequencies, frequencies)
    sharpening = attention.sharpening or Sharpening(0.0, 1)
    sections = attention.sections if len(layout.offsets) else ()
    call = _rotate(len(frequencies), k.shape[2] if attention.types else 0, sections)(
        q, k, v, frequencies, normed, *norms, attention.normed_values, float(attention.eps), float(sharpening.rate),
        sharpening.span, layout.positions, layout.offsets, layout.slots, _packing(attention, *k.shape[1:]), pool.data,
        out,
    )  # fmt: skip
    return Launch(call, len(q))


def attend(q: Tensor, kv_heads: int, attention: Attention, pool: Pool, layout: Layout, out: Tensor) -> Launch:
    rows, heads, size = q.shape
    task_heads = max(count for count in range(1, _TASK_HEADS + 1) if heads // kv_heads % count == 0)
    lanes = math.gcd(size, 64 if has_wide_registers() else LANES)
    kernel = _attend(size, task_heads, lanes, attention.causal, attention.types is not None)
    sinks = q.new_empty(0) if attention.sinks is None else attention.sinks
    call = kernel(q, kv_heads, float(attention.cap), sinks, _packing(attention, kv_heads, size), pool, layout, out)
    return Launch(call, -(-rows // _TASK_ROWS) * heads // task_heads)


def _packing(attention: Attention, heads: int, size: int) -> Packing | int:
    return packing_of(attention.types, heads, size) if attention.types else 0


@inline
def _rotate_head(head: Array, normed: bool, weight: Array, eps: float, turns: Array, out: Array) -> None:
    if normed:
        rms_norm(head, weight, eps, out)
    else:
        copy(head, out)
    pairs = turns.shape[1]
    for i in range(pairs):
        a, b, cos, sin = out[i], out[pairs + i], turns[0, i], turns[1, i]
        out[i], out[pairs + i] = a * cos - b * sin, b * cos + a * sin


@inline
def _scale(head: Array, factor: float, out: Array) -> None:
    for at in range(0, len(head), LANES):
        store(out, at, load(head, at, LANES) * factor)


@cache
def _rotate(pairs: int, packed_size: int, given_sections: tuple[int, ...]) -> Kernel:
    """`packed_size` is that of a head, or 0 for a cache of plain floats."""
    placed, sections = bool(given_sections), given_sections or (0, 0, 0)

    @Kernel
    def rotate(
        row: int,
        q: Array,
        k: Array,
        v: Array,
        frequencies: Array,
        normed: bool,
        q_norm: Array,
        k_norm: Array,
        normed_values: bool,
        eps: float,
        rate: float,
        sharpening_span: int,
        positions: Array,
        offsets: Array,
        slots: Array,
        packing: Packing,
        entries: Array,
        out: Array,
    ) -> None:
        if slots[row] < 0:
            return
        turns = local(np.float32, 2, pairs)
        for i in range(pairs):
            offset = offsets[3 * row + (i % 3 if i < 3 * sections[i % 3] else 0)] if placed else 0
            angle = np.float32(positions[row] + offset) * frequencies[i]
            turns[0, i], turns[1, i] = math.cos(angle), math.sin(angle)
        for head in range(q.shape[1]):
            _rotate_head(q[row, head], normed, q_norm, eps, turns, out[row, head])
            if rate:
                _scale(out[row, head], 1 + rate * math.log1p(positions[row] // sharpening_span), out[row, head])
            if packed_size and packing.keys.form.rotated:
                packed.rotate(out[row, head], packing.keys.group, 0)
        _, kv_heads, size = k.shape
        for head in range(kv_heads):
            key = local(np.float32, packed_size) if packed_size else span(entries[row], head * size, size)
            _rotate_head(k[row, head], normed, k_norm, eps, turns, key)
            at, given = (kv_heads + head) * size, v[row, head]
            value = local(np.float32, packed_size) if packed_size else span(entries[row], at, size)
            _scale(given, 1 / math.sqrt(sum_of_squares(given) / size + eps) if normed_values else 1.0, value)
            if packed_size:
                packed.write(key, packing.keys, head * size, entries[row])
                packed.write(value, packing.values, head * size, entries[row])

    return rotate


@inline
def _horizon(row: int, layout: Layout, causal: bool) -> int:
    """The first position that a row does not see."""
    return int(layout.positions[row]) + (1 if causal else int(layout.run_ends[row]) - row)


@inline
def _locate(row: int, start: int, pool: Pool, layout: Layout, causal: bool, entries: Array) -> Range:
    """Fill in the entry of each position that a row sees in the tile at `start`, and return the range of those."""
    position, slot = int(layout.positions[row]), int(layout.slots[row])
    if slot < 0:
        return 0, 0
    low = max(position + 1 - pool.span - start, 0) if pool.span else 0
    high = min(_horizon(row, layout, causal) - start, _TILE)
    window = position - int(layout.depths[row]) - start
    if pool.span:
        for i in range(low, min(window, high)):
            entries[i] = pool.base + slot * pool.span + (start + i) % pool.span
    elif window > 0:
        page = pool.table[slot, start // PAGE]
        for i in range(_TILE):
            entries[i] = page + i
    for i in range(max(window, low), high):
        entries[i] = layout.ancestors[layout.lineages[row] + i - window]
    return low, high


@inline
def _four_sums(vectors: Array, first: int) -> Vector:
    a, b = load(vectors[first], 0, LANES), load(vectors[first + 1], 0, LANES)
    c, d = load(vectors[first + 2], 0, LANES), load(vectors[first + 3], 0, LANES)
    return pair_sums(pair_sums(a, b), pair_sums(c, d))


@inline
def _weigh(products: Array, seen: Range, scale: float, cap: float, running: Array, weights: Array) -> np.float32:
    """Turn a tile's partial dot products into weights, and update the running maximum and total.

    Returns the factor by which earlier weights shrink.
    """
    low, high = seen
    highest = splat(running[0], LANES)
    for i in range(low // LANES * LANES, high, LANES):
        first = pair_sums(_four_sums(products, i), _four_sums(products, i + 4))
        second = pair_sums(_four_sums(products, i + 8), _four_sums(products, i + 12))
        place, scores = iota(LANES) + i, pair_sums(first, second) * scale
        scores = where((place > low - 1) & (place < high), capped(scores, cap) if cap else scores, -math.inf)
        store(weights, i, scores)
        highest = larger(highest, scores)
    top, total = lane_max(highest), splat(0.0, LANES)
    for i in range(low // LANES * LANES, high, LANES):
        shares = exp(load(weights, i, LANES) - top)
        store(weights, i, shares)
        total += shares
    shrink = np.float32(exp(splat(running[0] - top, LANES))[0])
    running[0], running[1] = top, running[1] * shrink + lane_sum(total)
    return shrink


@cache
def _attend(size: int, heads: int, lanes: int, causal: bool, is_packed: bool) -> Kernel:
    """A task is a few rows of `heads` query heads that share their keys."""
    scale = size**-0.5

    @inline
    def absorb(
        q: Array, keys: Array, values: Array, entries: Array, seen: Range, cap: float, running: Array, out: Array
    ) -> None:
        """Merge one tile into a row's unnormalised results."""
        products, weights = local(np.float32, heads, _TILE, LANES), local(np.float32, heads, _TILE)
        shrinks, sums = local(np.float32, heads), local(np.float32, heads, lanes)
        for i in range(*seen):
            for at in range(0, size, LANES):
                prefetch(values[entries[i]], at)
                prefetch(keys[entries[i] + _AHEAD], at)
            for head in range(heads):
                dot = splat(0.0, LANES)
                for at in range(0, size, LANES):
                    dot = fma(load(q[head], at, LANES), load(keys[entries[i]], at, LANES), dot)
                store(products[head, i], 0, dot)
        for head in range(heads):
            shrinks[head] = _weigh(products[head], seen, scale, cap, running[head], weights[head])
        for at in range(0, size, lanes):
            for head in range(heads):
                store(sums[head], 0, load(out[head], at, lanes) * shrinks[head])
            for i in range(*seen):
                value = load(values[entries[i]], at, lanes)
                for head in range(heads):
                    store(sums[head], 0, fma(value, weights[head, i], load(sums[head], 0, lanes)))
            for head in range(heads):
                store(out[head], at, load(sums[head], 0, lanes))

    @Kernel
    def attend(
        task: int,
        q: Array,
        kv_heads: int,
        cap: float,
        sinks: Array,
        packing: Packing,
        pool: Pool,
        layout: Layout,
        out: Array,
    ) -> None:
        """`sinks` is empty if there are none."""
        stretch, first_head = divmod(task * heads, q.shape[1])
        first_row, kv_head = stretch * _TASK_ROWS, first_head * kv_heads // q.shape[1]
        rows = min(_TASK_ROWS, len(q) - first_row)
        if is_packed:  # a tile is decoded once for the rows that share it
            keys, values = local(np.float32, _TILE, size), local(np.float32, _TILE, size)
            held = local(np.int64, _TILE)
            fill(held, -1)
        else:
            keys, values = shifted(pool.data, (0, kv_head * size)), shifted(pool.data, (0, (kv_heads + kv_head) * size))
        queries, results = shifted(q, (first_row, first_head)), shifted(out, (first_row, first_head))

        entries, running = local(np.int64, _TILE), local(np.float32, _TASK_ROWS, heads, 2)
        end = 0
        for row in range(rows):
            end = max(end, _horizon(first_row + row, layout, causal))
            for head in range(heads):
                running[row, head, 0], running[row, head, 1] = -math.inf, 0.0
                fill(results[row, head], 0.0)

        for start in range(0, end, _TILE):
            for row in range(rows):
                low, high = _locate(first_row + row, start, pool, layout, causal, entries)
                if is_packed:
                    for i in range(low, high):
                        if held[i] != entries[i]:
                            packed.read(pool.data[entries[i]], packing.keys, kv_head * size, keys[i])
                            packed.read(pool.data[entries[i]], packing.values, kv_head * size, values[i])
                        held[i], entries[i] = entries[i], i
                if low < high:
                    absorb(queries[row], keys, values, entries, (low, high), cap, running[row], results[row])

        for row in range(rows):
            for head in range(heads):
                result, total = results[row, head], running[row, head, 1]
                if len(sinks):
                    total += exp(splat(sinks[first_head + head] - running[row, head, 0], LANES))[0]
                if layout.slots[first_row + row] >= 0:
                    for at in range(0, size, LANES):
                        store(result, at, load(result, at, LANES) / total)
                    if is_packed and packing.values.form.rotated:
                        packed.rotate(span(result, 0, size), packing.values.group, 1)

    return attend

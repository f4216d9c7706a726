"""Attention over pages or a ring, and over the window's own rows.

Each row lists where its keys lie, a tile of absolute positions at a time, and merges the tiles in order. A key has
the same place in the same sums whether it is committed, in a chain or in a tree; rows share a task only for the cache.
"""

import math
from functools import cache

import numpy as np
from torch import Tensor

from lanewise.core.kernels.cpu.arrays import Array, local, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, exp, fill, lane_max, lane_sum, larger, pair_sums, rms_norm
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, Vector, fma, iota, load, splat, store, where
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention
from lanewise.core.state.kinds import PAGE, Pool

_TILE = PAGE  # positions
_TASK_ROWS = 8
_TASK_HEADS = 8


def rotate(q: Tensor, k: Tensor, v: Tensor, attention: Attention, pool: Pool, layout: Layout, out: Tensor) -> Launch:
    """Put the queries in `out`, and the keys and values in the rows' scratch entries."""
    frequencies, normed = attention.frequencies, attention.q_norm is not None
    norms = (attention.q_norm, attention.k_norm) if normed else (frequencies, frequencies)
    kernel = _rotate(len(frequencies))
    call = kernel(
        q, k, v, frequencies, normed, *norms, float(attention.eps), layout.positions, layout.slots, pool.data, out
    )
    return Launch(call, len(q))


def attend(q: Tensor, kv_heads: int, pool: Pool, layout: Layout, out: Tensor, threads: int) -> Launch:
    rows, heads, size = q.shape
    stretches, sharing = -(-rows // _TASK_ROWS), heads // kv_heads
    fits = [n for n in range(1, _TASK_HEADS + 1) if sharing % n == 0 and stretches * heads // n >= threads]
    task_heads = max(fits, default=1)
    return Launch(_attend(size)(task_heads, q, kv_heads, pool, layout, out), stretches * heads // task_heads)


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


@cache
def _rotate(pairs: int) -> Kernel:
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
        eps: float,
        positions: Array,
        slots: Array,
        entries: Array,
        out: Array,
    ) -> None:
        if slots[row] < 0:
            return
        turns = local(np.float32, 2, pairs)
        for i in range(pairs):
            angle = np.float32(positions[row]) * frequencies[i]
            turns[0, i], turns[1, i] = math.cos(angle), math.sin(angle)
        for head in range(q.shape[1]):
            _rotate_head(q[row, head], normed, q_norm, eps, turns, out[row, head])
        _, kv_heads, size = k.shape
        for head in range(kv_heads):
            _rotate_head(k[row, head], normed, k_norm, eps, turns, span(entries[row], head * size, size))
            copy(v[row, head], span(entries[row], (kv_heads + head) * size, size))

    return rotate


@inline
def _locate(row: int, start: int, pool: Pool, layout: Layout, entries: Array) -> tuple[int, int]:
    """Fill in the entry of each position that a row sees in the tile at `start`, and return the range of those."""
    position, slot = layout.positions[row], layout.slots[row]
    low = max(position + 1 - pool.span - start, 0) if pool.span else 0
    high = min(position + 1 - start, _TILE)
    window = position - layout.depths[row] - start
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
def _weigh(products: Array, low: int, high: int, scale: float, running: Array, weights: Array) -> np.float32:
    """Turn a tile's partial dot products into weights, and update the running maximum and total.

    Returns the factor by which earlier weights shrink.
    """
    highest = splat(running[0], LANES)
    for i in range(low // LANES * LANES, high, LANES):
        first = pair_sums(_four_sums(products, i), _four_sums(products, i + 4))
        second = pair_sums(_four_sums(products, i + 8), _four_sums(products, i + 12))
        place = iota(LANES) + i
        scores = where((place > low - 1) & (place < high), pair_sums(first, second) * scale, -math.inf)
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
def _attend(size: int) -> Kernel:
    lanes, scale = math.gcd(size, 64), size**-0.5

    @Kernel
    def attend(task: int, task_heads: int, q: Array, kv_heads: int, pool: Pool, layout: Layout, out: Array) -> None:
        heads = q.shape[1]
        stretch, first_head = divmod(task * task_heads, heads)
        first_row = stretch * _TASK_ROWS
        rows = min(_TASK_ROWS, len(q) - first_row)
        keys = first_head // (heads // kv_heads) * size
        values = keys + kv_heads * size

        entries, weights = local(np.int64, _TILE), local(np.float32, _TILE)
        products = local(np.float32, _TILE, LANES)
        running = local(np.float32, _TASK_ROWS, _TASK_HEADS, 2)
        end = 0
        for r in range(rows):
            end = max(end, layout.positions[first_row + r] + 1)
            for h in range(task_heads):
                running[r, h, 0], running[r, h, 1] = -math.inf, 0.0
                fill(out[first_row + r, first_head + h], 0.0)

        for start in range(0, end, _TILE):
            for r in range(rows):
                row = first_row + r
                if layout.slots[row] < 0:
                    continue
                low, high = _locate(row, start, pool, layout, entries)
                if low >= high:
                    continue
                for h in range(task_heads):
                    query, mixed = q[row, first_head + h], out[row, first_head + h]
                    for i in range(low, high):
                        entry, dot = pool.data[entries[i]], splat(0.0, LANES)
                        for at in range(0, size, LANES):
                            dot = fma(load(query, at, LANES), load(entry, keys + at, LANES), dot)
                        store(products[i], 0, dot)
                    shrink = _weigh(products, low, high, scale, running[r, h], weights)
                    for at in range(0, size, lanes):
                        sums = load(mixed, at, lanes) * shrink
                        for i in range(low, high):
                            sums = fma(load(pool.data[entries[i]], values + at, lanes), weights[i], sums)
                        store(mixed, at, sums)

        for r in range(rows):
            if layout.slots[first_row + r] >= 0:
                for h in range(task_heads):
                    mixed = out[first_row + r, first_head + h]
                    for at in range(0, size, LANES):
                        store(mixed, at, load(mixed, at, LANES) / running[r, h, 1])

    return attend

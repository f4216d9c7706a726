"""Makes a round's queries, keys and values ready for attention: one program for a few heads of each row.

This is the one place where keys and values take on the cache type.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu import packed
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention
from lanewise.core.state.cache_types import LARGEST_HALF
from lanewise.core.state.kinds import Pool

_GROUP = constexpr(8)  # heads
_LARGEST = constexpr(LARGEST_HALF)


def prepare_heads(
    chip: Chip, q: Tensor, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout, writes: bool = True
) -> Tensor:
    """Returns the queries in float16. If it `writes`, keys and values go to the cache's scratch entries."""
    rows, heads, size = q.shape
    queries = torch.empty(rows, heads, size, dtype=torch.float16, device=q.device)
    block, sides = next_power_of_2(size), packed.sides(attention.types, k.shape[1], size)
    rate, span = (float(attention.sharpening.rate), attention.sharpening.span) if attention.sharpening else (0.0, 0)
    placed = attention.sections and len(layout.offsets)
    offsets, sections = (layout.offsets, attention.sections) if placed else (None, (0, 0, 0))
    chip(
        _prepare_heads, (rows, cdiv(heads, _GROUP.value) + cdiv(k.shape[1], _GROUP.value) * writes),
        q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2], queries, cache.data, layout.positions,
        offsets, attention.frequencies, attention.q_norm, attention.k_norm, attention.eps,
        heads, k.shape[1], size, block, len(attention.frequencies), *sides, attention.normed_values, rate, span,
        *sections[1:], warps=4 if block <= 256 else 8,
    )  # fmt: skip
    return queries


@jit
def _half(x: Value) -> Value:
    return packed.saturated(x, _LARGEST).to(tl.float16)


@jit
def _turned(
    heads: Pointer, there: Value, weight: Pointer, eps: Value, frequencies: Pointer, position: Value,
    SIZE: constexpr, BLOCK: constexpr, PAIRS: constexpr, PTX: constexpr,
) -> Value:  # fmt: skip
    """It awaits the heads once all else is at hand."""
    index = tl.arange(0, BLOCK)[None, :]
    turning = index < 2 * PAIRS
    other = tl.where(index < PAIRS, index + PAIRS, index - PAIRS)
    if weight is not None:
        gains = tl.load(weight + index, index < SIZE, 0.0), tl.load(weight + other, turning, 0.0)
    angle = position.to(tl.float32) * tl.load(frequencies + index % PAIRS)
    cos, sin = tl.cos(angle), tl.sin(angle)
    await_inputs(PTX)
    x, partner = tl.load(heads + index, there & (index < SIZE), 0.0), tl.load(heads + other, there & turning, 0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        x, partner = x * factor * gains[0], partner * factor * gains[1]
    turned = tl.fma(x, cos, tl.where(index < PAIRS, -partner, partner) * sin)
    return tl.where(turning, turned, x)


@kernel()
def _prepare_heads(
    q: Pointer, q_row: Value, q_head: Value, k: Pointer, k_row: Value, k_head: Value,
    v: Pointer, v_row: Value, v_head: Value, queries: Pointer, cache: Pointer, positions: Pointer,
    offsets: Pointer, frequencies: Pointer, q_norm: Pointer, k_norm: Pointer, eps: Value,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr, PAIRS: constexpr,
    K_SIDE: constexpr, V_SIDE: constexpr, WIDTH: constexpr, NORMED_VALUES: constexpr, RATE: constexpr,
    SPAN: constexpr, DOWN: constexpr, ACROSS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, first, index = tl.program_id(0), tl.program_id(1) * _GROUP, tl.arange(0, BLOCK)[None, :]
    head, position = first + tl.arange(0, _GROUP)[:, None], tl.load(positions + row)
    place = position
    if offsets is not None:
        pair = index % PAIRS
        section = tl.where(pair % 3 == 1, DOWN, ACROSS)
        place += tl.load(offsets + 3 * row + tl.where(pair < 3 * section, pair % 3, 0))
    if first < HEADS:
        there, at = head < HEADS, q + row * q_row + head * q_head
        query = _turned(at, there, q_norm, eps, frequencies, place, SIZE, BLOCK, PAIRS, PTX)
        if SPAN:
            query *= 1 + RATE * tl.log((1 + position // SPAN).to(tl.float32))
        if K_SIDE is not None and K_SIDE.form.rotated:
            query = packed.rotated(packed.saturated(query, _LARGEST), K_SIDE.group, 0)
        query = _half(query)
        tl.store(queries + (row * HEADS + head) * SIZE + index, query, there & (index < SIZE))
    else:
        head -= (HEADS + _GROUP - 1) // _GROUP * _GROUP
        there, inside = head < KV_HEADS, (head < KV_HEADS) & (index < SIZE)
        at = k + row * k_row + head * k_head
        key = _turned(at, there, k_norm, eps, frequencies, place, SIZE, BLOCK, PAIRS, PTX)
        if K_SIDE is None:
            key = _half(key)
        value = tl.load(v + row * v_row + head * v_head + index, inside, 0.0)
        if NORMED_VALUES:
            value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / SIZE + eps)
        # A dot multiplies masked values by zero, so they must be finite. Masked keys are selected away instead:
        # a NaN moves to the key, where it reaches just the rows that see it.
        broken = value != value
        if K_SIDE is None:
            entry = cache + (row * 2 * KV_HEADS + head) * SIZE + index
            tl.store(entry, tl.where(broken, value.to(tl.float16), key), inside)
            tl.store(entry + KV_HEADS * SIZE, _half(tl.where(broken, 0.0, value)), inside)
        else:
            entry = cache + row * WIDTH
            packed.write(entry, tl.where(broken, value, key), head, K_SIDE, KV_HEADS, SIZE)
            packed.write(entry, tl.where(broken, 0.0, value), head, V_SIDE, KV_HEADS, SIZE)

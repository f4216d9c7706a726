"""Makes a round's queries, keys and values ready for attention: one program for a few heads of each row.

This is the one place where keys and values take on the cache type.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, jit, kernel
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention
from lanewise.core.state.kinds import Pool

_GROUP = constexpr(8)  # heads


def prepare_heads(
    chip: Chip, q: Tensor, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout
) -> Tensor:
    """Writes keys and values to the cache's scratch entries, and returns the queries in float16."""
    rows, heads, size = q.shape
    queries = torch.empty(rows, heads, size, dtype=torch.float16, device=q.device)
    block = next_power_of_2(size)
    chip(
        _prepare_heads, (rows, cdiv(heads, _GROUP.value) + cdiv(k.shape[1], _GROUP.value)),
        q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2], queries, cache.data, layout.positions,
        attention.frequencies, attention.q_norm, attention.k_norm, attention.eps,
        heads, k.shape[1], size, block, len(attention.frequencies), warps=4,
    )  # fmt: skip
    return queries


@jit
def _half(x: Value) -> Value:
    return tl.where(tl.abs(x) > 65504.0, tl.where(x > 0, 65504.0, -65504.0), x).to(tl.float16)


@jit
def _turned(
    heads: Pointer, there: Value, weight: Pointer, eps: Value, frequencies: Pointer, position: Value,
    SIZE: constexpr, BLOCK: constexpr, PAIRS: constexpr,
) -> Value:  # fmt: skip
    index = tl.arange(0, BLOCK)[None, :]
    turning = index < 2 * PAIRS
    other = tl.where(index < PAIRS, index + PAIRS, index - PAIRS)
    x, partner = tl.load(heads + index, there & (index < SIZE), 0.0), tl.load(heads + other, there & turning, 0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        x = x * factor * tl.load(weight + index, index < SIZE, 0.0)
        partner = partner * factor * tl.load(weight + other, turning, 0.0)
    angle = position.to(tl.float32) * tl.load(frequencies + index % PAIRS)
    turned = tl.fma(x, tl.cos(angle), tl.where(index < PAIRS, -partner, partner) * tl.sin(angle))
    return _half(tl.where(turning, turned, x))


@kernel()
def _prepare_heads(
    q: Pointer, q_row: Value, q_head: Value, k: Pointer, k_row: Value, k_head: Value,
    v: Pointer, v_row: Value, v_head: Value, queries: Pointer, cache: Pointer, positions: Pointer,
    frequencies: Pointer, q_norm: Pointer, k_norm: Pointer, eps: Value,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr, PAIRS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row, first, index = tl.program_id(0), tl.program_id(1) * _GROUP, tl.arange(0, BLOCK)[None, :]
    head, position = first + tl.arange(0, _GROUP)[:, None], tl.load(positions + row)
    if first < HEADS:
        there = head < HEADS
        query = _turned(q + row * q_row + head * q_head, there, q_norm, eps, frequencies, position, SIZE, BLOCK, PAIRS)
        tl.store(queries + (row * HEADS + head) * SIZE + index, query, there & (index < SIZE))
    else:
        head -= (HEADS + _GROUP - 1) // _GROUP * _GROUP
        there, inside = head < KV_HEADS, (head < KV_HEADS) & (index < SIZE)
        key = _turned(k + row * k_row + head * k_head, there, k_norm, eps, frequencies, position, SIZE, BLOCK, PAIRS)
        value = tl.load(v + row * v_row + head * v_head + index, inside, 0.0)
        # A dot multiplies masked values by zero, so they must be finite. Masked keys are selected away instead:
        # a NaN moves to the key, where it reaches just the rows that see it.
        broken = value != value
        entry = cache + (row * 2 * KV_HEADS + head) * SIZE + index
        tl.store(entry, tl.where(broken, value.to(tl.float16), key), inside)
        tl.store(entry + KV_HEADS * SIZE, _half(tl.where(broken, 0.0, value)), inside)

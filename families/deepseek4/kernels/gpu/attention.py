"""Attention in which all heads share one vector as key and value, so that a row's heads fill a dot by themselves.

A row's window is one part, and its blocks are cut into more by their count, which follows from its position. Each part
has a program for every few heads, and the parts are merged in order. No program sees two rows.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.attention import PARTIAL_BYTES
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.rows import store_operand
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand
from lanewise.core.state.kinds import PAGE, Pool
from lanewise.families.deepseek4.kernels.gpu.entries import block_entries, read_entries, rotate
from lanewise.families.deepseek4.kernels.interface import Attending, Compressed

_HEADS = constexpr(16)  # in a program
_PART = constexpr(128)  # blocks, or a multiple of it where that would make too many parts
_MOST_PARTS = constexpr(16)  # of blocks
_LOG2_E = constexpr(math.log2(math.e))


def attend(
    chip: Chip, queries: Tensor, attending: Attending, window: Pool, compressed: Compressed | None, layout: Layout
) -> Operand:
    """Wide rounds go in slabs of rows, which bounds the memory of their parts."""
    rows, heads, groups, codec = len(layout.slots), len(attending.sinks), attending.groups, attending.head.codec
    pages, ratio, chosen = (compressed.pages, compressed.ratio, compressed.chosen) if compressed else (window, 0, None)
    count = 0 if chosen is None else chosen.shape[1]
    parts = 1 + bool(ratio) * min(cdiv(count or pages.table.shape[1] * PAGE, _PART.value), _MOST_PARTS.value)
    slab = min(max(PARTIAL_BYTES // (4 * parts * heads * codec.size), 1), rows)
    sums = queries.new_empty(slab, parts, heads, codec.size, dtype=torch.float32)
    stats, scales = sums.new_empty(slab, parts, heads, 2), sums.new_empty(rows * groups)
    values = queries.new_empty(rows * groups, heads // groups * codec.size)
    keys, warps, stages = _tile_for(chip, codec.bits)
    for first in range(0, rows, slab):
        height = min(slab, rows - first)
        chip(
            _attend, (cdiv(heads, _HEADS.value), parts, height),
            queries, window.data, window.base, window.span, pages.data, pages.table, pages.table.stride(0), chosen,
            sums, stats, first, layout.slots, layout.positions, layout.depths, layout.lineages, layout.run_ends,
            layout.ancestors, heads, ratio, count, attending.causal, keys,
            window.data.shape[1], codec.size, codec.rounded, codec.bits, warps=warps, stages=stages,
        )  # fmt: skip
        chip(
            _finish, (height * groups,),
            values, scales, sums, stats, parts, attending.sinks, attending.head.frequencies, first,
            layout.slots, layout.positions, heads, groups, ratio, count, codec.size, len(attending.head.frequencies),
            warps=8,
        )  # fmt: skip
    return Operand(values, scales)


def _tile_for(chip: Chip, bits: int) -> tuple[int, int, int]:
    """Keys, warps and stages. They order sums, so they may follow only chip and codec."""
    if bits or not chip.ptx:
        return 16, 8 if chip.ptx else 16, 1
    return 32, 4, 3 if chip.shared_bytes > 128 << 10 else 1


@jit
def _blocks_of(position: Value, RATIO: constexpr, COUNT: constexpr) -> Value:
    """How many blocks a row attends to, and how many of them make a part."""
    blocks = (position + 1) // RATIO if RATIO else 0 * position
    if COUNT:
        blocks = tl.minimum(blocks, COUNT)
    return blocks, _PART * tl.maximum(tl.cdiv(blocks, _PART * _MOST_PARTS), 1)


@kernel("base", "span", "table_stride", "first")
def _attend(
    queries: Pointer, window: Pointer, base: Value, span: Value, pages: Pointer, table: Pointer, table_stride: Value,
    chosen: Pointer, sums: Pointer, stats: Pointer, first: Value, slots: Pointer, positions: Pointer, depths: Pointer,
    lineages: Pointer, run_ends: Pointer, ancestors: Pointer,
    HEADS: constexpr, RATIO: constexpr, COUNT: constexpr, CAUSAL: constexpr, KEYS: constexpr,
    WIDTH: constexpr, SIZE: constexpr, ROUNDED: constexpr, BITS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """An item is a position in the first part, and a place among the row's blocks in the others."""
    await_inputs(PTX)
    head, part, row = tl.program_id(0) * _HEADS + tl.arange(0, _HEADS), tl.program_id(1), first + tl.program_id(2)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    committed, path = position - tl.load(depths + row), ancestors + tl.load(lineages + row)
    end = position + 1 if CAUSAL else position + tl.load(run_ends + row) - row
    begin = tl.maximum((end if CAUSAL else committed) - span, 0)
    blocks, length = _blocks_of(position, RATIO, COUNT)
    near = part == 0
    begin, end = tl.where(near, begin, (part - 1) * length), tl.where(near, end, tl.minimum(part * length, blocks))
    data = tl.where(near, window, pages)

    if (slot >= 0) & (begin < end):
        column = tl.arange(0, SIZE)[None, :]
        query = tl.load(queries + (row * HEADS + head[:, None]) * SIZE + column, head[:, None] < HEADS, 0.0)
        peak, mass = tl.full((_HEADS,), -1e30, tl.float32), tl.zeros((_HEADS,), tl.float32)
        total = tl.zeros((_HEADS, SIZE), tl.float32)
        for start in range(begin, end, KEYS):
            item = start + tl.arange(0, KEYS)
            there = item < end
            ancestor = tl.load(path + item - committed, there & near & (item >= committed), 0)
            entry = tl.where(item < committed, base + slot * span + item % span, ancestor)
            if RATIO:
                block, far = item, there & (part > 0)
                if COUNT:
                    block = tl.load(chosen + row * COUNT + item, far, 0)
                of_block = block_entries(block, far, table + slot * table_stride, committed, path, RATIO)
                entry = tl.where(near, entry, of_block)
            keys = read_entries(data + entry.to(tl.int64)[:, None] * WIDTH, there[:, None], SIZE, ROUNDED, BITS)

            scores = tl.where(there[None, :], tl.dot(query, tl.trans(keys)) * (_LOG2_E * SIZE**-0.5), -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, mass = higher, tl.fma(mass, fade, tl.sum(weights, 1))
            total = tl.dot(weights.to(tl.float16), keys, total * fade[:, None])

        own = (tl.program_id(2) * tl.num_programs(1) + part) * HEADS + head
        tl.store(stats + 2 * own, peak, head < HEADS)
        tl.store(stats + 2 * own + 1, mass, head < HEADS)
        tl.store(sums + own[:, None] * SIZE + column, total, head[:, None] < HEADS)


@kernel("parts", "first")
def _finish(
    values: Pointer, scales: Pointer, sums: Pointer, stats: Pointer, parts: Value, sinks: Pointer, frequencies: Pointer,
    first: Value, slots: Pointer, positions: Pointer,
    HEADS: constexpr, GROUPS: constexpr, RATIO: constexpr, COUNT: constexpr, SIZE: constexpr, PAIRS: constexpr,
    PTX: constexpr,
) -> None:  # fmt: skip
    """A program merges one group's parts into its sinks, and makes an operand of them."""
    heads: constexpr = HEADS // GROUPS
    row, head = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS * heads + tl.arange(0, heads)[:, None]
    peak, mass = tl.load(sinks + head) * _LOG2_E, tl.full((heads, 1), 1.0, tl.float32)
    total = tl.zeros((heads, SIZE), tl.float32)
    await_inputs(PTX)
    position = tl.load(positions + first + row)
    blocks, length = _blocks_of(position, RATIO, COUNT)
    used = tl.where(tl.load(slots + first + row) >= 0, 1 + tl.cdiv(blocks, length), 0)
    for part in tl.range(used, loop_unroll_factor=4):
        own = (row * parts + part) * HEADS + head
        other = tl.load(stats + 2 * own)
        higher = tl.maximum(peak, other)
        fade, weight, peak = tl.exp2(peak - higher), tl.exp2(other - higher), higher
        mass = tl.fma(mass, fade, tl.load(stats + 2 * own + 1) * weight)
        total = tl.fma(total, fade, tl.load(sums + own * SIZE + tl.arange(0, SIZE)[None, :]) * weight)
    result = rotate(total / mass, frequencies, -position, PAIRS).reshape(heads * SIZE)
    store_operand(values + first * HEADS * SIZE, scales + first * GROUPS, (result,), heads * SIZE, heads * SIZE)

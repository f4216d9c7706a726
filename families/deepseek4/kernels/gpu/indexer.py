"""Scores a row's blocks, and narrows them down to the best.

A score is summed in one program, from a tile that follows the block's number. The choice adds nothing but counts, so
it is exact: each chunk of candidates keeps its best, in order, until one chunk holds them all.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu.attention import PARTIAL_BYTES
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.layout import Layout
from lanewise.core.state.kinds import PAGE
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.families.deepseek4.kernels.gpu.entries import block_entries, read_entries
from lanewise.families.deepseek4.kernels.interface import MOST_CHOSEN, Compressed

_KEYS = constexpr(PAGE)
_CHUNK = constexpr(2 * MOST_CHOSEN)  # candidates, which stay in registers


def select(
    chip: Chip, queries: Tensor, weights: Tensor, codec: Codec, keys: Compressed, count: int, layout: Layout
) -> Tensor:
    """Only the context's limit shapes the launches. Wide rounds go in slabs of rows, to bound the scores' memory."""
    (rows, heads), pages = weights.shape, keys.pages
    tiles, chosen = pages.table.shape[1], weights.new_empty(rows, count, dtype=torch.int32)
    slab = min(max(PARTIAL_BYTES // (4 * tiles * PAGE), 1), rows)
    all_scores = weights.new_empty(slab, tiles * PAGE)
    for first in range(0, rows, slab):
        height = min(slab, rows - first)
        chip(
            _score, (min(tiles, cdiv(4 * chip.processors, height)), height),
            queries, weights, weights.stride(0), pages.data, pages.table, tiles, all_scores, first,
            layout.slots, layout.positions, layout.depths, layout.lineages, layout.ancestors,
            heads, max(next_power_of_2(heads), 16), keys.ratio, count,
            queries.shape[1], codec.size, codec.rounded, codec.bits, warps=4, stages=3,
        )  # fmt: skip
        scores, blocks, level = all_scores, None, 0
        while blocks is not chosen:
            chunks = cdiv(scores.shape[1], _CHUNK.value)
            best_scores = scores.new_empty(slab, chunks * count)
            best = chosen if chunks == 1 else chosen.new_empty(best_scores.shape)
            chip(
                _narrow, (chunks, height),
                scores, blocks, scores.shape[1], best_scores, best, first * (chunks == 1), first, level,
                layout.slots, layout.positions, keys.ratio, count, warps=8,
            )  # fmt: skip
            scores, blocks, level = best_scores, best, level + 1
    return chosen


@kernel("tiles", "first")
def _score(
    queries: Pointer, weights: Pointer, weight_stride: Value, keys: Pointer, table: Pointer, tiles: Value,
    scores: Pointer, first: Value,
    slots: Pointer, positions: Pointer, depths: Pointer, lineages: Pointer, ancestors: Pointer,
    HEADS: constexpr, PADDED: constexpr, RATIO: constexpr, COUNT: constexpr,
    WIDTH: constexpr, SIZE: constexpr, ROUNDED: constexpr, BITS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """Keys are the left operand, so that the sum over heads stays within a warp. With no choice, nothing is scored."""
    await_inputs(PTX)
    row, head = first + tl.program_id(1), tl.arange(0, PADDED)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    blocks, begin = (position + 1) // RATIO, tl.program_id(0) * _KEYS
    if (slot >= 0) & (blocks > tl.maximum(COUNT, begin)):
        committed, path = position - tl.load(depths + row), ancestors + tl.load(lineages + row)
        own = queries + (row * HEADS + head[:, None]) * WIDTH
        query = tl.trans(read_entries(own, head[:, None] < HEADS, SIZE, ROUNDED, BITS))
        weight = tl.load(weights + row * weight_stride + head, head < HEADS, 0.0)
        for start in range(begin, blocks, tl.num_programs(0) * _KEYS):
            block = start + tl.arange(0, _KEYS)
            entry = block_entries(block, block < blocks, table + slot * tiles, committed, path, RATIO).to(tl.int64)
            key = read_entries(keys + entry[:, None] * WIDTH, block[:, None] < blocks, SIZE, ROUNDED, BITS)
            products = tl.dot(key, query)
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight[None, :], 1)
            tl.store(scores + tl.program_id(1) * tiles * _KEYS + block, score, block < blocks)


@jit
def _ranks(scores: Value) -> Value:
    """Unsigned integers in the order of the scores, all above 0. The two zeros are equal."""
    bits = tl.where(scores == scores, tl.where(scores == 0, 0.0, scores), float("inf")).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@kernel("stride", "first_out", "first", "level")
def _narrow(
    scores: Pointer, blocks: Pointer, stride: Value, best_scores: Pointer, best: Pointer, first_out: Value,
    first: Value, level: Value, slots: Pointer, positions: Pointer, RATIO: constexpr, COUNT: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """At the first level there are no `blocks`: a candidate's place is its number."""
    await_inputs(PTX)
    chunk, row, index = tl.program_id(0), tl.program_id(1), tl.arange(0, _CHUNK)
    seen = tl.where(tl.load(slots + first + row) >= 0, (tl.load(positions + first + row) + 1) // RATIO, 0)
    left = seen
    for _ in range(level):
        left = left // _CHUNK * COUNT + tl.minimum(left % _CHUNK, COUNT)
    left -= chunk * _CHUNK
    if (left > 0) | (chunk == 0):
        there, place = index < left, chunk * _CHUNK + index
        score = tl.load(scores + row * stride + place, there & (seen > COUNT), 0.0)
        block = place
        if blocks is not None:
            block = tl.load(blocks + row * stride + place, there)
        taken, order = there, index
        if left > COUNT:
            ranks, bar = tl.where(there, _ranks(score), 0), tl.full((), 0, tl.uint32)
            step = tl.full((), 1 << 31, tl.uint32)
            for _ in range(32):
                bar = tl.where(tl.sum((ranks >= bar + step).to(tl.int32)) >= COUNT, bar + step, bar)
                step >>= 1
            room = COUNT - tl.sum((ranks > bar).to(tl.int32))
            taken = (ranks > bar) | (ranks == bar) & (tl.cumsum((ranks == bar).to(tl.int32), 0) <= room)
            order = tl.cumsum(taken.to(tl.int32), 0) - 1
        out = best + ((first_out + row) * tl.num_programs(0) + chunk) * COUNT
        tl.store(best_scores + (row * tl.num_programs(0) + chunk) * COUNT + order, score, taken)
        tl.store(out + order, block, taken)
        tl.store(out + index, -1, (index >= left) & (index < COUNT))

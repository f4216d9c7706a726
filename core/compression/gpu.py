"""The scorer's sparse attention on a GPU. A program takes a few rows of one head through the blocks that they see."""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.compression.sparse import BLOCK
from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, kernel

_BLOCK = constexpr(BLOCK)


def attend(ops: GpuOps, queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> Tensor:
    """As `cpu.attend`, for contiguous float16."""
    (rows, heads, size), (kv_heads, own, blocks) = queries.shape, seen.shape
    chip = ops.chip
    lists = seen.to(torch.uint8).argsort(dim=2, descending=True, stable=True).contiguous()
    out = queries.new_empty(rows, heads * size, dtype=torch.float32)
    tile, stages = (64, 3 if chip.ptx == 90 else 2) if chip.ptx and size <= 128 else (32, 1)
    chip(
        _attend_blocks, (heads, rows // tile),
        queries, keys, values, keys.stride(0), lists, seen.sum(2, dtype=torch.int32).contiguous(), own, blocks, out,
        math.log2(math.e) / math.sqrt(size), heads, kv_heads, size, next_power_of_2(size), tile, warps=4, stages=stages,
    )  # fmt: skip
    return out


@kernel("own", "blocks")
def _attend_blocks(
    queries: Pointer, keys: Pointer, values: Pointer, head_stride: Value, lists: Pointer, counts: Pointer, own: Value,
    blocks: Value, out: Pointer, scale: Value,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr, TILE: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """A list rises, so a row's first tile holds a key that it sees, and its peak is finite from there on."""
    await_inputs(PTX)
    head, first_row, index = tl.program_id(0), tl.program_id(1) * TILE, tl.arange(0, WIDTH)[None, :]
    kv_head, row, inside = head // (HEADS // KV_HEADS), first_row + tl.arange(0, TILE)[:, None], index < SIZE
    listed, position = kv_head * own + first_row // _BLOCK, (blocks - own) * _BLOCK + row
    query = tl.load(queries + (row * HEADS + head) * SIZE + index, inside, 0.0)

    peak, mass = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, tl.load(counts + listed) * _BLOCK, TILE):
        block = tl.load(lists + listed * blocks + start // _BLOCK).to(tl.int32)
        key = block * _BLOCK + (start + tl.arange(0, TILE)) % _BLOCK
        entries = kv_head * head_stride + key[:, None] * SIZE + index
        scores = tl.dot(query, tl.trans(tl.load(keys + entries, inside, 0.0))) * scale
        scores = tl.where(key[None, :] <= position, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, tl.fma(mass, fade, tl.sum(weights, 1))
        total = tl.dot(weights.to(tl.float16), tl.load(values + entries, inside, 0.0), total * fade[:, None])
    tl.store(out + (row * HEADS + head) * SIZE + index, total / mass[:, None], inside)

"""The operations for images, on a GPU. A launch sees one image, so that its bits follow that image alone."""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, kernel
from lanewise.core.kernels.gpu.packed import saturated
from lanewise.core.kernels.gpu.rows import for_each_row, gelu, load_chunks, make_operand, rms_norm, store_operand
from lanewise.core.kernels.ops import Operand
from lanewise.core.kernels.vision import VisionKernels
from lanewise.core.state.cache_types import LARGEST_HALF

_LARGEST = constexpr(LARGEST_HALF)
_NARROWEST = 16  # columns of a dot
_PIECE = constexpr(1024)  # columns
_ROOT_HALF = constexpr(math.sqrt(0.5))


class GpuVision(VisionKernels):
    def __init__(self, ops: GpuOps) -> None:
        self._chip = ops.chip

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = x.new_empty(x.shape)
        for_each_row(self._chip, _layer_norm, x, x, x.stride(0), weight, bias, eps, out)
        return out

    def gelu(self, x: Tensor, exact: bool = False) -> Operand:
        return make_operand(self._chip, _gelu, x, exact)

    def attend_all(self, qkv: Tensor, heads: int, turns: Tensor | None) -> Tensor:
        """A head is cut into a wide part and a rest, each a power of two: 72 values are taken as 64 and 16."""
        chip, rows, size = self._chip, len(qkv), qkv.shape[1] // (3 * heads)
        wide = max(1 << size.bit_length() - 1, _NARROWEST)
        rest = max(next_power_of_2(size - wide), _NARROWEST) if size > wide else 0
        queries, keys, warps, stages = tile_for(chip)
        padded = cdiv(rows, max(queries, keys)) * max(queries, keys)
        split, out = (
            qkv.new_empty(3, heads, padded, wide + rest, dtype=torch.float16),
            qkv.new_empty(rows, heads * size),
        )
        chip(
            _split_heads, (padded,), qkv, qkv.stride(0), turns, split, rows,
            heads, next_power_of_2(heads), size, wide + rest, next_power_of_2(wide + rest), warps=4,
        )  # fmt: skip
        chip(
            _attend_all, (padded // queries, heads), split, out, rows, math.log2(math.e) / math.sqrt(size),
            heads, size, wide, rest, queries, keys, warps=warps, stages=stages,
        )  # fmt: skip
        return out

    def overlay(self, x: Tensor, other: Tensor, marks: Tensor) -> Tensor:
        out, (rows, width) = x.new_empty(x.shape), x.shape
        grid = rows, cdiv(width, _PIECE.value)
        self._chip(_overlay, grid, x, x.stride(0), other, other.stride(0), marks, out, width, warps=4)
        return out


KERNELS = GpuVision


def tile_for(chip: Chip) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages."""
    return (128, 64, 8, 3) if chip.ptx == 90 else (64, 64, 4, 2 if chip.ptx else 1)


@kernel()
def _layer_norm(
    x: Pointer, stride: Value, weight: Pointer, bias: Pointer, eps: Value, out: Pointer,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, weights, biases = tl.program_id(0), load_chunks(weight, WIDTH, CHUNK), load_chunks(bias, WIDTH, CHUNK)
    await_inputs(PTX)
    chunks, sums = load_chunks(x + row * stride, WIDTH, CHUNK), tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        sums += chunks[index]
    mean = tl.sum(sums) / WIDTH
    centred: Value = ()
    for index in tl.static_range(len(chunks)):
        centred += (tl.where(index * CHUNK + tl.arange(0, CHUNK) < WIDTH, chunks[index] - mean, 0.0),)
    normed = rms_norm(centred, weights, eps, WIDTH, CHUNK)
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(out + row * WIDTH + column, normed[index] + biases[index], column < WIDTH)


@kernel()
def _gelu(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value,
    EXACT: constexpr, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    chunks = load_chunks(x + tl.program_id(0) * stride, WIDTH, CHUNK)
    results: Value = ()
    for index in tl.static_range(len(chunks)):
        own = chunks[index]
        results += (own * tl.fma(tl.erf(own * _ROOT_HALF), 0.5, 0.5) if EXACT else gelu(own),)
    store_operand(values, scales, results, WIDTH, CHUNK)


@kernel()
def _overlay(
    x: Pointer, x_stride: Value, other: Pointer, other_stride: Value, marks: Pointer, out: Pointer,
    WIDTH: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    await_inputs(PTX)
    marked, inside = tl.load(marks + row) != 0, column < WIDTH
    own = tl.load(x + row * x_stride + column, inside)
    laid = tl.load(other + row * other_stride + column, inside & marked)
    tl.store(out + row * WIDTH + column, tl.where(marked, laid, own), inside)


@kernel("rows")
def _split_heads(
    qkv: Pointer, stride: Value, turns: Pointer, split: Pointer, rows: Value,
    HEADS: constexpr, HEAD_BLOCK: constexpr, SIZE: constexpr, PADDED: constexpr, BLOCK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """Writes float16 [3, heads, padded rows, PADDED], with zeros for all padding."""
    row, head, index = tl.program_id(0), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    pairs: constexpr = SIZE // 2
    live = (index < SIZE) & (row < rows)
    await_inputs(PTX)
    for part in tl.static_range(3):
        at = qkv + row * stride + (part * HEADS + head) * SIZE
        x = tl.load(at + index, live & (head < HEADS), 0.0)
        if turns is not None and part < 2:
            cos = tl.load(turns + row * SIZE + index % pairs, live, 0.0)
            sin = tl.load(turns + row * SIZE + pairs + index % pairs, live, 0.0)
            partner = tl.load(at + (index + pairs) % SIZE, live & (head < HEADS), 0.0)
            x = tl.fma(x, cos, tl.where(index < pairs, -partner, partner) * sin)
        own = split + ((part * HEADS + head) * tl.num_programs(0) + row) * PADDED
        tl.store(own + index, saturated(x, _LARGEST).to(tl.float16), (head < HEADS) & (index < PADDED))


@kernel("rows")
def _attend_all(
    split: Pointer, out: Pointer, rows: Value, scale: Value,
    HEADS: constexpr, SIZE: constexpr, WIDE: constexpr, REST: constexpr, QUERIES: constexpr, KEYS: constexpr,
    PTX: constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of one head's queries through all keys in order. Only the LAST tile needs a mask."""
    head, row, key = tl.program_id(1), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, KEYS)
    plane, wide = tl.num_programs(0) * QUERIES * (WIDE + REST), tl.arange(0, WIDE)[None, :]
    queries = split + head * plane + row[:, None] * (WIDE + REST)
    await_inputs(PTX)
    query, total = tl.load(queries + wide), tl.zeros((QUERIES, WIDE), tl.float32)
    if REST > 0:
        rest = WIDE + tl.arange(0, REST)[None, :]
        query_rest, total_rest = tl.load(queries + rest), tl.zeros((QUERIES, REST), tl.float32)
    peak, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    whole = rows // KEYS * KEYS
    for LAST in tl.static_range(2):
        for start in range(whole if LAST else 0, rows if LAST else whole, KEYS):
            keys = split + (HEADS + head) * plane + (start + key)[:, None] * (WIDE + REST)
            scores = tl.dot(query, tl.trans(tl.load(keys + wide)))
            if REST > 0:
                scores = tl.dot(query_rest, tl.trans(tl.load(keys + rest)), scores)
            if LAST:
                scores = tl.where((start + key < rows)[None, :], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
            peak, mass = new_peak, tl.fma(mass, fade, tl.sum(weights, 1))
            shares, values = weights.to(tl.float16), keys + HEADS * plane
            total = tl.dot(shares, tl.load(values + wide), total * fade[:, None])
            if REST > 0:
                total_rest = tl.dot(shares, tl.load(values + rest), total_rest * fade[:, None])

    results, live = out + (row[:, None] * HEADS + head) * SIZE, (row < rows)[:, None]
    tl.store(results + wide, total / mass[:, None], live & (wide < SIZE))
    if REST > 0:
        tl.store(results + rest, total_rest / mass[:, None], live & (rest < SIZE))

"""The likeliest tokens, on a GPU. They lie in the groups with the highest maxima, and those are quick to find."""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, cdiv, jit, kernel

_GROUP = constexpr(128)  # logits under one maximum
_GROUPS = constexpr(16)  # whose maxima one program finds
_INF = constexpr(float("inf"))
_TAKEN = constexpr(-(2**63))  # below every key


def find(ops: GpuOps, logits: Tensor, skipped: range, found: Tensor) -> None:
    (rows, width), count = logits.shape, found.shape[2]
    chunks = cdiv(width, _GROUPS.value * _GROUP.value)
    maxima = ops.empty(rows, groups := chunks * _GROUPS.value)
    ops.chip(_maxima, (rows, chunks), logits, logits.stride(0), maxima, width, warps=4)
    ops.chip(
        _rank, (rows,),
        logits, logits.stride(0), maxima, found, skipped.start, len(skipped),
        width, groups, next_power_of_2(groups), count, next_power_of_2(count), warps=4,
    )  # fmt: skip


@jit
def _scores(row: Pointer, column: Value, WIDTH: constexpr) -> Value:
    x = tl.load(row + column, column < WIDTH, -_INF)
    return tl.where(x > -_INF, x, -_INF)


@jit
def _ordered(bits: Value) -> Value:
    """From a float's bits to an integer in the floats' order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def _highest(scores: Value, places: Value, COUNT: constexpr, RANKS: constexpr) -> Value:
    """[RANKS] scores and their places, of which the first COUNT are the highest, in order."""
    keys = _ordered(scores.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | (0x7FFFFFFF - places).to(tl.int64)
    best = tl.full((RANKS,), _TAKEN, tl.int64)
    for rank in range(COUNT):
        key = tl.max(keys)
        best, keys = tl.where(tl.arange(0, RANKS) >= rank, key, best), tl.where(keys == key, _TAKEN, keys)
    return _ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True), 0x7FFFFFFF - best.to(tl.int32)


@kernel()
def _maxima(logits: Pointer, stride: Value, maxima: Pointer, WIDTH: constexpr, PTX: constexpr) -> None:
    await_inputs(PTX)
    row, group = tl.program_id(0), tl.program_id(1) * _GROUPS + tl.arange(0, _GROUPS)
    scores = _scores(logits + row * stride, group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :], WIDTH)
    tl.store(maxima + row * tl.num_programs(1) * _GROUPS + group, tl.max(scores, 1))


@kernel("gap_start", "gap")
def _rank(
    logits: Pointer, stride: Value, maxima: Pointer, found: Pointer, gap_start: Value, gap: Value,
    WIDTH: constexpr, GROUPS: constexpr, BLOCK: constexpr, COUNT: constexpr, RANKS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row, group, rank = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, RANKS)
    _, groups = _highest(_scores(maxima + row * GROUPS, group, GROUPS), group, COUNT, RANKS)
    columns = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    scores, tokens = _highest(_scores(logits + row * stride, columns, WIDTH), columns, COUNT, RANKS)
    tokens += tl.where(tokens >= gap_start, gap, 0)
    tl.store(found + 2 * row * COUNT + rank, scores, rank < COUNT)
    tl.store(found + (2 * row + 1) * COUNT + rank, tokens.to(tl.float32), rank < COUNT)

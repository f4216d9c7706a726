"""Mixtures of experts. A pair is one row with one of its experts, numbered row * used + rank.

The router lists each expert's pairs in whatever order they arrive, and cuts the lists into tiles. That order cannot
reach a pair's bits: like any row of a matmul, it has its own sums, here in a single segment.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu.formats import DECODERS
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.matmul import input_columns, prefetch, step_strides, sum_segment
from lanewise.core.kernels.gpu.planes import TILE
from lanewise.core.kernels.gpu.rows import sigmoid, softplus
from lanewise.core.kernels.gpu.tiles import expert_tile, pairs_in_a_tile
from lanewise.core.kernels.ops import Operand, Router, Routes
from lanewise.core.weights.matrices import Packed

_INF = constexpr(float("inf"))
_CHUNK = constexpr(512)  # columns that one program combines


def route(chip: Chip, logits: Tensor, router: Router, slots: Tensor, tokens: Tensor | None, counters: Tensor) -> Routes:
    """`counters` are int32 zeros, and are left so."""
    (rows, count), height = logits.shape, pairs_in_a_tile(chip, len(logits))
    experts, weights = slots.new_empty(rows, router.used), logits.new_empty(rows, router.used)
    most_tiles = min(rows * router.used, (rows * router.used + count * (height - 1)) // height)
    lists, tiles = slots.new_empty(count, rows), slots.new_empty(1 + most_tiles, 2)
    chip(
        _route, (rows,),
        logits, logits.stride(0), router.bias, router.table, None if router.table is None else tokens, router.scale,
        router.gains, slots, experts, weights, counters, lists, tiles, height,
        count, router.used, router.score, max(next_power_of_2(count), 64), warps=1,
    )  # fmt: skip
    return Routes(experts, weights, (lists, tiles), chip.launches)


def matmul(chip: Chip, x: Operand, weights: Packed, routes: Routes, out: Tensor) -> None:
    lists, tiles = routes.groups
    (count, rows), decoder = lists.shape, DECODERS[weights.format]
    tile = expert_tile(chip, weights, rows)
    sizes = tuple(plane.numel() // count if plane.ndim == 4 else 0 for plane in weights.tensors)  # tables are shared
    grid, strides = (cdiv(weights.rows, tile.weights), len(tiles) - 1), step_strides(weights, x.values.shape[1])
    chip(
        _matmul, grid,
        x.values, x.scales, len(out) // len(x.values), weights.tensors, sizes, strides, weights.scale, lists, tiles,
        rows, out, out.stride(0), weights.rows, x.values.shape[1], int(chip.settled(routes.launches)),
        weights.expert_scales,
        decoder.decode, decoder.step, tile.rows, tile.weights, bool(decoder.tables),
        warps=tile.warps, stages=tile.stages, registers=tile.registers,
    )  # fmt: skip


def combine(
    chip: Chip, y: Tensor, routes: Routes, residual: Tensor, gated: tuple[Tensor, Tensor] | None, biases: Tensor | None
) -> Tensor:
    out, (shared, gate) = torch.empty_like(residual, memory_format=torch.contiguous_format), gated or (residual,) * 2
    chip(
        _combine, (len(out), cdiv(out.shape[1], _CHUNK.value)),
        y, y.stride(0), routes.experts, routes.weights, residual, residual.stride(0),
        shared, shared.stride(0), gate, gate.stride(0), biases, out, out.shape[1], routes.experts.shape[1],
        bool(gated), warps=4,
    )  # fmt: skip
    return out


@kernel("height")
def _route(
    logits: Pointer, stride: Value, bias: Pointer, table: Pointer, tokens: Pointer, scale: Value, gains: Pointer,
    slots: Pointer, experts: Pointer, weights: Pointer, counters: Pointer, lists: Pointer, tiles: Pointer,
    height: Value, COUNT: constexpr, USED: constexpr, SCORE: constexpr, BLOCK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """A program for each row. The last one to finish makes the tiles."""
    row, rows, expert = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    live = tl.load(slots + row) >= 0
    if bias is not None:
        offsets = tl.load(bias + expert, expert < COUNT, 0.0)
    await_inputs(PTX)
    x = tl.load(logits + row * stride + expert, expert < COUNT, -_INF)
    scores = sigmoid(x) if SCORE == "sigmoid" else x
    if SCORE == "sqrt_softplus":
        scores = tl.sqrt(softplus(x))
    keys = scores
    if table is not None:
        listed, keys = table + tl.load(tokens + row) * USED, tl.zeros((BLOCK,), tl.float32)
        for place in tl.static_range(USED):
            keys += (expert == tl.load(listed + place)).to(tl.float32)
        scores = tl.where(keys > 0, scores * keys, 0.0)
    if bias is not None:
        keys += offsets
    keys = tl.where(keys == keys, keys, _INF)

    ranks = tl.full((BLOCK,), USED, tl.int32)
    for rank in tl.static_range(USED):
        left = (ranks == USED) & (expert < COUNT)
        best = tl.max(tl.where(left, keys, -_INF))
        ranks = tl.where(expert == tl.min(tl.where(left & (keys == best), expert, BLOCK)), rank, ranks)
    chosen, pairs = ranks < USED, row * USED + ranks
    if SCORE == "softmax":
        scores = tl.exp(x - tl.max(tl.where(chosen, x, -_INF)))
    tl.store(experts + pairs, tl.where(live, expert, -1), chosen)
    shares = scores / tl.sum(tl.where(chosen, scores, 0.0)) * scale
    if gains is not None:
        shares *= tl.load(gains + expert, expert < COUNT, 0.0)
    tl.store(weights + pairs, shares, chosen)

    if rows == 1:  # there is no one to wait for
        tl.store(lists + expert, pairs, chosen & live)
        _cut((chosen & live).to(tl.int32), expert, tiles, height)
    else:
        places = tl.atomic_add(counters + expert, 1, chosen & live, sem="relaxed")
        tl.store(lists + expert * rows + places, pairs, chosen & live)
        tl.debug_barrier()
        if tl.atomic_add(counters + BLOCK, 1, sem="acq_rel") == rows - 1:
            tl.store(counters + BLOCK, 0)
            _cut(tl.atomic_xchg(counters + expert, 0, sem="relaxed"), expert * rows, tiles, height)


@jit
def _cut(sizes: Value, starts: Value, tiles: Pointer, height: Value) -> None:
    """The first row of `tiles` counts the others, which each hold a start in the lists and a size."""
    counts = tl.cdiv(sizes, height)
    firsts = 1 + tl.cumsum(counts, 0) - counts
    tl.store(tiles, tl.sum(counts))
    for index in range(tl.max(counts)):
        tl.store(tiles + 2 * (firsts + index), starts + index * height, index < counts)
        tl.store(tiles + 2 * (firsts + index) + 1, tl.minimum(sizes - index * height, height), index < counts)


@kernel("fan", "rows", "routed")
def _matmul(
    x: Pointer, x_scales: Pointer, fan: Value, planes: Pointer, sizes: Value, strides: Value, scale: Value,
    lists: Pointer, tiles: Pointer, rows: Value, out: Pointer, out_stride: Value, outputs: Value, columns: Value,
    routed: Value, expert_scales: Pointer,
    DECODE: constexpr, WIDTH: constexpr, ROWS: constexpr, WEIGHTS: constexpr, TABLES: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """Each row of x is read by `fan` pairs. It is `routed` if the kernel before it is not the router."""
    if routed == 0:
        await_inputs(PTX)
    tile = 1 + tl.program_id(1)
    count, start, size = tl.load(tiles), tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)  # in one wait
    if tile <= count:
        there = tl.arange(0, ROWS) < size
        pair = tl.load(lists + start + tl.arange(0, ROWS), there, 0)
        own: Value = ()
        for index in tl.static_range(len(planes)):
            own += (planes[index] + (start // rows).to(tl.int64) * sizes[index],)

        output, steps = tl.program_id(0) * WEIGHTS + tl.arange(0, WEIGHTS), columns // WIDTH
        if PTX >= 90 and ROWS == 16 and WEIGHTS == TILE:
            prefetch(own, strides, tl.program_id(0) * steps, steps, WIDTH)
        await_inputs(PTX)
        tile_step = tl.minimum(output // TILE, (outputs - 1) // TILE) * steps
        inputs = (x + (pair // fan * columns)[None, :] + input_columns(WIDTH, TABLES)[:, None], there[None, :])
        total = sum_segment(inputs, own, tile_step, output, 0, steps, steps, DECODE, TABLES, PTX)
        if expert_scales is not None:
            total *= tl.load(expert_scales + start // rows)
        total = total * scale * tl.load(x_scales + pair // fan)[None, :]
        live = (output < outputs)[:, None] & there[None, :]
        tl.store(out + pair[None, :].to(tl.int64) * out_stride + output[:, None], total, live)
    else:
        await_inputs(PTX)


@kernel()
def _combine(
    y: Pointer, y_stride: Value, experts: Pointer, weights: Pointer, residual: Pointer, residual_stride: Value,
    shared: Pointer, shared_stride: Value, gate: Pointer, gate_stride: Value, biases: Pointer, out: Pointer,
    WIDTH: constexpr, USED: constexpr, GATED: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row, column = tl.program_id(0), tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    total = tl.zeros((_CHUNK,), tl.float32)
    if GATED:
        total = tl.load(shared + row * shared_stride + column, column < WIDTH) * sigmoid(
            tl.load(gate + row * gate_stride)
        )
    routed = tl.load(experts + row * USED) >= 0
    for rank in tl.static_range(USED):
        pair = row * USED + rank
        product = tl.where(routed, tl.load(y + pair * y_stride + column, column < WIDTH), 0.0)  # a mask would wait
        if biases is not None:
            product += tl.load(biases + tl.load(experts + pair) * WIDTH + column, routed & (column < WIDTH), 0.0)
        total = tl.fma(product, tl.load(weights + pair), total)
    total += tl.load(residual + row * residual_stride + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)

"""Matmuls, and the other readers of packed weights.

The columns are cut into segments by the weight's shape and format alone. Within a segment the tensor cores add 16
products at a time in column order, and the segments are then added in order. Tiles only decide who does which part,
so a row's bits ignore the row count.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.formats import DECODERS
from lanewise.core.kernels.gpu.halves import beside
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.planes import STEP, TILE, opened
from lanewise.core.kernels.gpu.tiles import segment_columns, tile_for
from lanewise.core.kernels.ops import Operand
from lanewise.core.weights.formats import F16
from lanewise.core.weights.matrices import Packed

_AHEAD = constexpr(256)  # columns that a narrow round's programs prefetch; more would hold up the kernel before


def matmul(
    chip: Chip, x: Operand, weights: Packed, residual: Tensor | None, out: Tensor, tickets: Tensor,
    segment: int | None = None,
) -> None:  # fmt: skip
    """`tickets` are int32 zeros, and are left so. A `segment` is given where another kernel's must be matched."""
    rows, columns = x.values.shape
    segment = segment or segment_columns(weights, columns)
    segments, tile = cdiv(columns, segment), tile_for(chip, weights, rows, segment)
    early = chip.settled(x.launches)
    if tile.copy and DECODERS[weights.format] is not DECODERS[F16]:
        weights, early = dequantise(chip, weights), False
    decoder, split = DECODERS[weights.format], tile.split and segments > 1
    grid = cdiv(rows, tile.rows), cdiv(weights.rows, tile.weights), segments if split else 1
    partials = out.new_empty(*grid, tile.rows, tile.weights) if split else out
    strides = step_strides(weights, columns)
    added = out if residual is None else residual
    chip(
        _matmul, grid,
        x.values, x.scales, weights.tensors, strides, weights.scale, added, added.stride(0), int(residual is not None),
        out, out.stride(0), partials, tickets, rows, weights.rows, columns, segment // decoder.step, int(early),
        decoder.decode, decoder.step, tile.rows, tile.weights, tile.split, not tile.split and segments > 1,
        bool(decoder.tables), tile.tail,
        warps=tile.warps, stages=tile.stages, registers=tile.registers,
    )  # fmt: skip


def step_strides(weights: Packed, columns: int) -> tuple[int, ...]:
    """The 16-bit words that one step of one tile has in each plane."""
    step = DECODERS[weights.format].step
    return tuple(plane.stride(0) * step // columns for plane in weights.tensors if plane.ndim == 4)


def dequantise(chip: Chip, weights: Packed) -> Packed:
    """A float16 copy, with the very values that the matmul would decode."""
    tiles, steps = weights.tensors[0].shape[:2]
    copy = torch.empty(tiles, 2 * steps, TILE.value, 64, dtype=torch.float16, device=weights.tensors[0].device)
    decoder = DECODERS[weights.format]
    chip(_dequantise, (tiles * steps,), weights.tensors, copy, decoder.decode, bool(decoder.tables), warps=4)
    return Packed(F16, weights.rows, weights.columns, (copy,), weights.scale)


def embed(chip: Chip, table: Packed, tokens: Tensor, out: Tensor) -> None:
    decoder, steps = DECODERS[table.format], table.tensors[0].shape[1]
    chip(
        _embed, (cdiv(len(tokens), 16), steps),
        table.tensors, table.scale, tokens, out, len(tokens), table.columns, decoder.decode, decoder.step,
        bool(decoder.tables), warps=1,
    )  # fmt: skip


@kernel("rows", "has_residual", "segment_steps", "early")
def _matmul(
    x: Pointer, x_scales: Pointer, planes: Pointer, strides: Value, scale: Value, residual: Pointer,
    residual_stride: Value, has_residual: Value, out: Pointer, out_stride: Value, partials: Pointer, tickets: Pointer,
    rows: Value, outputs: Value, columns: Value, segment_steps: Value, early: Value,
    DECODE: constexpr, WIDTH: constexpr, ROWS: constexpr, WEIGHTS: constexpr, SPLIT: constexpr, FOLD: constexpr,
    TABLES: constexpr, TAIL: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """With SPLIT a program sums one segment, and the last of a tile to finish adds them up. With FOLD it does all.

    It is `early` if the kernel before it wrote neither x nor the weights, and then multiplies beside that kernel.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * WEIGHTS + tl.arange(0, WEIGHTS)
    steps = columns // WIDTH
    first = tl.program_id(2) * segment_steps
    tile_step = tl.minimum(output // TILE, (outputs - 1) // TILE) * steps
    if PTX >= 90 and ROWS <= 32 and WEIGHTS == TILE:
        prefetch(planes, strides, tl.program_id(1) * steps + first, tl.minimum(segment_steps, steps - first), WIDTH)
    if early == 0:
        await_inputs(PTX)

    inputs = (x + row[None, :] * columns + input_columns(WIDTH, TABLES)[:, None], (row < rows)[None, :])
    total = tl.zeros((WEIGHTS, ROWS), tl.float32)
    if FOLD:
        for start in range(0, steps, segment_steps):
            total += sum_segment(inputs, planes, tile_step, output, start, segment_steps, steps, DECODE, TABLES, PTX)
    elif TAIL:
        halves = _inputs_of(x, rows, columns, 0, ROWS // 2), _inputs_of(x, rows, columns, ROWS // 2, TAIL)
        total = _sum_with_tail(halves, planes, tile_step, output, first, segment_steps, steps, DECODE, PTX)
    else:
        total = sum_segment(inputs, planes, tile_step, output, first, segment_steps, steps, DECODE, TABLES, PTX)

    await_inputs(PTX)
    ends = x_scales, residual, residual_stride, has_residual, rows, outputs
    if ROWS == 16:  # there are registers to spare, so these arrive while the ticket is drawn
        row_scales, added = _last_inputs(ends, row, output)
    finish = tl.num_programs(2) == 1
    if SPLIT and not finish:
        tile, live = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), (row < rows)[None, :]
        size: constexpr = ROWS * WEIGHTS
        within = tl.arange(0, ROWS)[None, :] * WEIGHTS + tl.arange(0, WEIGHTS)[:, None]
        partial = partials + tile * tl.num_programs(2) * size + within
        tl.store(partial + tl.program_id(2) * size, total, live)
        tl.debug_barrier()
        finish = tl.atomic_add(tickets + tile, 1, sem="acq_rel") == tl.num_programs(2) - 1
        if finish:
            tl.store(tickets + tile, 0)
            total = tl.zeros((WEIGHTS, ROWS), tl.float32)
            at_once: constexpr = 1 if ROWS > 16 else 4 if WIDTH == STEP else 16  # loads in flight, as registers allow
            for group in range(0, tl.num_programs(2), at_once):
                for offset in tl.static_range(at_once):
                    there = live & (group + offset < tl.num_programs(2))
                    total += tl.load(partial + group * size + offset * size, there, 0.0, cache_modifier=".cg")
    if finish:
        slices = (total,) if SPLIT else _slices(total)
        for index in tl.static_range(len(slices)):
            own = tl.program_id(0) * ROWS + index * slices[0].shape[1] + tl.arange(0, slices[0].shape[1])
            if ROWS > 16:
                row_scales, added = _last_inputs(ends, own, output)
            result = slices[index] * scale * row_scales[None, :]
            result = tl.where(has_residual != 0, result + added, result)
            there = (output < outputs)[:, None] & (own < rows)[None, :]
            tl.store(out + own[None, :].to(tl.int64) * out_stride + output[:, None], result, there)


@jit
def prefetch(planes: Pointer, strides: Value, step: Value, steps: Value, WIDTH: constexpr) -> None:
    """One thread asks for the first of these steps of each plane to be brought into the cache."""
    count = tl.minimum(steps, _AHEAD // WIDTH)
    for index in tl.static_range(len(strides)):
        start, nbytes = planes[index] + step * strides[index], 2 * count * strides[index]
        tl.inline_asm_elementwise(
            "{.reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
            "@first cp.async.bulk.prefetch.L2.global [$1], $2;}",
            "=&r,l,r", [start.to(tl.int64), nbytes], tl.int32, False, 1,
        )  # fmt: skip


@jit
def _slices(total: Value) -> Value:
    """Of 64 rows. The addresses of a large tile's results would not all fit in the registers."""
    if total.shape[1] <= 64:
        return (total,)
    else:
        early, late = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
        return _slices(early) + _slices(late)


@jit
def _last_inputs(ends: Value, row: Value, output: Value) -> Value:
    """The rows' scales, and their residuals if there are any."""
    x_scales, residual, stride, has_residual, rows, outputs = ends
    wanted = (output < outputs)[:, None] & (row < rows)[None, :] & (has_residual != 0)
    return tl.load(x_scales + row, row < rows), tl.load(residual + row[None, :] * stride + output[:, None], wanted)


@jit
def input_columns(WIDTH: constexpr, TABLES: constexpr) -> Value:
    """The columns of a step, in the order that the dot takes them."""
    column = tl.arange(0, WIDTH)
    if TABLES:  # of 16 columns a thread has 2t, 2t + 1, 2t + 8 and 2t + 9; a gather wants them to be adjacent
        column = column // 16 * 16 + column // 2 % 4 * 4 + column // 8 % 2 * 2 + column % 2
    return column


@jit
def sum_segment(
    inputs: Pointer, planes: Pointer, tile_step: Value, output: Value, first: Value, count: Value, steps: Value,
    DECODE: constexpr, TABLES: constexpr, PTX: constexpr,
) -> Value:  # fmt: skip
    """Weights are the left operand: the tensor cores take that one from registers, where it is decoded."""
    x, live = inputs
    ready = opened(planes, TABLES)
    total = tl.zeros((output.shape[0], x.shape[1]), tl.float32)
    last = tl.minimum(first + count, steps)
    tl.assume(first < last)  # if the loop could be skipped, ptxas would wait for each dot before starting the next
    for step in range(first, last):
        weights = DECODE(ready, tile_step + step, output % TILE, PTX)
        if TABLES:
            weights = weights.reshape(output.shape[0], 8, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(weights.shape)
        total = tl.dot(weights, tl.load(x + step * x.shape[0], live, 0.0), total)
        if x.shape[0] == STEP:
            _await_dots(PTX)
    return total


@jit
def _await_dots(PTX: constexpr) -> None:
    """Triton 3.6 would decode the next step into registers that this step's dots have yet to read."""
    if PTX == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@jit
def _inputs_of(x: Pointer, rows: Value, columns: Value, FIRST: constexpr, COUNT: constexpr) -> Value:
    row = FIRST + tl.arange(0, COUNT)
    return x + row[None, :] * columns + tl.arange(0, STEP)[:, None], (row < rows)[None, :]


@jit
def _sum_with_tail(
    halves: Pointer, planes: Pointer, tile_step: Value, output: Value, first: Value, count: Value, steps: Value,
    DECODE: constexpr, PTX: constexpr,
) -> Value:  # fmt: skip
    """`sum_segment` for a tile whose second half is short. A dot's rows are a power of two, so it takes two."""
    x, live = halves[0]
    tail_x, tail_live = halves[1]
    total = tl.zeros((output.shape[0], x.shape[1]), tl.float32)
    tail = tl.zeros((output.shape[0], tail_x.shape[1]), tl.float32)
    last = tl.minimum(first + count, steps)
    tl.assume(first < last)
    for step in range(first, last):
        weights = DECODE(planes, tile_step + step, output % TILE, PTX)
        inputs, tail_inputs = tl.load(x + step * STEP, live, 0.0), tl.load(tail_x + step * STEP, tail_live, 0.0)
        total, tail = tl.dot(weights, inputs, total), tl.dot(weights, tail_inputs, tail)
        _await_dots(PTX)
    for _ in tl.static_range(2):
        if tail.shape[1] < total.shape[1]:
            tail = beside(tail, tail)  # any values will do past the last row
    return beside(total, tail)


@kernel()
def _dequantise(planes: Pointer, copy: Pointer, DECODE: constexpr, TABLES: constexpr, PTX: constexpr) -> None:
    await_inputs(PTX)
    row, column = tl.arange(0, TILE), tl.arange(0, STEP)
    weights = DECODE(opened(planes, TABLES), tl.program_id(0) + 0 * row, row, PTX)
    within = row[:, None] * 64 + (column // 64 * TILE * 64 + column % 64)[None, :]
    tl.store(copy + tl.program_id(0).to(tl.int64) * TILE * STEP + within, weights)


@kernel("rows")
def _embed(
    planes: Pointer, scale: Value, tokens: Pointer, out: Pointer, rows: Value, columns: Value,
    DECODE: constexpr, WIDTH: constexpr, TABLES: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row = tl.program_id(0) * 16 + tl.arange(0, 16)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    token = tl.load(tokens + row, row < rows, 0).to(tl.int64)
    values = DECODE(opened(planes, TABLES), token // TILE * tl.num_programs(1) + tl.program_id(1), token % TILE, PTX)
    live = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], values.to(tl.float32) * scale, live)

"""Adds up the streamed matmul's segments in order, and ends the product as the Triton matmul does."""

from itertools import accumulate

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.rows import empty_operand, for_each_row, load_chunks, rms_norm, store_operand
from lanewise.core.kernels.ops import Matrix, Operand

_CHUNK = constexpr(512)


def add(chip: Chip, sums: Tensor, x: Operand, weights: Matrix, residual: Tensor | None, out: Tensor) -> None:
    """`sums` are [segments, rows, outputs]."""
    rows, width = out.shape
    chip(_add, (rows, cdiv(width, _CHUNK.value)), *_arguments(sums, x, weights, residual, out), width, warps=4)


def add_and_norm(
    chip: Chip, sums: Tensor, x: Operand, weights: Matrix, residual: Tensor | None, out: Tensor,
    norm: Tensor, eps: float,
) -> Operand:  # fmt: skip
    """The same, and in that launch the operand that `rows.norm` would make of `out`."""
    operand, arguments = empty_operand(chip, out), _arguments(sums, x, weights, residual, out)
    for_each_row(chip, _add_and_norm, out, operand.values, operand.scales, norm, eps, *arguments)
    return operand


def can_norm(residual: Tensor | None, out: Tensor) -> bool:
    """Alignment picks a block's layout, and so the order of the norm's sum. It must be that of `rows.norm`."""
    return all(rows.stride(0) % 16 == 0 == rows.data_ptr() % 16 for rows in (residual, out) if rows is not None)


def _arguments(sums: Tensor, x: Operand, weights: Matrix, residual: Tensor | None, out: Tensor) -> tuple[object, ...]:
    scales, firsts = tuple(part.scale for part in weights.parts), (0, *accumulate(part.rows for part in weights.parts))
    return sums, x.scales, scales, residual, 0 if residual is None else residual.stride(0), out, firsts, len(sums)


@jit
def _product(
    sums: Pointer, row_scale: Value, scales: Value, column: Value,
    FIRSTS: constexpr, SEGMENTS: constexpr, WIDTH: constexpr,
) -> Value:  # fmt: skip
    """These columns of the program's row. Each part of the matrix has a scale of its own."""
    total, scale = tl.zeros(column.shape, tl.float32), scales[0]
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(sums + (segment * tl.num_programs(0) + tl.program_id(0)) * WIDTH + column, column < WIDTH, 0.0)
    for part in tl.static_range(1, len(scales)):
        scale = tl.where(column < FIRSTS[part], scale, scales[part])
    return total * scale * row_scale


@kernel()
def _add(
    sums: Pointer, x_scales: Pointer, scales: Value, residual: Pointer, stride: Value, out: Pointer,
    FIRSTS: constexpr, SEGMENTS: constexpr, WIDTH: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    await_inputs(PTX)
    result = _product(sums, tl.load(x_scales + row), scales, column, FIRSTS, SEGMENTS, WIDTH)
    if residual is not None:
        result += tl.load(residual + row * stride + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, result, column < WIDTH)


@kernel()
def _add_and_norm(
    values: Pointer, value_scales: Pointer, weight: Pointer, eps: Value,
    sums: Pointer, x_scales: Pointer, scales: Value, residual: Pointer, stride: Value, out: Pointer,
    FIRSTS: constexpr, SEGMENTS: constexpr, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """The kernel before it is the matmul, so all but the sums can be read at once."""
    row, weights = tl.program_id(0), load_chunks(weight, WIDTH, CHUNK)
    row_scale = tl.load(x_scales + row)
    if residual is not None:
        added = load_chunks(residual + row * stride, WIDTH, CHUNK)
    await_inputs(PTX)
    chunks: Value = ()
    for index in tl.static_range(len(weights)):
        chunk = _product(sums, row_scale, scales, index * CHUNK + tl.arange(0, CHUNK), FIRSTS, SEGMENTS, WIDTH)
        if residual is not None:
            chunk += added[index]
        chunks += (chunk,)
    store_operand(values, value_scales, rms_norm(chunks, weights, eps, WIDTH, CHUNK), WIDTH, CHUNK)
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(out + row * WIDTH + column, chunks[index], column < WIDTH)

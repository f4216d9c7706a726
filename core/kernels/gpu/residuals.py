"""Kernels from float32 rows to float32 rows. A program reads one row, or a piece of one, and knows of no other."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, kernel
from lanewise.core.kernels.gpu.rows import capped, for_each_row, load_chunks, rms_norm

_PIECE = constexpr(1024)  # columns


def add_norm(chip: Chip, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scale: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    for_each_row(chip, _add_norm, x, residual, residual.stride(0), x, x.stride(0), weight, eps, scale, out)
    return out


def deflect(chip: Chip, x: Tensor, direction: Tensor, scale: float) -> Tensor:
    out = x.new_empty(x.shape)
    for_each_row(chip, _deflect, x, x, x.stride(0), direction, float(scale), out)
    return out


def add(chip: Chip, x: Tensor, y: Tensor) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape), x.shape
    chip(_add, (rows, cdiv(width, _PIECE.value)), x, x.stride(0), y, y.stride(0), out, width, warps=4)
    return out


def soft_cap(chip: Chip, x: Tensor, cap: float) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape), x.shape
    chip(_soft_cap, (rows, cdiv(width, _PIECE.value)), x, x.stride(0), float(cap), out, width, warps=4)
    return out


@kernel()
def _add_norm(
    residual: Pointer, residual_stride: Value, x: Pointer, stride: Value, weight: Pointer, eps: Value, scale: Pointer,
    out: Pointer, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, weights = tl.program_id(0), load_chunks(weight, WIDTH, CHUNK)
    factor = 1.0 if scale is None else tl.load(scale)
    await_inputs(PTX)
    added = load_chunks(residual + row * residual_stride, WIDTH, CHUNK)
    normed = rms_norm(load_chunks(x + row * stride, WIDTH, CHUNK), weights, eps, WIDTH, CHUNK)
    for index in tl.static_range(len(normed)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(out + row * WIDTH + column, (added[index] + normed[index]) * factor, column < WIDTH)


@kernel()
def _deflect(
    x: Pointer, stride: Value, direction: Pointer, scale: Value, out: Pointer,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, along = tl.program_id(0), load_chunks(direction, WIDTH, CHUNK)
    await_inputs(PTX)
    chunks, products = load_chunks(x + row * stride, WIDTH, CHUNK), tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        products = tl.fma(chunks[index], along[index], products)
    amount = -scale * tl.sum(products)
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(out + row * WIDTH + column, tl.fma(along[index], amount, chunks[index]), column < WIDTH)


@kernel()
def _add(
    x: Pointer, x_stride: Value, y: Pointer, y_stride: Value, out: Pointer, WIDTH: constexpr, PTX: constexpr
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    await_inputs(PTX)
    total = tl.load(x + row * x_stride + column, column < WIDTH) + tl.load(y + row * y_stride + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


@kernel()
def _soft_cap(x: Pointer, stride: Value, cap: Value, out: Pointer, WIDTH: constexpr, PTX: constexpr) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    await_inputs(PTX)
    result = capped(tl.load(x + row * stride + column, column < WIDTH, 0.0), cap)
    tl.store(out + row * WIDTH + column, result, column < WIDTH)

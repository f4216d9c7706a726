"""Kernels with one program for each row, so that a row cannot tell what runs beside it.

An operand is float16 under a power-of-two scale for each row, which puts its largest value just under 2 ** 15.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Kernel, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.ops import Operand

_GELU = constexpr(math.sqrt(8 / math.pi))


def make_operand(chip: Chip, producer: Kernel, x: Tensor, *args: object) -> Operand:
    """Launch a kernel that takes (values, scales, x, x's stride, *args, WIDTH, CHUNK) and ends in `store_operand`."""
    operand = empty_operand(chip, x)
    for_each_row(chip, producer, x, operand.values, operand.scales, x, x.stride(0), *args)
    return operand


def make_unrounded(chip: Chip, producer: Kernel, x: Tensor, *args: object) -> Operand:
    """The same kernel's float32 values. A rank's are only some columns, and the whole row decides its scale."""
    values = x.new_empty(x.shape)
    for_each_row(chip, producer, x, values, None, x, x.stride(0), *args)
    return Operand(values)


def empty_operand(chip: Chip, x: Tensor) -> Operand:
    """For the very next launch to write."""
    rows, width = x.shape
    values = torch.empty(rows, cdiv(width, STEP.value) * STEP.value, dtype=torch.float16, device=x.device)
    return Operand(values, torch.empty(rows, dtype=torch.float32, device=x.device), chip.launches + 1)


def for_each_row(chip: Chip, program: Kernel, x: Tensor, *args: object) -> None:
    """Launch a kernel that takes (*args, WIDTH, CHUNK) over the rows of x."""
    rows, width = x.shape
    warps = 16 if width > 8192 else 8
    chip(program, (rows,), *args, width, warps * 128, warps=warps)


@jit
def load_chunks(row: Pointer, WIDTH: constexpr, CHUNK: constexpr) -> Value:
    """A whole row as a tuple of blocks, with zeros past its end."""
    chunks: Value = ()
    for first in tl.static_range(0, WIDTH, CHUNK):
        column = first + tl.arange(0, CHUNK)
        chunks += (tl.load(row + column, column < WIDTH, 0.0),)
    return chunks


@jit
def store_operand(values: Pointer, scales: Pointer, chunks: Value, WIDTH: constexpr, CHUNK: constexpr) -> None:
    if scales is None:
        for index in tl.static_range(len(chunks)):
            column = index * CHUNK + tl.arange(0, CHUNK)
            tl.store(values + tl.program_id(0) * WIDTH + column, chunks[index], column < WIDTH)
    else:
        _store_rounded(values, scales, chunks, WIDTH, CHUNK)


@jit
def _store_rounded(values: Pointer, scales: Pointer, chunks: Value, WIDTH: constexpr, CHUNK: constexpr) -> None:
    padded: constexpr = (WIDTH + STEP - 1) // STEP * STEP
    magnitudes = tl.zeros((CHUNK,), tl.int32)
    for index in tl.static_range(len(chunks)):
        magnitudes = tl.maximum(magnitudes, chunks[index].to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    exponent = tl.minimum(tl.maximum(tl.max(magnitudes) >> 23, 15), 254)
    tl.store(scales + tl.program_id(0), (exponent - 14 << 23).to(tl.float32, bitcast=True))
    inverse = (268 - exponent << 23).to(tl.float32, bitcast=True)
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(values + tl.program_id(0) * padded + column, (chunks[index] * inverse).to(tl.float16), column < padded)


@jit
def rms_norm(chunks: Value, weights: Value, eps: Value, WIDTH: constexpr, CHUNK: constexpr) -> Value:
    squares = tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(chunks)):
        squares = tl.fma(chunks[index], chunks[index], squares)
    factor = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    normed: Value = ()
    for index in tl.static_range(len(chunks)):
        normed += (chunks[index] * factor * weights[index],)
    return normed


@jit
def sigmoid(x: Value) -> Value:
    return 1 / (1 + tl.exp(-x))


@jit
def silu(x: Value) -> Value:
    return x / (1 + tl.exp(-x))


@jit
def gelu(x: Value) -> Value:
    return x / (1 + tl.exp(-x * tl.fma(x * x, _GELU * 0.044715, _GELU)))


@jit
def capped(x: Value, cap: Value) -> Value:
    """cap * tanh(x / cap), within a few ulps of the cap."""
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)


@jit
def softplus(x: Value) -> Value:
    small = tl.exp(-tl.abs(x))
    series = small * tl.fma(small, tl.fma(small, 1 / 3, -0.5), 1.0)  # 1 + small would round it away
    return tl.where(x > 0, x, 0.0) + tl.where(small < 2.0**-7, series, tl.log(1 + small))


@kernel()
def plain(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr
) -> None:
    await_inputs(PTX)
    store_operand(values, scales, load_chunks(x + tl.program_id(0) * stride, WIDTH, CHUNK), WIDTH, CHUNK)


@kernel()
def norm(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, weight: Pointer, eps: Value,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    weights = load_chunks(weight, WIDTH, CHUNK)
    await_inputs(PTX)
    chunks = load_chunks(x + tl.program_id(0) * stride, WIDTH, CHUNK)
    store_operand(values, scales, rms_norm(chunks, weights, eps, WIDTH, CHUNK), WIDTH, CHUNK)


@kernel()
def swiglu(
    values: Pointer, scales: Pointer, gate: Pointer, gate_stride: Value, up: Pointer, up_stride: Value,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    gates = load_chunks(gate + tl.program_id(0) * gate_stride, WIDTH, CHUNK)
    ups = load_chunks(up + tl.program_id(0) * up_stride, WIDTH, CHUNK)
    products: Value = ()
    for index in tl.static_range(len(gates)):
        products += (silu(gates[index]) * ups[index],)
    store_operand(values, scales, products, WIDTH, CHUNK)


@kernel()
def geglu(
    values: Pointer, scales: Pointer, gate: Pointer, gate_stride: Value, up: Pointer, up_stride: Value,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    gates = load_chunks(gate + tl.program_id(0) * gate_stride, WIDTH, CHUNK)
    ups = load_chunks(up + tl.program_id(0) * up_stride, WIDTH, CHUNK)
    gated: Value = ()
    for index in tl.static_range(len(gates)):
        gated += (gelu(gates[index]) * ups[index],)
    store_operand(values, scales, gated, WIDTH, CHUNK)


@kernel()
def sigmoid_gate(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, gate: Pointer, gate_row: Value, gate_head: Value,
    SIZE: constexpr, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    chunks = load_chunks(x + tl.program_id(0) * stride, WIDTH, CHUNK)
    gated: Value = ()
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        at = tl.program_id(0) * gate_row + column // SIZE * gate_head + column % SIZE
        gated += (chunks[index] * sigmoid(tl.load(gate + at, column < WIDTH, 0.0)),)
    store_operand(values, scales, gated, WIDTH, CHUNK)

"""Kernels that move values and compute nothing."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, kernel

_CHUNK = constexpr(2048)


def take(chip: Chip, x: Tensor, rows: Tensor, out: Tensor) -> None:
    chip(_take, (len(rows), cdiv(x.shape[1], _CHUNK.value)), x, x.stride(0), rows, out, x.shape[1], warps=4)


def move(chip: Chip, data: Tensor, moves: Tensor) -> None:
    layers, _, width = data.shape
    chunks = cdiv(width, _CHUNK.value)
    movers = min(cdiv(8 * chip.processors, layers * chunks), len(moves) // 2)
    chip(_move, (max(movers, 1), chunks, layers), data, data.stride(0), moves, width, warps=4)


@kernel()
def _take(x: Pointer, stride: Value, rows: Pointer, out: Pointer, width: Value, PTX: constexpr) -> None:
    await_inputs(PTX)
    column = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    values = tl.load(x + tl.load(rows + tl.program_id(0)) * stride + column, column < width)
    tl.store(out + tl.program_id(0) * width + column, values, column < width)


@kernel()
def _move(data: Pointer, layer_stride: Value, moves: Pointer, width: Value, PTX: constexpr) -> None:
    await_inputs(PTX)
    column = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    layer = data + tl.program_id(2).to(tl.int64) * layer_stride + column
    for index in range(tl.program_id(0), tl.load(moves), tl.num_programs(0)):
        source, destination = tl.load(moves + 1 + 2 * index), tl.load(moves + 2 + 2 * index)
        values = tl.load(layer + source.to(tl.int64) * width, column < width)
        tl.store(layer + destination.to(tl.int64) * width, values, column < width)

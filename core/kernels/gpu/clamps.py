"""The clamped SwiGLU. The clamp bounds every product, so all rows have one scale, and programs can share a row."""

import math
from dataclasses import replace

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.rows import empty_operand, silu
from lanewise.core.kernels.ops import Operand

_PIECE = constexpr(1024)  # columns of a row that one program clamps


def clamped_swiglu(chip: Chip, gate: Tensor, up: Tensor, limit: float) -> Operand:
    out, scale = empty_operand(chip, gate), 2.0 ** (math.frexp(max(limit, 1) ** 2)[1] - 15)
    rows, padded = out.values.shape
    chip(
        _clamped_swiglu, (rows, cdiv(padded, _PIECE.value)),
        gate, gate.stride(0), up, up.stride(0), float(limit), scale, 1 / scale, out.values, out.scales,
        gate.shape[1], padded, warps=4,
    )  # fmt: skip
    return replace(out, fixed_scale=True)


@jit
def at_most(x: Value, limit: Value) -> Value:
    return tl.where(x > limit, limit, x)


@kernel()
def _clamped_swiglu(
    gate: Pointer, gate_stride: Value, up: Pointer, up_stride: Value, limit: Value, scale: Value, inverse: Value,
    values: Pointer, scales: Pointer, WIDTH: constexpr, PADDED: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row, column = tl.program_id(0), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    gates = at_most(tl.load(gate + row * gate_stride + column, column < WIDTH, 0.0), limit)
    ups = -at_most(-at_most(tl.load(up + row * up_stride + column, column < WIDTH, 0.0), limit), limit)
    tl.store(values + row * PADDED + column, (silu(gates) * ups * inverse).to(tl.float16), column < PADDED)
    tl.store(scales + row, scale, tl.program_id(1) == 0)

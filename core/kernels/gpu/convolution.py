"""A short convolution along a window, whose taps each row adjusts. Nothing is summed across columns."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, kernel
from lanewise.core.kernels.ops import Operand

_CHUNK = constexpr(512)


def convolve(
    chip: Chip, x: Operand, taps: Tensor, changes: Tensor, depths: Tensor, residual: Tensor | None, out: Tensor
) -> None:
    (rows, width), added = out.shape, out if residual is None else residual
    chip(
        _convolve, (rows, cdiv(width, _CHUNK.value)),
        x.values, x.values.stride(0), x.scales, taps, changes, *changes.stride()[:2], depths,
        added, added.stride(0), int(residual is not None), out, width, len(taps), width // changes.shape[2], warps=4,
    )  # fmt: skip


@kernel("has_residual")
def _convolve(
    x: Pointer, stride: Value, scales: Pointer, taps: Pointer, changes: Pointer, change_row: Value, change_lag: Value,
    depths: Pointer, residual: Pointer, residual_stride: Value, has_residual: Value, out: Pointer,
    WIDTH: constexpr, LAGS: constexpr, GROUP: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row, column = tl.program_id(0), tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    depth, inside = tl.load(depths + row), column < WIDTH
    total = tl.load(residual + row * residual_stride + column, inside & (has_residual > 0), 0.0)
    for lag in tl.static_range(LAGS):
        reached = depth >= lag
        change = tl.load(changes + row * change_row + lag * change_lag + column // GROUP, inside & reached, 0.0)
        value = tl.load(x + (row - lag) * stride + column, inside & reached, 0.0).to(tl.float32)
        value *= tl.load(scales + row - lag, reached, 0.0)
        total = tl.fma(tl.load(taps + lag * WIDTH + column, inside & reached, 0.0) + change, value, total)
    tl.store(out + row * WIDTH + column, total, inside)

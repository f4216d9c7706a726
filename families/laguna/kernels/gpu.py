"""This family's kernels on a GPU. A program reads one row, under a launch setting that follows the width alone."""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, kernel
from lanewise.core.kernels.gpu.rows import load_chunks, softplus, store_operand
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.families.laguna.kernels.interface import Kernels


class GpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, GpuOps)
        self._ops, self._chip = ops, ops.chip

    def softplus_gate(self, x: Tensor, gate: Tensor) -> Operand:
        return self._ops.gated(_softplus_gate, x, gate, gate.stride(0), x.shape[1] // gate.shape[1])

    def group_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, (groups, size) = self._ops.empty(*x.shape), weight.shape
        self._chip(
            _group_norm, (len(x), groups), x, x.stride(0), weight, eps, out, size, next_power_of_2(size), warps=4
        )
        return out


@kernel()
def _softplus_gate(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, gate: Pointer, gate_stride: Value,
    SIZE: constexpr, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    chunks = load_chunks(x + tl.program_id(0) * stride, WIDTH, CHUNK)
    gated: Value = ()
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        gates = tl.load(gate + tl.program_id(0) * gate_stride + column // SIZE, column < WIDTH, 0.0)
        gated += (chunks[index] * softplus(gates),)
    store_operand(values, scales, gated, WIDTH, CHUNK)


@kernel()
def _group_norm(
    x: Pointer, stride: Value, weight: Pointer, eps: Value, out: Pointer,
    SIZE: constexpr, BLOCK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, inside = tl.program_id(0), tl.arange(0, BLOCK) < SIZE
    column = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    weights = tl.load(weight + column, inside, 0.0)
    await_inputs(PTX)
    group = tl.load(x + row * stride + column, inside, 0.0)
    normed = group * tl.rsqrt(tl.sum(group * group) / SIZE + eps) * weights
    tl.store(out + row * tl.num_programs(1) * SIZE + column, normed, inside)


KERNELS = GpuKernels

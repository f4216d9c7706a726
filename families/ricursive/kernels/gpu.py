"""This family's kernels on a GPU. A program reads one row, under a launch setting that follows the width alone."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, jit, kernel
from lanewise.core.kernels.gpu.rows import empty_operand, for_each_row, load_chunks, rms_norm, store_operand
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.families.ricursive.kernels.interface import Kernels


class GpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, GpuOps)
        self._ops, self._chip = ops, ops.chip

    def norm_and_mix(self, h: Tensor, e: Tensor, weight: Tensor, shares: Tensor, eps: float) -> tuple[Operand, Operand]:
        normed, mixed = empty_operand(self._chip, h), empty_operand(self._chip, h)
        for_each_row(
            self._chip, _norm_and_mix, h,
            h, h.stride(0), e, e.stride(0), weight, shares, eps,
            normed.values, normed.scales, mixed.values, mixed.scales,
        )  # fmt: skip
        return normed, mixed

    def add_and_norm(
        self, h: Tensor, y: Tensor, weight: Tensor, next_weight: Tensor, eps: float
    ) -> tuple[Tensor, Operand]:
        summed, normed = self._ops.empty(*h.shape), empty_operand(self._chip, h)
        for_each_row(
            self._chip, _add_and_norm, h,
            h, h.stride(0), y, y.stride(0), weight, next_weight, eps, summed, normed.values, normed.scales,
        )  # fmt: skip
        return summed, normed

    def add_and_carry(self, h: Tensor, y: Tensor, e: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._ops.empty(len(h), 2 * len(weight))
        for_each_row(self._chip, _add_and_carry, h, h, h.stride(0), y, y.stride(0), e, e.stride(0), weight, eps, out)
        return out


@kernel()
def _norm_and_mix(
    h: Pointer, h_stride: Value, e: Pointer, e_stride: Value, weight: Pointer, shares: Pointer, eps: Value,
    values: Pointer, scales: Pointer, mixed_values: Pointer, mixed_scales: Pointer,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, weights = tl.program_id(0), load_chunks(weight, WIDTH, CHUNK)
    embedding_share, own_share = tl.load(shares), tl.load(shares + 1)
    await_inputs(PTX)
    embedded = load_chunks(e + row * e_stride, WIDTH, CHUNK)
    normed = rms_norm(load_chunks(h + row * h_stride, WIDTH, CHUNK), weights, eps, WIDTH, CHUNK)
    mixed: Value = ()
    for index in tl.static_range(len(normed)):
        mixed += (tl.fma(embedded[index], embedding_share, normed[index] * own_share),)
    store_operand(values, scales, normed, WIDTH, CHUNK)
    store_operand(mixed_values, mixed_scales, mixed, WIDTH, CHUNK)


@jit
def _add_normed(h: Pointer, y: Pointer, weights: Value, eps: Value, WIDTH: constexpr, CHUNK: constexpr) -> Value:
    residual = load_chunks(h, WIDTH, CHUNK)
    added = rms_norm(load_chunks(y, WIDTH, CHUNK), weights, eps, WIDTH, CHUNK)
    summed: Value = ()
    for index in tl.static_range(len(added)):
        summed += (residual[index] + added[index],)
    return summed


@jit
def _store_chunks(row: Pointer, chunks: Value, WIDTH: constexpr, CHUNK: constexpr) -> None:
    for index in tl.static_range(len(chunks)):
        column = index * CHUNK + tl.arange(0, CHUNK)
        tl.store(row + column, chunks[index], column < WIDTH)


@kernel()
def _add_and_norm(
    h: Pointer, h_stride: Value, y: Pointer, y_stride: Value, weight: Pointer, next_weight: Pointer, eps: Value,
    out: Pointer, values: Pointer, scales: Pointer, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    weights, next_weights = load_chunks(weight, WIDTH, CHUNK), load_chunks(next_weight, WIDTH, CHUNK)
    await_inputs(PTX)
    summed = _add_normed(h + row * h_stride, y + row * y_stride, weights, eps, WIDTH, CHUNK)
    _store_chunks(out + row * WIDTH, summed, WIDTH, CHUNK)
    store_operand(values, scales, rms_norm(summed, next_weights, eps, WIDTH, CHUNK), WIDTH, CHUNK)


@kernel()
def _add_and_carry(
    h: Pointer, h_stride: Value, y: Pointer, y_stride: Value, e: Pointer, e_stride: Value, weight: Pointer, eps: Value,
    out: Pointer, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, weights = tl.program_id(0), load_chunks(weight, WIDTH, CHUNK)
    await_inputs(PTX)
    carried = load_chunks(e + row * e_stride, WIDTH, CHUNK)
    summed = _add_normed(h + row * h_stride, y + row * y_stride, weights, eps, WIDTH, CHUNK)
    _store_chunks(out + 2 * row * WIDTH, summed, WIDTH, CHUNK)
    _store_chunks(out + (2 * row + 1) * WIDTH, carried, WIDTH, CHUNK)


KERNELS = GpuKernels

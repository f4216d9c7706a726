"""The residual's lanes."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.rows import load_chunks, make_operand, sigmoid, store_operand
from lanewise.core.kernels.ops import Operand
from lanewise.families.deepseek4.kernels.interface import COPIES, Mixing

_COPIES = constexpr(COPIES)
_COLUMNS = constexpr(512)  # of every lane, that one program spreads


def gather(chip: Chip, x: Tensor, logits: Tensor, mixing: Mixing, norm: Tensor | None, eps: float) -> Operand:
    first = x[:, : x.shape[1] // COPIES]
    return make_operand(
        chip, _gather, first, logits, logits.stride(0), mixing.scales, mixing.base, mixing.delta, norm, eps
    )


def spread(chip: Chip, x: Tensor, y: Tensor, logits: Tensor, mixing: Mixing) -> Tensor:
    out = x.new_empty(x.shape)
    chip(
        _spread, (len(x), cdiv(y.shape[1], _COLUMNS.value)),
        x, x.stride(0), y, y.stride(0), logits, logits.stride(0), mixing.scales, mixing.base, mixing.delta, out,
        y.shape[1], mixing.rounds, warps=1,
    )  # fmt: skip
    return out


@jit
def _mixed(logits: Pointer, factors: Pointer, base: Pointer, index: Value) -> Value:
    return tl.fma(tl.load(logits + index), tl.load(factors + index), tl.load(base + index))


@kernel("logit_stride")
def _gather(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, logits: Pointer, logit_stride: Value,
    factors: Pointer, base: Pointer, delta: Value, norm: Pointer, eps: Value,
    WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """The lanes arrive while the kernel before it makes the logits."""
    row = tl.program_id(0)
    lanes: Value = ()
    for copy in tl.static_range(_COPIES):
        lanes += (load_chunks(x + row * stride + copy * WIDTH, WIDTH, CHUNK),)
    if norm is not None:
        weights = load_chunks(norm, WIDTH, CHUNK)
    await_inputs(PTX)
    sums: Value = ()
    squares = tl.zeros((CHUNK,), tl.float32)
    for index in tl.static_range(len(lanes[0])):
        total = tl.zeros((CHUNK,), tl.float32)
        for copy in tl.static_range(_COPIES):
            gate = sigmoid(_mixed(logits + row * logit_stride, factors, base, copy)) + delta
            total = tl.fma(lanes[copy][index], gate, total)
        squares = tl.fma(total, total, squares)
        sums += (total,)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
        normed: Value = ()
        for index in tl.static_range(len(sums)):
            normed += (sums[index] * factor * weights[index],)
        sums = normed
    store_operand(values, scales, sums, WIDTH, CHUNK)


@kernel("logit_stride")
def _spread(
    x: Pointer, x_stride: Value, y: Pointer, y_stride: Value, logits: Pointer, logit_stride: Value, factors: Pointer,
    base: Pointer, delta: Value, out: Pointer, WIDTH: constexpr, ROUNDS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """Every program works out the row's matrix for itself, in its one warp, while its columns are on their way."""
    await_inputs(PTX)
    row, column, lane = tl.program_id(0), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, _COPIES)
    own = logits + row * logit_stride
    matrix = _mixed(own, factors, base, (2 + lane[:, None]) * _COPIES + lane[None, :])
    added = tl.load(y + row * y_stride + column, column < WIDTH)
    sources: Value = ()
    for source in tl.static_range(_COPIES):
        sources += (tl.load(x + row * x_stride + source * WIDTH + column, column < WIDTH),)

    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = matrix / tl.sum(matrix, 1)[:, None] + delta
    matrix /= tl.sum(matrix, 0)[None, :] + delta
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + delta
        matrix /= tl.sum(matrix, 0)[None, :] + delta

    for to in tl.static_range(_COPIES):
        total = added * (2 * sigmoid(_mixed(own, factors, base, _COPIES + to)))
        weights = tl.sum(tl.where(lane[None, :] == to, matrix, 0.0), 1)
        for source in tl.static_range(_COPIES):
            total = tl.fma(sources[source], tl.sum(tl.where(lane == source, weights, 0.0)), total)
        tl.store(out + (row * _COPIES + to) * WIDTH + column, total, column < WIDTH)

"""The operations for images, on the CPU."""

import math
from functools import cache

import numpy as np
from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.arrays import Array, local, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, exp, fill, gelu, lane_sum, larger, read, rms_norm, write
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, fma, load, splat, store
from lanewise.core.kernels.ops import Operand
from lanewise.core.kernels.vision import VisionKernels

_TILE = 64  # keys between two rescalings of a running softmax
_BUNDLES = 4  # vectors of queries in a task, which share each tile while it is in the cache


class CpuVision(VisionKernels):
    def __init__(self, ops: CpuOps) -> None:
        self._ops = ops

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._ops.by_rows(_layer_norm, x, weight, bias, float(eps))

    def gelu(self, x: Tensor, exact: bool = False) -> Operand:
        return Operand(self._ops.by_rows(_gelu, x, exact))

    def attend_all(self, qkv: Tensor, heads: int, turns: Tensor | None) -> Tensor:
        ops, rows, size = self._ops, len(qkv), qkv.shape[1] // (3 * heads)
        split, out = ops.empty(3, heads, rows, size), ops.empty(rows, heads * size)
        ops.launch(Launch(_split_heads(qkv, ops.empty(0, 2, 1) if turns is None else turns, split), rows))
        ops.launch(Launch(_attend_all(size)(split, out), heads * -(-rows // (_BUNDLES * LANES))))
        return out

    def overlay(self, x: Tensor, other: Tensor, marks: Tensor) -> Tensor:
        return self._ops.by_rows(_overlay, x, other, marks)


KERNELS = CpuVision


@Kernel
def _layer_norm(row: int, x: Array, weight: Array, bias: Array, eps: float, out: Array) -> None:
    width, result, sums = len(weight), out[row], splat(0.0, LANES)
    for at in range(0, width, LANES):
        sums += read(x[row], at, 0.0)
    mean = lane_sum(sums) / width
    for at in range(0, width, LANES):
        write(result, at, read(x[row], at, 0.0) - mean)
    rms_norm(result, weight, eps, result)
    for at in range(0, width, LANES):
        write(result, at, read(result, at, 0.0) + read(bias, at, 0.0))


@Kernel
def _gelu(row: int, x: Array, exact: bool, out: Array) -> None:
    if exact:
        for at in range(out.shape[1]):
            out[row, at] = x[row, at] * (0.5 + 0.5 * math.erf(x[row, at] * math.sqrt(0.5)))
    else:
        for at in range(0, out.shape[1], LANES):
            write(out[row], at, gelu(read(x[row], at, 0.0)))


@Kernel
def _overlay(row: int, x: Array, other: Array, marks: Array, out: Array) -> None:
    copy(other[row] if marks[row] else x[row], out[row])


@Kernel
def _split_heads(row: int, qkv: Array, turns: Array, out: Array) -> None:
    """`turns` is empty if there are none."""
    _, heads, _, size = out.shape
    pairs = size // 2
    for part in range(3):
        for head in range(heads):
            own = out[part, head, row]
            copy(span(qkv[row], (part * heads + head) * size, size), own)
            for i in range(pairs if part < 2 and len(turns) else 0):
                a, b, cos, sin = own[i], own[pairs + i], turns[row, 0, i], turns[row, 1, i]
                own[i], own[pairs + i] = a * cos - b * sin, b * cos + a * sin


@cache
def _attend_all(size: int) -> Kernel:
    """Each lane is one query, so nothing is summed across lanes. Keys, and then columns, are taken four at a time."""
    scale = size**-0.5

    @inline
    def score(queries: Array, keys: Array, start: int, count: int, scores: Array) -> None:
        last = start + count - 1
        for i in range(0, count, 4):
            k0, k1 = keys[start + i], keys[min(start + i + 1, last)]
            k2, k3 = keys[min(start + i + 2, last)], keys[min(start + i + 3, last)]
            s0 = s1 = s2 = s3 = splat(0.0, LANES)
            for at in range(size):
                q = load(queries[at], 0, LANES)
                s0, s1, s2, s3 = fma(q, k0[at], s0), fma(q, k1[at], s1), fma(q, k2[at], s2), fma(q, k3[at], s3)
            store(scores[i], 0, s0 * scale)
            store(scores[i + 1], 0, s1 * scale)
            store(scores[i + 2], 0, s2 * scale)
            store(scores[i + 3], 0, s3 * scale)

    @inline
    def absorb(scores: Array, values: Array, start: int, count: int, running: Array, sums: Array) -> None:
        """Merge a tile into the running maximum and total, and into the unnormalised results."""
        top, total = load(running[0], 0, LANES), splat(0.0, LANES)
        for i in range(count):
            top = larger(top, load(scores[i], 0, LANES))
        for i in range(count):
            share = exp(load(scores[i], 0, LANES) - top)
            store(scores[i], 0, share)
            total += share
        shrink = exp(load(running[0], 0, LANES) - top)
        store(running[0], 0, top)
        store(running[1], 0, fma(load(running[1], 0, LANES), shrink, total))
        for at in range(0, size, 4):
            s0, s1 = load(sums[at], 0, LANES) * shrink, load(sums[at + 1], 0, LANES) * shrink
            s2, s3 = load(sums[at + 2], 0, LANES) * shrink, load(sums[at + 3], 0, LANES) * shrink
            for i in range(count):
                p, v = load(scores[i], 0, LANES), span(values[start + i], at, 4)
                s0, s1, s2, s3 = fma(p, v[0], s0), fma(p, v[1], s1), fma(p, v[2], s2), fma(p, v[3], s3)
            store(sums[at], 0, s0)
            store(sums[at + 1], 0, s1)
            store(sums[at + 2], 0, s2)
            store(sums[at + 3], 0, s3)

    @Kernel
    def attend_all(task: int, split: Array, out: Array) -> None:
        rows = len(out)
        head, stretch = divmod(task, (rows - 1) // (_BUNDLES * LANES) + 1)
        first = stretch * _BUNDLES * LANES
        queries, sums = local(np.float32, _BUNDLES, size, LANES), local(np.float32, _BUNDLES, size, LANES)
        running, scores = local(np.float32, _BUNDLES, 2, LANES), local(np.float32, _TILE, LANES)
        for bundle in range(_BUNDLES):
            fill(running[bundle, 0], -math.inf)
            fill(running[bundle, 1], 0.0)
            for at in range(size):
                fill(sums[bundle, at], 0.0)
                for lane in range(LANES):
                    queries[bundle, at, lane] = split[0, head, min(first + bundle * LANES + lane, rows - 1), at]
        for start in range(0, rows, _TILE):
            count = min(_TILE, rows - start)
            for bundle in range(_BUNDLES):
                score(queries[bundle], split[1, head], start, count, scores)
                absorb(scores, split[2, head], start, count, running[bundle], sums[bundle])
        for row in range(first, min(first + _BUNDLES * LANES, rows)):
            bundle, lane = divmod(row - first, LANES)
            for at in range(size):
                out[row, head * size + at] = sums[bundle, at, lane] / running[bundle, 1, lane]

    return attend_all

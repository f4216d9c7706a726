"""Gated DeltaNet and the gates on the CPU.

A row's step and its gates are a task of their own. The recurrence runs one serial step, whether a token is replayed,
certain or drafted, and each lane sums its own column of the state in key order. So no bits depend on other rows.
"""

import math
from functools import cache

import numpy as np
from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.arrays import Array, local, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, fill, rms_norm, silu, sum_of_squares
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, Vector, fma, load, splat, store
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.state.kinds import Pool
from lanewise.families.qwen35.kernels.interface import Delta, Kernels

_STRIP = 64  # most columns of a state that one task steps


class CpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, CpuOps)
        self._ops = ops

    def delta_steps(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, delta: Delta, conv_inputs: Pool, trail: Pool, layout: Layout
    ) -> Tensor:
        out = self._ops.empty(len(qkv), delta.step_width)
        self._ops.launch(Launch(_delta_steps(qkv, alpha, beta, delta, conv_inputs, trail, layout, out), len(qkv)))
        return out

    def delta_recur(self, steps: Tensor, delta: Delta, recurrence: Pool, trail: Pool, layout: Layout) -> Tensor:
        out = self._ops.empty(len(steps), delta.value_heads * delta.size)
        strips = out.shape[1] // min(delta.size, _STRIP)
        self._ops.launch(Launch(_delta_recur(delta.size)(steps, delta, recurrence, trail, layout, out), strips))
        return out

    def gated_norm(self, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Operand:
        out = self._ops.empty(*x.shape)
        self._ops.launch(Launch(_gated_norm(x, z, weight, float(eps), out), len(x)))
        return Operand(out)


@inline
def _remembered(trail: Pool, slot: int, position: int) -> Array:
    return trail.data[trail.base + slot * trail.span + position % trail.span]


@inline
def _convolve(row: int, qkv: Array, conv: Array, conv_inputs: Pool, layout: Layout, out: Array) -> None:
    slot, position, depth = int(layout.slots[row]), int(layout.positions[row]), int(layout.depths[row])
    for tap in range(len(conv)):
        back = len(conv) - 1 - tap
        if back <= depth:
            source = qkv[layout.ancestors[layout.lineages[row] + depth - back]]
        elif back <= position:
            source = _remembered(conv_inputs, slot, position - back)
        else:
            continue
        for at in range(0, conv.shape[1], LANES):
            store(out, at, fma(load(conv[tap], at, LANES), load(source, at, LANES), load(out, at, LANES)))
    for at in range(0, conv.shape[1], LANES):
        store(out, at, silu(load(out, at, LANES)))


@Kernel
def _delta_steps(
    row: int,
    qkv: Array,
    alpha: Array,
    beta: Array,
    delta: Delta,
    conv_inputs: Pool,
    trail: Pool,
    layout: Layout,
    out: Array,
) -> None:
    step, size, channels = out[row], delta.size, qkv.shape[1]
    fill(step, 0.0)
    if layout.slots[row] < 0:
        return
    _convolve(row, qkv, delta.conv, conv_inputs, layout, step)
    for index in range(2 * delta.key_heads):
        head = span(step, index * size, size)
        scale = 1.0 / math.sqrt((sum_of_squares(head) + 1e-6) * (size if index < delta.key_heads else 1))
        for at in range(0, size, LANES):
            store(head, at, load(head, at, LANES) * scale)
    for index in range(delta.value_heads):
        rate: float = alpha[row, index] + delta.dt_bias[index]
        softplus = max(rate, 0.0) + math.log1p(math.exp(-abs(rate)))
        step[channels + index] = math.exp(delta.a[index] * softplus)
        step[channels + delta.value_heads + index] = 1.0 / (1.0 + math.exp(-beta[row, index]))

    note = layout.notes[row]
    if note >= 0:
        copy(qkv[row], conv_inputs.data[note])
        copy(step, trail.data[note])


@cache
def _delta_recur(size: int) -> Kernel:
    lanes = min(size, _STRIP)
    area = size * lanes

    @inline
    def advance(state: Array, step: Array, column: int, delta: Delta) -> Vector:
        """Step the strip [key, lanes] of the value columns from `column` on, and return what the query reads."""
        head, keys = column // size, delta.key_heads * size
        query = head % delta.key_heads * size
        key, gates = keys + query, 2 * keys + delta.value_heads * size
        decay, beta = step[gates + head], step[gates + delta.value_heads + head]
        recalled = read = splat(0.0, lanes)
        for i in range(size):
            recalled = fma(load(state, i * lanes, lanes), step[key + i], recalled)
        change = fma(recalled, -decay, load(step, 2 * keys + column, lanes)) * beta
        for i in range(size):
            updated = fma(change, step[key + i], load(state, i * lanes, lanes) * decay)
            store(state, i * lanes, updated)
            read = fma(updated, step[query + i], read)
        return read

    @Kernel
    def delta_recur(
        strip: int, steps: Array, delta: Delta, recurrence: Pool, trail: Pool, layout: Layout, out: Array
    ) -> None:
        column, branch = strip * lanes, local(np.float32, area)
        for row in range(len(out)):
            if layout.slots[row] < 0:
                store(out[row], column, splat(0.0, lanes))
        for window in range(len(layout.window_sizes)):
            first = layout.window_firsts[window]
            drafts, end = first + layout.window_certain[window], first + layout.window_sizes[window]
            if first == end:
                continue
            slot, committed = int(layout.slots[first]), int(layout.positions[first])
            state = span(recurrence.data[slot], strip * area, area)
            for position in range(committed - layout.window_behind[window], committed):
                advance(state, _remembered(trail, slot, position), column, delta)
            for row in range(first, drafts):
                store(out[row], column, advance(state, steps[row], column, delta))
            for row in range(drafts, end):
                if row == drafts or layout.run_ends[row - 1] == row:
                    copy(state, branch)
                    own = layout.lineages[row] + layout.depths[row]
                    for ancestor in range(own + 1 - layout.guesses[row], own):
                        advance(branch, steps[layout.ancestors[ancestor]], column, delta)
                store(out[row], column, advance(branch, steps[row], column, delta))

    return delta_recur


@Kernel
def _gated_norm(row: int, x: Array, z: Array, weight: Array, eps: float, out: Array) -> None:
    size = len(weight)
    for start in range(0, x.shape[1], size):
        rms_norm(span(x[row], start, size), weight, eps, span(out[row], start, size))
    for at in range(0, x.shape[1], LANES):
        store(out[row], at, load(out[row], at, LANES) * silu(load(z[row], at, LANES)))


KERNELS = CpuKernels

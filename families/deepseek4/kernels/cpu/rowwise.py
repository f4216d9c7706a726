"""The residual's lanes. A task is one row, and reads no other."""

import math

import numpy as np

from lanewise.core.kernels.cpu.arrays import Array, local, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import fill, read, rms_norm, write
from lanewise.core.kernels.cpu.vectors import LANES, fma
from lanewise.families.deepseek4.kernels.interface import COPIES, Mixing

_CELLS = COPIES**2


@inline
def _mixed(logits: Array, mixing: Mixing, index: int) -> float:
    return float(np.float64(logits[index]) * mixing.scales[index] + mixing.base[index])


@inline
def _add(x: Array, weight: float, out: Array) -> None:
    for start in range(0, len(out), LANES):
        write(out, start, fma(read(x, start, 0.0), weight, read(out, start, 0.0)))


@Kernel
def gather(row: int, x: Array, logits: Array, mixing: Mixing, norm: Array, eps: float, out: Array) -> None:
    """`norm` is empty if there is none."""
    width = out.shape[1]
    fill(out[row], 0.0)
    for copy in range(COPIES):
        gate = 1 / (1 + math.exp(-_mixed(logits[row], mixing, copy))) + mixing.delta
        _add(span(x[row], copy * width, width), gate, out[row])
    if len(norm):
        rms_norm(out[row], norm, eps, out[row])


@inline
def _normalise(matrix: Array, across: int, along: int, delta: float) -> None:
    """Each line is `along` from one value to the next, and `across` from the next line."""
    for first in range(0, COPIES * across, across):
        total = delta
        for place in range(COPIES):
            total += matrix[first + place * along]
        for place in range(COPIES):
            matrix[first + place * along] /= total


@Kernel
def spread(row: int, x: Array, y: Array, logits: Array, mixing: Mixing, out: Array) -> None:
    matrix, width = local(np.float64, _CELLS), y.shape[1]
    for first in range(0, _CELLS, COPIES):
        peak = -math.inf
        for cell in range(first, first + COPIES):
            matrix[cell] = _mixed(logits[row], mixing, 2 * COPIES + cell)
            peak = max(peak, matrix[cell])
        for cell in range(first, first + COPIES):
            matrix[cell] = math.exp(matrix[cell] - peak)
    _normalise(matrix, COPIES, 1, 0.0)
    for cell in range(_CELLS):
        matrix[cell] += mixing.delta
    for turn in range(mixing.rounds):
        if turn:
            _normalise(matrix, COPIES, 1, mixing.delta)
        _normalise(matrix, 1, COPIES, mixing.delta)

    fill(out[row], 0.0)
    for to in range(COPIES):
        result = span(out[row], to * width, width)
        _add(y[row], 2 / (1 + math.exp(-_mixed(logits[row], mixing, COPIES + to))), result)
        for source in range(COPIES):
            _add(span(x[row], source * width, width), matrix[source * COPIES + to], result)

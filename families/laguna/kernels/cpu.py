"""This family's kernels on the CPU. A task is one row and reads no other, so its bits cannot depend on them."""

import math

from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.arrays import Array, span
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import rms_norm
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.families.laguna.kernels.interface import Kernels


class CpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, CpuOps)
        self._ops = ops

    def softplus_gate(self, x: Tensor, gate: Tensor) -> Operand:
        out = self._ops.empty(*x.shape)
        self._ops.launch(Launch(_softplus_gate(x, gate, out), len(x)))
        return Operand(out)

    def group_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._ops.empty(*x.shape)
        self._ops.launch(Launch(_group_norm(x, weight, float(eps), out), len(x)))
        return out


@Kernel
def _softplus_gate(row: int, x: Array, gate: Array, out: Array) -> None:
    size = x.shape[1] // gate.shape[1]
    for index in range(gate.shape[1]):
        logit: float = gate[row, index]
        softplus = max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))
        for column in range(index * size, (index + 1) * size):
            out[row, column] = x[row, column] * softplus


@Kernel
def _group_norm(row: int, x: Array, weight: Array, eps: float, out: Array) -> None:
    groups, size = weight.shape
    for group in range(groups):
        rms_norm(span(x[row], group * size, size), weight[group], eps, span(out[row], group * size, size))


KERNELS = CpuKernels

"""This family's kernels on the CPU. A task is one row, and reads no other."""

from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.arrays import Array, span
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, read, rms_norm, write
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, fma
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.families.ricursive.kernels.interface import Kernels


class CpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, CpuOps)
        self._ops = ops

    def norm_and_mix(self, h: Tensor, e: Tensor, weight: Tensor, shares: Tensor, eps: float) -> tuple[Operand, Operand]:
        normed, mixed = self._ops.empty(*h.shape), self._ops.empty(*h.shape)
        self._ops.launch(Launch(_norm_and_mix(h, e, weight, shares, float(eps), normed, mixed), len(h)))
        return Operand(normed), Operand(mixed)

    def add_and_norm(
        self, h: Tensor, y: Tensor, weight: Tensor, next_weight: Tensor, eps: float
    ) -> tuple[Tensor, Operand]:
        summed, normed = self._ops.empty(*h.shape), self._ops.empty(*h.shape)
        self._ops.launch(Launch(_add_and_norm(h, y, weight, next_weight, float(eps), summed, normed), len(h)))
        return summed, Operand(normed)

    def add_and_carry(self, h: Tensor, y: Tensor, e: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._ops.empty(len(h), 2 * len(weight))
        self._ops.launch(Launch(_add_and_carry(h, y, e, weight, float(eps), out), len(h)))
        return out


@Kernel
def _norm_and_mix(
    row: int, h: Array, e: Array, weight: Array, shares: Array, eps: float, normed: Array, mixed: Array
) -> None:
    rms_norm(h[row], weight, eps, normed[row])
    for at in range(0, len(weight), LANES):
        write(mixed[row], at, fma(read(e[row], at, 0.0), shares[0], read(normed[row], at, 0.0) * shares[1]))


@inline
def _add_normed(h: Array, y: Array, weight: Array, eps: float, out: Array) -> None:
    rms_norm(y, weight, eps, out)
    for at in range(0, len(weight), LANES):
        write(out, at, read(h, at, 0.0) + read(out, at, 0.0))


@Kernel
def _add_and_norm(
    row: int, h: Array, y: Array, weight: Array, next_weight: Array, eps: float, summed: Array, normed: Array
) -> None:
    _add_normed(h[row], y[row], weight, eps, summed[row])
    rms_norm(summed[row], next_weight, eps, normed[row])


@Kernel
def _add_and_carry(row: int, h: Array, y: Array, e: Array, weight: Array, eps: float, out: Array) -> None:
    width = len(weight)
    _add_normed(h[row], y[row], weight, eps, span(out[row], 0, width))
    copy(e[row], span(out[row], width, width))


KERNELS = CpuKernels

"""The cases that this family's own kernels are judged by."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import FLUSHED, Expected
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.families.laguna.kernels import kernels_for, reference

_LOG_STEPS = 64  # a GPU takes log(1 + y) from y = 2 ** -7 on, where rounding the sum costs y so many


@dataclass(frozen=True)
class SoftplusGate(Rowwise):
    gates: int
    size: int  # of a head; or 1, for a gate on every element

    def make(self, values: Values) -> Inputs:
        return Inputs((values.outliers(self.gates * self.size), 8 * values.rows(self.gates)))

    def launch(self, ops: Ops, shared: None, x: Tensor, gate: Tensor) -> Operand:
        return kernels_for(ops).softplus_gate(x, gate)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        x, gate = inputs.rows
        count = bounds.sigmoid_steps(gate).repeat_interleave(self.size, 1) + 2 + _LOG_STEPS * rig.halves
        return bounds.operand(rig, reference.softplus_gate(x, gate), count)


@dataclass(frozen=True)
class GroupNorm(Rowwise):
    groups: int
    size: int

    sums = True

    def make(self, values: Values) -> Inputs:
        width, largest = self.groups * self.size, int((2**24 / self.size) ** 0.5)
        x = values.integers(0, largest, values.count, width) if values.exact else values.outliers(width)
        return Inputs((x,), values.normal(self.groups, self.size), values.exact)

    def launch(self, ops: Ops, weight: Tensor, x: Tensor) -> Tensor:
        return kernels_for(ops).group_norm(x, weight, EPS)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        normed = reference.group_norm(inputs.rows[0], inputs.shared, EPS)
        count = bounds.norm_steps(0 if inputs.exact else self.size)
        return Expected(normed, normed.abs() * bounds.steps(float(count)) + FLUSHED)

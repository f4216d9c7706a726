"""The cases that this family's own kernels are judged by. Two results stand side by side."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected, steps
from lanewise.core.contract.cases import Inputs, Rowwise, values_of
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.kernels.reference import norm
from lanewise.families.ricursive.kernels import kernels_for, reference


@dataclass(frozen=True)
class _Normed(Rowwise):
    """The first input is the one that is normed."""

    width: int

    sums = True

    def _inputs(self, values: Values, others: int, shared: object) -> Inputs:
        largest = int((2**24 / self.width) ** 0.5)
        x = values.integers(0, largest, values.count, self.width) if values.exact else values.outliers(self.width)
        return Inputs((x, *(values.rows(self.width) for _ in range(others))), shared, values.exact)

    def _steps(self, inputs: Inputs) -> int:
        return bounds.norm_steps(0 if inputs.exact else self.width)

    def _sum(self, inputs: Inputs, weight: Tensor) -> Expected:
        y, h = inputs.rows[:2]
        summed = reference.add_normed(h, y, weight, EPS)
        errors = steps(self._steps(inputs) + 1.0) * (norm(y, weight, EPS).abs() + summed.abs())
        return Expected(summed, errors + bounds.FLUSHED)

    def _side_by_side(self, *results: Tensor | Operand) -> Tensor:
        return torch.cat([values_of(result)[:, : self.width] for result in results], 1)


def _as_operand(rig: Rig, values: Tensor, errors: Tensor) -> Expected:
    """Values that are off by so much before they become an operand."""
    return Expected(values, errors + bounds.operand(rig, values.abs() + errors).errors)


def _joined(*parts: Expected) -> Expected:
    return Expected(torch.cat([part.values for part in parts], 1), torch.cat([part.errors for part in parts], 1))


@dataclass(frozen=True)
class NormAndMix(_Normed):
    def make(self, values: Values) -> Inputs:
        return self._inputs(values, 1, (values.normal(self.width), torch.tensor([0.3, 0.7], device=values.device)))

    def launch(self, ops: Ops, shared: tuple[Tensor, Tensor], h: Tensor, e: Tensor) -> Tensor:
        return self._side_by_side(*kernels_for(ops).norm_and_mix(h, e, *shared, EPS))

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        (h, e), (weight, shares), count = inputs.rows, inputs.shared, self._steps(inputs)
        a = norm(h, weight, EPS)
        errors = steps(count + 3.0) * reference.mix(e.abs(), a.abs(), shares)
        return _joined(bounds.operand(rig, a, count), _as_operand(rig, reference.mix(e, a, shares), errors))


@dataclass(frozen=True)
class AddAndNorm(_Normed):
    def make(self, values: Values) -> Inputs:
        return self._inputs(values, 1, (values.normal(self.width), values.normal(self.width)))

    def launch(self, ops: Ops, weights: tuple[Tensor, Tensor], y: Tensor, h: Tensor) -> Tensor:
        return self._side_by_side(*kernels_for(ops).add_and_norm(h, y, *weights, EPS))

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """The sum's errors reach the second norm directly, and through its root, which they move by at most theirs."""
        summed, weight = self._sum(inputs, inputs.shared[0]), inputs.shared[1]
        normed, root = norm(summed.values, weight, EPS), (summed.values.square().mean(1, keepdim=True) + EPS).sqrt()
        drift = summed.errors.square().mean(1, keepdim=True).sqrt() / root + steps(float(bounds.norm_steps(self.width)))
        errors = (summed.errors * weight.abs() / root + normed.abs() * drift) / (1 - drift)
        return _joined(summed, _as_operand(rig, normed, errors))


@dataclass(frozen=True)
class AddAndCarry(_Normed):
    def make(self, values: Values) -> Inputs:
        return self._inputs(values, 2, values.normal(self.width))

    def launch(self, ops: Ops, weight: Tensor, y: Tensor, h: Tensor, e: Tensor) -> Tensor:
        return kernels_for(ops).add_and_carry(h, y, e, weight, EPS)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        return _joined(self._sum(inputs, inputs.shared), bounds.exact(inputs.rows[2]))

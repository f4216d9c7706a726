"""The residual's lanes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import CALL, FLUSHED, Expected, steps
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.families.deepseek4.kernels import kernels_for, reference
from lanewise.families.deepseek4.kernels.interface import COPIES, Mixing

_LOGITS = (2 + COPIES) * COPIES


def normed(x: Tensor, errors: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The RMS norm of values that may be off by so much, and how far it may be off in turn."""
    rms = (x.square().mean(-1, keepdim=True) + EPS).sqrt()
    drift = errors.square().mean(-1, keepdim=True).sqrt() / rms + steps(float(bounds.norm_steps(x.shape[-1])))
    return x / rms * weight, (errors + x.abs() * drift) / rms * weight.abs()


def _mixing(values: Values, rounds: int) -> Mixing:
    return Mixing(1 + values.normal(_LOGITS) / 4, values.normal(_LOGITS), rounds, delta=1e-3)


def _logit_steps(logits: Tensor, mixing: Mixing) -> Tensor:
    """Of a row's sigmoids and exponentials: [rows, 1]."""
    return 2 * bounds.sigmoid_steps(logits * mixing.scales + mixing.base).amax(1, keepdim=True)


@dataclass(frozen=True)
class Gather(Rowwise):
    width: int
    normed: bool = True

    def make(self, values: Values) -> Inputs:
        shared = _mixing(values, 1), values.normal(self.width) if self.normed else None
        return Inputs((values.outliers(COPIES * self.width), values.rows(_LOGITS)), shared)

    def launch(self, ops: Ops, shared: tuple[Mixing, Tensor | None], x: Tensor, logits: Tensor) -> Operand:
        logits = ops.add(logits, torch.zeros_like(logits))  # as in a forward, they are made after x
        return kernels_for(ops).gather(x, logits, *shared, EPS)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        (x, logits), (mixing, norm) = inputs.rows, inputs.shared
        sums = reference.gather(x, logits, mixing)
        errors = reference.gather(x.abs(), logits, mixing) * steps(_logit_steps(logits, mixing) + COPIES)
        if norm is not None:
            sums, errors = normed(sums, errors, norm)
        return Expected(sums, bounds.operand(rig, sums.abs() + errors).errors + errors, loose=True)


@dataclass(frozen=True)
class Spread(Rowwise):
    width: int
    rounds: int

    sums = True

    def make(self, values: Values) -> Inputs:
        if values.exact:  # every gain is 1, and the matrix is a quarter throughout
            x, y = (values.integers(2**15, 2**16, values.count, size) for size in (COPIES * self.width, self.width))
            zeros = 0 * values.normal(_LOGITS)
            return Inputs((x, y, values.rows(_LOGITS)), Mixing(zeros, zeros, self.rounds, delta=0.0), exact=True)
        rows = values.outliers(COPIES * self.width), values.rows(self.width), values.rows(_LOGITS)
        return Inputs(rows, _mixing(values, self.rounds))

    def launch(self, ops: Ops, mixing: Mixing, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
        return kernels_for(ops).spread(x, y, logits, mixing)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """Scaling rows and columns does not magnify the ratios between a matrix's errors, so each round's add up."""
        (x, y, logits), mixing = inputs.rows, inputs.shared
        count = 4.0 * CALL if inputs.exact else 4 * (_logit_steps(logits, mixing) + self.rounds * (COPIES + CALL))
        errors = reference.spread(x.abs(), y.abs(), logits, mixing) * count * bounds.STEP + FLUSHED
        return Expected(reference.spread(x, y, logits, mixing), errors, loose=True)

"""The operations from float32 rows to float32 rows."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import CALL, FLUSHED, Expected, steps
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Ops

_SCALE = 0.75


@dataclass(frozen=True)
class AddNorm(Rowwise):
    width: int

    sums = True

    def make(self, values: Values) -> Inputs:
        largest = int((2**24 / self.width) ** 0.5)
        x = values.integers(0, largest, values.count, self.width) if values.exact else values.outliers(self.width)
        residual = values.rows(self.width)
        return Inputs((residual, x), (values.normal(self.width), x.new_full((1,), _SCALE)), values.exact)

    def launch(self, ops: Ops, weights: tuple[Tensor, Tensor], residual: Tensor, x: Tensor) -> Tensor:
        return ops.add_norm(residual, x, weights[0], EPS, weights[1])

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        residual, normed = inputs.rows[0], reference.norm(inputs.rows[1], inputs.shared[0], EPS)
        errors = normed.abs() * steps(bounds.norm_steps(0 if inputs.exact else self.width) + 2.0)
        return Expected((residual + normed) * _SCALE, errors + residual.abs() * steps(2.0) + FLUSHED, loose=True)


@dataclass(frozen=True)
class Add(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        return Inputs((values.outliers(self.width), values.rows(self.width)))

    def launch(self, ops: Ops, shared: None, x: Tensor, y: Tensor) -> Tensor:
        return ops.add(x, y)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        return bounds.exact(inputs.rows[0] + inputs.rows[1])


@dataclass(frozen=True)
class Deflect(Rowwise):
    width: int

    sums = True

    def make(self, values: Values) -> Inputs:
        if values.exact:
            return Inputs((values.integers(0, 64, values.count, self.width),), values.integers(0, 3, self.width), True)
        return Inputs((values.outliers(self.width),), values.normal(self.width) / self.width**0.5)

    def launch(self, ops: Ops, direction: Tensor, x: Tensor) -> Tensor:
        return ops.deflect(x, direction, _SCALE)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        (x,), direction = inputs.rows, inputs.shared
        result, sizes = reference.deflect(x, direction, _SCALE), reference.deflect(x.abs(), direction.abs(), -_SCALE)
        return bounds.exact(result) if inputs.exact else Expected(result, sizes * steps(self.width + 3.0), loose=True)


@dataclass(frozen=True)
class SoftCap(Rowwise):
    width: int
    cap: float

    def make(self, values: Values) -> Inputs:
        return Inputs((self.cap * values.outliers(self.width),))

    def launch(self, ops: Ops, shared: None, x: Tensor) -> Tensor:
        return ops.soft_cap(x, self.cap)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        capped = reference.soft_cap(inputs.rows[0], self.cap)
        return Expected(capped, capped.new_full(capped.shape, cap_error(self.cap)))


def cap_error(cap: float) -> float:
    """A cap is a difference from twice itself, after an exp and a division."""
    return 2 * cap * steps(2.0 * CALL + 4)


_CPU, _GPU = "lanewise.core.kernels.cpu.rowwise", "lanewise.core.kernels.gpu.residuals"

ADD_NORM = Operation(
    "add_norm",
    edges=[AddNorm(1120), AddNorm(37)],
    cpu=[kernel(_CPU, "add_norm", Control(Gate.BOUND, "has no scale", "at, 0.0)) * factor)", "at, 0.0)))"))],
    gpu=[kernel(_GPU, "_add_norm", Control(Gate.BOUND, "has no scale", "normed[index]) * factor", "normed[index])"))],
)

ADD = Operation(
    "add",
    edges=[Add(1120), Add(37)],
    cpu=[kernel(_CPU, "add", Control(Gate.BOUND, "adds the first row", "read(y[row]", "read(y[0]"))],
    gpu=[kernel(_GPU, "_add", Control(Gate.BOUND, "adds the first row", "y + row * y_stride", "y"))],
)

DEFLECT = Operation(
    "deflect",
    edges=[Deflect(1120), Deflect(37)],
    cpu=[kernel(_CPU, "deflect", Control(Gate.BOUND, "has a wrong sign", "-scale * lane", "scale * lane"))],
    gpu=[
        kernel(
            _GPU,
            "_deflect",
            Control(Gate.SUMS, "sums in float16", "tl.sum(products)", "tl.sum(products).to(tl.float16).to(tl.float32)"),
        )
    ],
)

SOFT_CAP = Operation(
    "soft_cap",
    edges=[SoftCap(1120, 30.0), SoftCap(37, 0.5)],
    cpu=[kernel(_CPU, "soft_cap", Control(Gate.BOUND, "has twice the cap", "at, 0.0), cap))", "at, 0.0), 2 * cap))"))],
    gpu=[kernel(_GPU, "_soft_cap", Control(Gate.BOUND, "has twice the cap", "0.0), cap)", "0.0), 2 * cap)"))],
)

"""The operations that make an operand from rows."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import HALF, SCALED_FLOOR, Expected, steps
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Operand, Ops

EPS = 0.25  # large, so that leaving it out shows

_CPU, _GPU = "lanewise.core.kernels.cpu.rowwise", "lanewise.core.kernels.gpu.rows"
_CLAMPS = "lanewise.core.kernels.gpu.clamps"


@dataclass(frozen=True)
class Plain(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        return Inputs((values.outliers(self.width),))

    def launch(self, ops: Ops, shared: None, x: Tensor) -> Operand:
        return ops.operand(x)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        return bounds.operand(rig, inputs.rows[0].double())


@dataclass(frozen=True)
class Norm(Rowwise):
    width: int

    sums = True

    def make(self, values: Values) -> Inputs:
        largest = int((2**24 / self.width) ** 0.5)
        x = values.integers(0, largest, values.count, self.width) if values.exact else values.outliers(self.width)
        return Inputs((x,), values.normal(self.width), values.exact)

    def launch(self, ops: Ops, weight: Tensor, x: Tensor) -> Operand:
        return ops.norm(x, weight, EPS)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        count = bounds.norm_steps(0 if inputs.exact else self.width)
        return bounds.operand(rig, reference.norm(inputs.rows[0], inputs.shared, EPS), count)


@dataclass(frozen=True)
class Swiglu(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        return Inputs((4 * values.rows(self.width), values.outliers(self.width)))

    def launch(self, ops: Ops, shared: None, gate: Tensor, up: Tensor) -> Operand:
        return ops.swiglu(gate, up)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        gate, up = inputs.rows
        return bounds.operand(rig, reference.swiglu(gate, up), bounds.sigmoid_steps(gate) + 1)


@dataclass(frozen=True)
class Geglu(Swiglu):
    def launch(self, ops: Ops, shared: None, gate: Tensor, up: Tensor) -> Operand:
        return ops.geglu(gate, up)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """The sigmoid's argument takes five steps of its own, and is soon so low that the sigmoid is flushed."""
        gate, up = inputs.rows
        count = 6 * bounds.sigmoid_steps(reference.gelu_argument(gate))
        expected = bounds.operand(rig, reference.geglu(gate, up), count)
        return Expected(expected.values, expected.errors + (gate * up).abs().double() * bounds.FLUSHED)


@dataclass(frozen=True)
class ClampedSwiglu(Rowwise):
    width: int
    limit: float

    def make(self, values: Values) -> Inputs:
        return Inputs((self.limit * values.rows(self.width), self.limit * values.outliers(self.width)))

    def launch(self, ops: Ops, shared: None, gate: Tensor, up: Tensor) -> Operand:
        return ops.clamped_swiglu(gate, up, self.limit)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """On a GPU the scale is that of the largest product that the clamp allows."""
        gate, up = inputs.rows
        products, largest = reference.clamped_swiglu(gate, up, self.limit), max(self.limit, 1) ** 2
        errors = products.abs() * steps(bounds.sigmoid_steps(gate) + 1) + largest * bounds.FLUSHED
        if rig.halves:
            errors += (products.abs() + errors) * HALF + largest * SCALED_FLOOR
        return Expected(products, errors)


@dataclass(frozen=True)
class SigmoidGate(Rowwise):
    heads: int
    size: int

    def make(self, values: Values) -> Inputs:
        return Inputs((values.outliers(self.heads * self.size), 4 * values.rows(self.heads, self.size)))

    def launch(self, ops: Ops, shared: None, x: Tensor, gate: Tensor) -> Operand:
        return ops.sigmoid_gate(x, gate)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        x, gate = inputs.rows
        return bounds.operand(rig, reference.sigmoid_gate(x, gate), bounds.sigmoid_steps(gate.flatten(1)) + 1)


_SCALED = "chunks[index] * inverse"
_STORE = "store_operand(values, scales, products"

OPERAND = Operation(
    "operand",
    edges=[Plain(1120), Plain(37)],
    gpu=[
        kernel(
            _GPU,
            "plain",
            Control(Gate.NON_FINITE, "turns NaN into 0", _SCALED, f"tl.where({_SCALED} < 1e9, {_SCALED}, 0.0)"),
        )
    ],
)

NORM = Operation(
    "norm",
    edges=[Norm(1120), Norm(37)],
    cpu=[
        kernel(
            _CPU,
            "norm",
            Control(Gate.MEMORY, "writes past its row", "eps, out[row])", "eps, out[row]); out[row, len(weight)] = 1"),
        )
    ],
    gpu=[
        kernel(
            _GPU,
            "norm",
            Control(Gate.BOUND, "leaves out eps", "WIDTH + eps", "WIDTH"),
            Control(Gate.SUMS, "sums in float16", "tl.sum(squares)", "tl.sum(squares.to(tl.float16)).to(tl.float32)"),
        )
    ],
)

SWIGLU = Operation(
    "swiglu",
    edges=[Swiglu(1120), Swiglu(37)],
    cpu=[
        kernel(
            _CPU,
            "swiglu",
            Control(Gate.MEMORY, "works in place", "up[row], start, 0.0))", "up[row], start, 0.0)); up[row, 0] = 0"),
        )
    ],
    gpu=[kernel(_GPU, "swiglu", Control(Gate.MEMORY, "works in place", _STORE, f"tl.store(up, 0.0); {_STORE}"))],
)

GEGLU = Operation(
    "geglu",
    edges=[Geglu(1120), Geglu(37)],
    cpu=[kernel(_CPU, "geglu", Control(Gate.BOUND, "uses SiLU", "gelu(read(", "silu(read("))],
    gpu=[kernel(_GPU, "geglu", Control(Gate.BOUND, "uses SiLU", "gelu(gates[", "silu(gates["))],
)

CLAMPED_SWIGLU = Operation(
    "clamped_swiglu",
    edges=[ClampedSwiglu(1120, 2.0), ClampedSwiglu(37, 0.125)],
    cpu=[kernel(_CPU, "clamped_swiglu", Control(Gate.BOUND, "clips one side", "-at_most(-at", "at_most(at"))],
    gpu=[
        kernel(
            _CLAMPS,
            "_clamped_swiglu",
            Control(Gate.NON_FINITE, "clamps a NaN", "x > limit, limit, x", "x < limit, x, limit"),
        )
    ],
)

SIGMOID_GATE = Operation(
    "sigmoid_gate",
    edges=[SigmoidGate(23, 48)],
    cpu=[kernel(_CPU, "sigmoid_gate", Control(Gate.BOUND, "uses SiLU", "* sigmoid(load(", "* silu(load("))],
    gpu=[kernel(_GPU, "sigmoid_gate", Control(Gate.BOUND, "uses SiLU", "* sigmoid(tl.load(", "* silu(tl.load("))],
)

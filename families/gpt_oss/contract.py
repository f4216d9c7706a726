"""This family's own kernel, and the shapes that it serves: those of gpt-oss-20b, and the router of the 120b."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Contract, Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared import AttendVariant, Route, decoder, mixture
from lanewise.core.contract.shared.experts import BiasedCombine
from lanewise.core.contract.shared.residuals import Add
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.weights.formats import MXFP4, Q8_0
from lanewise.families.gpt_oss.kernels import Glu, biased_glu

_EXPERTS, _GLU = 5, Glu()


@dataclass(frozen=True)
class BiasedGlu(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        x, experts = 4 * values.outliers(2 * self.width), values.integers(0, _EXPERTS, values.count).int()
        return Inputs((x, experts), values.normal(_EXPERTS, 2 * self.width))

    def launch(self, ops: Ops, biases: Tensor, x: Tensor, experts: Tensor) -> Operand:
        return biased_glu(ops, x, biases, experts, _GLU)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        """The reference, from sums that are rounded as the kernels round them."""
        x, experts = inputs.rows
        gate, up = (x + inputs.shared[experts]).double().chunk(2, 1)
        gate, up = gate.clamp(max=_GLU.limit), up.clamp(-_GLU.limit, _GLU.limit)
        count = 3 * bounds.sigmoid_steps(_GLU.alpha * gate)
        return bounds.operand(rig, gate * (_GLU.alpha * gate).sigmoid() * (up + 1), count)


_CPU, _GPU = "lanewise.families.gpt_oss.kernels.cpu", "lanewise.families.gpt_oss.kernels.gpu"

BIASED_GLU = Operation(
    "biased_glu",
    edges=[BiasedGlu(1120), BiasedGlu(37)],
    cpu=[kernel(_CPU, "_biased_glu", Control(Gate.BOUND, "has one bias for all", "max(experts[pair], 0)", "0"))],
    gpu=[kernel(_GPU, "_biased_glu", Control(Gate.BOUND, "leaves out the 1", "(up + 1)", "up"))],
)

_ATTENTION = AttendVariant(64, 8, 64, sinks=True)

CONTRACT = Contract(
    operations=[BIASED_GLU],
    served=[
        *decoder(vocab=201_088, width=2880, ffn_width=2880, attention=_ATTENTION, formats=[Q8_0]),
        *mixture(Route(32, 4), width=2880, ffn_width=2880, formats=[MXFP4]),
        AttendVariant(64, 8, 64, window=128, sinks=True),
        Add(2880),
        BiasedGlu(2880),
        BiasedCombine(2880, 4),
        Route(128, 4),
    ],
)

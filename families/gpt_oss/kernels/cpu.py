"""This family's kernel on the CPU. A task is one pair and reads no other, so its bits cannot depend on them."""

from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.arrays import Array, span
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import at_most, read, sigmoid, write
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES
from lanewise.core.kernels.ops import Operand
from lanewise.families.gpt_oss.kernels import Glu


def biased_glu(ops: CpuOps, gate_up: Tensor, biases: Tensor, experts: Tensor, glu: Glu) -> Operand:
    out = ops.empty(len(gate_up), gate_up.shape[1] // 2)
    ops.launch(Launch(_biased_glu(gate_up, biases, experts, glu.alpha, glu.limit, out), len(out)))
    return Operand(out)


@Kernel
def _biased_glu(pair: int, x: Array, biases: Array, experts: Array, alpha: float, limit: float, out: Array) -> None:
    width, bias = out.shape[1], biases[max(experts[pair], 0)]
    ups, up_biases = span(x[pair], width, width), span(bias, width, width)
    for at in range(0, width, LANES):
        gate = at_most(read(x[pair], at, 0.0) + read(bias, at, 0.0), limit)
        up = -at_most(-at_most(read(ups, at, 0.0) + read(up_biases, at, 0.0), limit), limit)
        write(out[pair], at, gate * sigmoid(gate * alpha) * (up + 1.0))

"""The experts' activation, on both back ends."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.ops import Operand, Ops


@dataclass(frozen=True)
class Glu:
    """With g = min(gate, limit), it is g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1). A NaN stays one."""

    alpha: float = 1.702
    limit: float = 7.0


def biased_glu(ops: Ops, gate_up: Tensor, biases: Tensor, experts: Tensor, glu: Glu) -> Operand:
    """The activation of each pair's gates and ups [pairs, 2 * width], once they have gained its expert's biases.

    `biases` is contiguous [experts, 2 * width], and `experts` int32 [pairs], with -1 for padding.
    """
    result: Operand = ops.own_kernels(__name__).biased_glu(ops, gate_up, biases, experts, glu)
    return result

"""Gated DeltaNet and the gates, on both back ends."""

from lanewise.core.kernels.ops import Ops
from lanewise.families.qwen35.kernels.interface import Kernels


def kernels_for(ops: Ops) -> Kernels:
    kernels: Kernels = ops.own_kernels(__name__).KERNELS(ops)
    return kernels

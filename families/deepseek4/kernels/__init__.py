"""Residual lanes and compressed attention, on both back ends."""

from lanewise.core.kernels.ops import Ops
from lanewise.families.deepseek4.kernels.interface import Kernels


def kernels_for(ops: Ops) -> Kernels:
    """Imports only the back end in use: Numba and Triton are both slow to import."""
    if ops.kind == "cpu":
        from lanewise.families.deepseek4.kernels.cpu import CpuKernels

        return CpuKernels(ops)
    from lanewise.families.deepseek4.kernels.gpu import GpuKernels

    return GpuKernels(ops)

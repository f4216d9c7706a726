"""The softplus gate, and the norms of the drafter's context, on both back ends."""

from lanewise.core.kernels.ops import Ops
from lanewise.families.laguna.kernels.interface import Kernels


def kernels_for(ops: Ops) -> Kernels:
    """Imports only the back end in use: Numba and Triton are both slow to import."""
    if ops.kind == "cpu":
        from lanewise.families.laguna.kernels.cpu import CpuKernels

        return CpuKernels(ops)
    from lanewise.families.laguna.kernels.gpu import GpuKernels

    return GpuKernels(ops)

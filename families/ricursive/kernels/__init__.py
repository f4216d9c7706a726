"""The value residual and the norms on a sublayer's output, on both back ends."""

from lanewise.core.kernels.ops import Ops
from lanewise.families.ricursive.kernels.interface import Kernels


def kernels_for(ops: Ops) -> Kernels:
    """Imports only the back end in use: Numba and Triton are both slow to import."""
    if ops.kind == "cpu":
        from lanewise.families.ricursive.kernels.cpu import CpuKernels

        return CpuKernels(ops)
    from lanewise.families.ricursive.kernels.gpu import GpuKernels

    return GpuKernels(ops)

"""The GPU back end: Triton kernels, replayed as CUDA graphs."""

from lanewise.core.kernels.gpu.backend import GpuOps

__all__ = ["GpuOps"]

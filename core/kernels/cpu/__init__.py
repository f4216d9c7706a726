"""The CPU back end: Numba kernels on explicit vectors, shared among a team of threads."""

from lanewise.core.kernels.cpu.ops import CpuOps

__all__ = ["CpuOps"]

"""Picks the back end for a device."""

import importlib.util
import re

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Ops


def ops_for(device: str, flag: str = "--device") -> Ops:
    """Imports only the back end in use: Numba and Triton are both slow to import."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    index = int(device.partition(":")[2] or 0)
    if device != "cpu":
        if (obstacle := _obstacle(index)) is None:
            from lanewise.core.kernels.gpu import GpuOps

            torch.cuda.set_device(index)
            return GpuOps(torch.device("cuda", index))
        if device != "auto":
            raise SetupError(f"{flag} {device} cannot be used: {obstacle}")
    from lanewise.core.kernels.cpu import CpuOps

    return CpuOps()


def _obstacle(index: int) -> str | None:
    if index >= (count := torch.cuda.device_count()):
        return f"torch {torch.__version__} sees {count} GPUs"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if (capability := torch.cuda.get_device_capability(index)) < (8, 0):
        return f"its compute capability is {capability[0]}.{capability[1]}, and the kernels need 8.0"
    return None

"""Picks the back end for a device, or says what keeps the device from being used."""

import logging
import pkgutil
import platform
import re
from functools import cache

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.obstacles import gpu_obstacle
from lanewise.core.kernels.ops import Ops

_BACKENDS = {"cpu": "lanewise.core.kernels.cpu:CpuOps", "cuda": "lanewise.core.kernels.gpu:GpuOps"}

logger = logging.getLogger(__name__)


def ops_for(device: str, flag: str = "--device") -> Ops:
    """Imports only the back end in use: Numba and Triton are both slow to import."""
    chosen = usable_device(device, flag)
    backend: type[Ops] = pkgutil.resolve_name(_BACKENDS[chosen.type])
    return backend.on(chosen)


def usable_device(device: str, flag: str) -> torch.device:
    """The device that a name stands for, once it is known to work. Nothing is allocated on it."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if device != "cpu":
        index = int(device.partition(":")[2] or 0)
        if (obstacle := gpu_obstacle(index)) is None:
            return torch.device("cuda", index)
        if device != "auto":
            raise SetupError(f"{flag} {device} cannot be used: {obstacle.text}")
        if obstacle.auto == "refuses":
            raise SetupError(f"the GPU cannot be used: {obstacle.text}, or pass --device cpu")
        if obstacle.auto == "warns":
            _warn_once(f"running on the CPU, since {obstacle.text}, or pass --device cpu")
    _check_processor()
    return torch.device("cpu")


@cache
def _warn_once(line: str) -> None:
    logger.warning("Warning: %s", line)


def _check_processor() -> None:
    """Without F16C, LLVM ends the process at the first kernel that reads a float16."""
    from lanewise.core.kernels.cpu.host import has_feature

    if platform.machine().lower() in ("x86_64", "amd64") and not has_feature("f16c"):
        raise SetupError(
            "this processor lacks F16C, which the CPU kernels need; in a virtual machine, set the CPU type to host "
            "or x86-64-v3; otherwise unset NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, or use a GPU or a newer processor"
        )

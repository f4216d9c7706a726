"""Finds out what keeps a GPU from being used, and what the user can do about it."""

import importlib.util
import os
import shutil
import sysconfig
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

_ROOT = Path("/")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_GPU_CLASSES = ("0x03", "0x12")  # of PCI: displays and accelerators
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_OLD_DRIVER = ("too old", "driver version is insufficient")  # as torch and CUDA put it
_DOCKER_FLAGS = {"NVIDIA": "--gpus all", "AMD": "--device /dev/kfd --device /dev/dri"}


@dataclass(frozen=True)
class Obstacle:
    """`auto` is what --device auto does about it.

    It refuses where the process was given a GPU that could work. It warns where the GPU may not be meant for this: one
    that is too old, that may be a laptop's graphics, or that is only seen on the bus. Without a GPU it goes on.
    """

    text: str  # the cause and the cure
    auto: Literal["refuses", "warns", "goes on"] = "refuses"


def gpu_obstacle(index: int) -> Obstacle | None:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        count = torch.cuda.device_count()
    if index >= count:
        seen = Obstacle(f"torch {torch.__version__} sees {count} GPUs", "goes on")
        if count or any(os.environ.get(mask) in ("", "-1") for mask in _MASKS):
            return seen
        return _old_driver(" ".join(str(each.message) for each in complaints)) or _unseen() or seen
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        return _old_driver(cause) or Obstacle(f"its driver does not start ({cause}); check it with nvidia-smi")
    if major < 8:
        cause = f"the GPU's compute capability is {major}.{minor}, and the kernels need 8.0"
        return Obstacle(f"{cause}; use an Ampere card or a later one", "warns")
    return _missing_tool()


def _old_driver(complaint: str) -> Obstacle | None:
    if not any(words in complaint for words in _OLD_DRIVER):
        return None
    cause = f"the NVIDIA driver is too old for torch {torch.__version__}, which needs CUDA {torch.version.cuda}"
    return Obstacle(f"{cause}; update the driver, or install a torch built for the CUDA version that nvidia-smi shows")


def _unseen() -> Obstacle | None:
    """Why torch sees no GPU, if the machine has one."""
    given = any(_ROOT.glob("dev/nvidia[0-9]*")) or (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    if (vendor := "NVIDIA" if given else _vendor_on_bus()) is None:
        return None
    platform, built = ("CUDA", torch.version.cuda) if vendor == "NVIDIA" else ("ROCm", torch.version.hip)
    if not built:
        text = f"torch {torch.__version__} is not built for this machine's {vendor} GPU; install its {platform} build"
    elif mask := next((mask for mask in _MASKS if mask in os.environ), None):
        text = f"{mask}={os.environ[mask]!r} leaves torch no GPU; correct or unset it"
    else:
        cure = f"install the driver with its libraries, or start the container with {_DOCKER_FLAGS[vendor]}"
        text = f"torch cannot reach this machine's {vendor} GPU; {cure}"
    return Obstacle(text, "refuses" if given else "warns")


def _vendor_on_bus() -> str | None:
    found = set()
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            if (device / "class").read_text().startswith(_GPU_CLASSES):
                found.add((device / "vendor").read_text().strip())
    return next((name for vendor, name in _VENDORS.items() if vendor in found), None)


def _missing_tool() -> Obstacle | None:
    """Triton builds a Python extension in C when it first runs."""
    if importlib.util.find_spec("triton") is None:
        return Obstacle("Triton is not installed; run `pip install triton`, on Linux or in WSL")
    if (named := os.environ.get("CC")) is not None and not shutil.which(named):
        return Obstacle(f"Triton needs a C compiler, and CC={named!r} names none; correct or unset it")
    if not (named or shutil.which("gcc") or shutil.which("clang")):
        return Obstacle("Triton needs a C compiler, and there is none; install gcc (`apt install gcc`)")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return Obstacle(
            f"Triton needs Python's C headers, and they are missing; install them (`apt install {package}`)"
        )
    return None

"""Names this build and the hardware that it runs on."""

import hashlib
import platform
from functools import cache
from pathlib import Path

import torch

from lanewise.core.version import version_of

_ROOT = Path(__file__).resolve().parent.parent  # holds core/ and families/, in a checkout and once installed


def build_name(device: torch.device) -> str:
    compilers = ("triton", "cuda-bindings") if device.type == "cuda" else ("numba",)
    libraries = ", ".join(f"{name} {version_of(name)}" for name in ("torch", *compilers))
    return f"Lanewise {version_of('lanewise')} (source {source_hash(_own_sources())}), {libraries}"


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def hardware_in_use(device: torch.device) -> str:
    """With the threads, which a speed depends on and the bits do not."""
    return hardware_name(device) + ("" if device.type == "cuda" else f", {torch.get_num_threads()} threads")


@cache
def _own_sources() -> tuple[Path, ...]:
    return (*sources_in(_ROOT / "core"), *sources_in(_ROOT / "families"))


def sources_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix in (".py", ".cu", ".cuh"))


@cache
def source_hash(files: tuple[Path, ...]) -> str:
    """Tells builds apart that have the same version. Line endings do not count."""
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:12]

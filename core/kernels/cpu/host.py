"""What this machine offers. It decides how work is cut up, and never a result."""

import os
from functools import cache
from pathlib import Path

import psutil
from llvmlite import binding
from numba import config


@cache
def has_feature(name: str) -> bool:
    features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return f"+{name}" in features.split(",")


def has_wide_registers() -> bool:
    """AVX-512's registers hold 512 floats in all; those of AVX2 and Neon hold 128."""
    return has_feature("avx512f")


def physical_cores() -> int:
    """The cores that this process may run on, counting the hardware threads of each as one."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed]
    try:
        return len({path.read_text() for path in siblings})
    except OSError:
        return len(allowed)

"""What this machine offers. It decides how work is cut up, and never a result."""

from functools import cache

from llvmlite import binding
from numba import config


@cache
def has_feature(name: str) -> bool:
    features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return f"+{name}" in features.split(",")


def has_wide_registers() -> bool:
    """AVX-512's registers hold 512 floats in all; those of AVX2 and Neon hold 128."""
    return has_feature("avx512f")

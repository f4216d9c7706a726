"""Runs a lanewise command on a Hopper card, with the PTX and the tiles of an older NVIDIA chip.

    python benchmarks/as_chip.py 86 verify --synthetic qwen35-0.8b

That tries the older chip's instructions and layouts. The machine code, the tensor cores and the speed are Hopper's.
"""

import os
import sys
import tempfile
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from lanewise.commands import main
from lanewise.core.contract.rigs import shared_bytes
from lanewise.core.kernels.gpu import backend
from lanewise.core.kernels.gpu.launch import Chip

HOPPER = 90


def run_as(capability: int) -> None:
    real_chip, assemble = backend._chip_of, CUDABackend.make_cubin

    def older_chip(device: Any) -> Chip:
        return replace(real_chip(device), ptx=capability, shared_bytes=shared_bytes(f"sm_{capability}"))

    def for_hopper(compiler: Any, ptx: str, metadata: Any, options: Any, _: int) -> Any:
        return assemble(compiler, ptx, metadata, options, HOPPER)

    with (
        tempfile.TemporaryDirectory() as folder,  # neither these binaries nor their costs suit a real card
        patch.dict(os.environ, TRITON_CACHE_DIR=folder, LANEWISE_CACHE_DIR=folder),
        patch.object(backend, "_chip_of", older_chip),
        patch.object(CUDABackend, "make_cubin", for_hopper),
        patch.object(triton.runtime.driver.active, "get_current_target", lambda: GPUTarget("cuda", capability, 32)),
    ):
        main()


if __name__ == "__main__":
    run_as(int(sys.argv.pop(1)))

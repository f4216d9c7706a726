"""The GPU back end without its graphs, without its compiler, or without its GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Chip, Kernel
from lanewise.core.kernels.gpu.nvrtc import CudaLaunch
from lanewise.core.kernels.ops import T


class EagerOps(GpuOps):
    """Replays a recording by launching its kernels again."""

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        result = work()
        return result, lambda: _refill(result, work())

    @contextmanager
    def recording_apart(self) -> Iterator[None]:
        yield


def _refill(old: Any, new: Any) -> None:
    if isinstance(old, torch.Tensor):
        old.copy_(new)
    elif isinstance(old, dict):
        for key in old:
            _refill(old[key], new[key])
    elif isinstance(old, list | tuple):
        for pair in zip(old, new, strict=True):
            _refill(*pair)
    elif is_dataclass(old):
        for field in fields(old):
            _refill(getattr(old, field.name), getattr(new, field.name))


@cache
def interpreted_ops() -> GpuOps:
    """TRITON_INTERPRET=1 must have been set before Triton was imported."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        """Triton 3.6 calls `int` on an array of one value, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
    return EagerOps(torch.device("cpu"), Chip(ptx=0, processors=2, shared_bytes=100 << 10))


class OfflineChip(Chip):
    """Compiles each launch for a named chip, and runs none. It is also all that Triton needs of a driver for that."""

    def __init__(self, name: str, shared_bytes: int) -> None:
        super().__init__(int(name[3:]) if name.startswith("sm_") else 0, processors=132, shared_bytes=shared_bytes)
        self.name = name
        self.binaries: list[Any] = []  # one for each launch
        self.cuda_launches: list[CudaLaunch] = []

    def _run(self, kernel: Kernel, grid: tuple[int, ...], args: tuple[object, ...], options: dict[str, Any]) -> None:
        with patch.object(triton.runtime.driver, "_active", self):
            self.binaries.append(kernel.run(*args, grid=grid, warmup=True, **options))

    def _run_cuda(self, launch: CudaLaunch) -> None:
        self.cuda_launches.append(launch)
        if not self.launching:
            super()._run_cuda(launch)

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        if self.ptx:
            return GPUTarget("cuda", self.ptx, 32)
        return GPUTarget("hip", self.name, 64 if self.name.startswith("gfx9") else 32)


class OfflineOps(EagerOps):
    chip: OfflineChip

    def __init__(self, name: str, shared_bytes: int) -> None:
        super().__init__(torch.device("cpu"), OfflineChip(name, shared_bytes))

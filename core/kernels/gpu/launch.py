"""How kernels are declared and launched."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language import constexpr

from lanewise.core.kernels.gpu import nvrtc
from lanewise.core.kernels.gpu.compiling import in_parallel

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor  # a scalar or a block of them, inside a kernel
Kernel: TypeAlias = Any

jit: Callable[[Callable[..., Any]], Kernel] = triton.jit

_PREFERRED_SHARED_MEMORY_CARVEOUT = 9  # in CUDA's CUfunction_attribute


def cdiv(count: int, size: int) -> int:
    """Triton's own takes microseconds, which add up in a prompt's round."""
    return -(-count // size)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare an entry point. It is not compiled again for special values of the integers that are named."""
    return lambda function: triton.jit(function, do_not_specialize=varying)


@dataclass
class Chip:
    """What kernels are compiled for. Calling it launches one, which gets `ptx` as its last argument, PTX."""

    ptx: int  # the compute capability, as in 90; 0 where there is no PTX: on AMD, and in the interpreter
    processors: int
    shared_bytes: int  # the most for one program
    launching: bool = True
    index: int | None = None  # of the GPU that they run on
    launches: int = 0
    _threads: Executor | None = None  # while compiling
    _rehearsed: dict[int, Kernel] = field(default_factory=dict)  # while compiling, by their ids
    _submitted: set[object] = field(default_factory=set)  # the CUDA variants that were given to the threads

    def __call__(
        self, kernel: Kernel, grid: tuple[int, ...], *args: object,
        warps: int, stages: int = 1, registers: int | None = None,
    ) -> None:  # fmt: skip
        """The compiler may not fuse a product into a sum: it could choose differently in two kernels."""
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        if self.ptx:
            options |= {"launch_pdl": self.ptx >= 90} | ({"maxnreg": registers} if registers else {})
        if not self.launching:
            self._rehearsed[id(kernel)] = kernel
        self._run(kernel, grid, (*args, self.ptx), options)
        self.launches += 1

    @property
    def runs_cuda(self) -> bool:
        """Whether it takes the CUDA C++ kernels, in place of Triton's."""
        return self.ptx == 90 and nvrtc.available()

    def cuda(self, launch: nvrtc.CudaLaunch) -> None:
        """Launch a CUDA C++ kernel."""
        self._run_cuda(launch)
        self.launches += 1

    def settled(self, launches: int | None) -> bool:
        """Whether the next kernel may read, before it awaits its inputs, what was written by so many launches."""
        return launches is not None and launches < self.launches

    def _run(self, kernel: Kernel, grid: tuple[int, ...], args: tuple[object, ...], options: dict[str, Any]) -> None:
        self._select()
        binary = kernel.run(*args, grid=grid, warmup=not self.launching, **options)
        if self.launching and self.ptx >= 90:
            _prefer_shared_memory(binary)

    def _run_cuda(self, launch: nvrtc.CudaLaunch) -> None:
        if self._threads:
            if (variant := (launch.kernel, launch.constants)) not in self._submitted:
                self._submitted.add(variant)
                self._threads.submit(nvrtc.compiled, *variant, self.ptx)
        else:
            self._select()
            nvrtc.run(launch, self.ptx, self.index or 0, self.shared_bytes)

    def _select(self) -> None:
        """Kernels are launched on the thread's current device."""
        if self.index is not None and torch.cuda.current_device() != self.index:
            torch.cuda.set_device(self.index)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Launch nothing, and compile on all cores. A kernel that fails here raises when it is really launched."""
        self.launching = False
        try:
            with in_parallel(self._rehearsed.values()) as self._threads:
                yield
        finally:
            self.launching, self._threads = True, None
            self._rehearsed.clear()


@cache
def _prefer_shared_memory(binary: Any) -> None:
    """Kernels share a processor only if they divide its memory alike between shared memory and cache.

    Otherwise a matmul, which starts while a small kernel runs, would crowd onto the processors that are left.
    """
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuFuncSetAttribute(ctypes.c_void_p(binary.function), _PREFERRED_SHARED_MEMORY_CARVEOUT, 100)


@jit
def await_inputs(PTX: constexpr, release: Value = True) -> None:
    """Every kernel calls this before it writes anything, or reads what the kernel before it wrote.

    From Hopper on, the next kernel may then start, unless `release` is false. So its launch is hidden, and when a
    kernel starts, all but the one before it have ended. No round writes its own layout, so that can be read sooner.
    """
    if PTX >= 90:
        tl.extra.cuda.gdc_wait()
        if release:
            tl.extra.cuda.gdc_launch_dependents()

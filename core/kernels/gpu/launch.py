"""How Triton kernels are declared and launched."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language import constexpr

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor  # a scalar or a block of them, inside a kernel
Kernel: TypeAlias = Any

jit: Callable[[Callable[..., Any]], Kernel] = triton.jit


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

    def __call__(
        self, kernel: Kernel, grid: tuple[int, ...], *args: object,
        warps: int, stages: int = 1, registers: int | None = None,
    ) -> None:  # fmt: skip
        """The compiler may not fuse a product into a sum: it could choose differently in two kernels."""
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        if self.ptx:
            options |= {"launch_pdl": self.ptx >= 90} | ({"maxnreg": registers} if registers else {})
        self._run(kernel, grid, (*args, self.ptx), options)

    def _run(self, kernel: Kernel, grid: tuple[int, ...], args: tuple[object, ...], options: dict[str, Any]) -> None:
        if self.index is not None and torch.cuda.current_device() != self.index:
            torch.cuda.set_device(self.index)  # Triton launches on the thread's current device
        kernel.run(*args, grid=grid, warmup=not self.launching, **options)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Launch nothing, and compile on all cores. A kernel that fails here raises when it is really launched."""
        self.launching = False
        try:
            with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
                yield
        finally:
            self.launching = True


@jit
def await_inputs(PTX: constexpr) -> None:
    """Every kernel calls this before it touches anything but weights.

    From Hopper on, a kernel starts while the one before it still runs, which hides the launch.
    """
    if PTX >= 90:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

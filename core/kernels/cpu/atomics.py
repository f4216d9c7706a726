"""What threads need to hand work to each other in native code."""

import ctypes
import platform
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lanewise.core.kernels.cpu.arrays import address
from lanewise.core.kernels.cpu.jit import Emitter, Value, primitive, void


@primitive(lambda array, index: types.int64)
def acquire(emitter: Emitter, array: Value, index: Value) -> Any:
    return emitter.builder.load_atomic(address(emitter, array, index), "acquire", 8)


@primitive(void)
def release(emitter: Emitter, array: Value, index: Value, value: Value) -> None:
    emitter.builder.store_atomic(emitter.cast(value, types.int64), address(emitter, array, index), "release", 8)


@primitive(lambda array, index: types.int64)
def count_down(emitter: Emitter, array: Value, index: Value) -> Any:
    """Subtract one, and return the value from before."""
    return emitter.builder.atomic_rmw("sub", address(emitter, array, index), cgutils.intp_t(1), "acq_rel")


@primitive(void)
def pause(emitter: Emitter) -> None:
    """Tell the core that this thread is spinning."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        emitter.call("llvm.x86.sse2.pause", ir.VoidType())
    elif machine in ("aarch64", "arm64"):
        emitter.call("llvm.aarch64.isb", ir.VoidType(), cgutils.int32_t(15))


@primitive(void)
def call(emitter: Emitter, function: Value, *arguments: Value) -> None:
    """Call the native function at an address, with 64-bit arguments."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * len(arguments))
    pointer = emitter.builder.inttoptr(function.llvm, signature.as_pointer())
    emitter.builder.call(pointer, [emitter.cast(argument, types.int64) for argument in arguments])


def yield_address() -> int:
    """The system's call that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0

"""Compiles Triton kernels on all cores, ahead of their first launch."""

import ast
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITCallable


@contextmanager
def in_parallel(kernels: Iterable[Any]) -> Iterator[Executor]:
    """Within this, Triton compiles on the threads that it yields. `kernels` is read at the end: all that were run.

    A failure leaves no trace, so that variant is compiled again at its launch, and raises there if it must.
    """
    _parse_in_turn()
    try:
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            yield threads
    finally:
        for kernel in kernels:
            _forget_unfinished(kernel)


@cache
def _parse_in_turn() -> None:
    """Put Triton's calls of `ast.parse` under a lock.

    Some releases of Python, such as 3.11.7, count a tree's depth in one variable for all threads. A garbage collection
    can switch threads in the middle of a tree, and the parse then ends in a SystemError.
    """
    parse, lock = JITCallable.parse, threading.RLock()

    def locked(function: Any) -> ast.Module:
        with lock:
            tree: ast.Module = parse(function)
        return tree

    JITCallable.parse = locked


def _forget_unfinished(kernel: Any) -> None:
    """Triton 3.8 caches a variant's future, and leaves it there when it fails."""
    for variants, *_ in getattr(kernel, "device_caches", {}).values():  # the interpreter's kernels have none
        for key in [key for key, variant in variants.items() if not isinstance(variant, CompiledKernel)]:
            del variants[key]

"""Compiles kernels to native functions of one signature, keeps them on disk, and binds them to their arguments.

A kernel is `body(task, *arguments)`. Its arguments are tensors, integers, floats and dataclasses of these, less
any tuples and Nones. They lie in a block of 64-bit words, so that native code can run any kernel without Python.
"""

import ctypes
import hashlib
import inspect
import struct
from array import array
from collections import namedtuple
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba import types
from torch import Tensor

from lanewise.core.kernels import layout
from lanewise.core.kernels.cpu.arrays import ArrayType
from lanewise.core.kernels.cpu.jit import OPTIONS, Emitter, Value, inline, primitive
from lanewise.core.state import cache_types, kinds
from lanewise.core.weights import formats

_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel with its arguments, which it keeps alive."""

    entry: int  # the address of `void (words, task)`
    words: "array[int]"
    arguments: tuple[object, ...]

    @property
    def words_address(self) -> int:
        return self.words.buffer_info()[0]

    def run(self, task: int = 0) -> None:
        """Run one task on this thread, without the GIL."""
        _NATIVE(self.entry)(self.words_address, task)


class Kernel:
    """Decorates a body. One that is a closure is compiled once for each set of values that it closes over."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, *arguments: object) -> Call:
        words = array("q")
        forms = tuple([_flatten(argument, words) for argument in arguments])
        if forms not in self._compiled:
            self._compiled.setdefault(forms, _compile(self._body, forms))
        return Call(self._compiled[forms].address, words, arguments)


def _flatten(value: object, words: "array[int]") -> Any:
    """Append a value as Numba lays it out, and return all that its type depends on."""
    if isinstance(value, Tensor):
        shape, strides = value.shape, value.stride()
        if strides[-1] != 1 and shape[-1] > 1 and value.numel():
            raise ValueError(f"a tensor with strides {strides} is not dense along its last axis")
        words.extend((value.data_ptr(), *shape, *strides))
        return value.dtype, len(shape)
    if isinstance(value, int):
        words.append(value)
        return "int64"
    if isinstance(value, float):
        words.frombytes(struct.pack("d", value))
        return "float64"
    members = [(name, member) for name, member in vars(value).items() if not isinstance(member, tuple | None)]
    return type(value), tuple([(name, _flatten(member, words)) for name, member in members])


@cache
def _numba_type(form: Any) -> Any:
    if isinstance(form, str):
        return getattr(types, form)
    kind, detail = form
    if isinstance(detail, int):
        return ArrayType(getattr(types, str(kind).removeprefix("torch.")), detail)
    mirror: Any = namedtuple(kind.__name__, [name for name, _ in detail])  # type: ignore[misc]
    return types.NamedTuple([_numba_type(member) for _, member in detail], mirror)


def _entry(words: Any, task: int) -> None:
    """Copied for each kernel, with globals of its own: Numba cannot cache a closure over compiled functions."""
    body(task, *unpack(words))  # type: ignore[name-defined]  # noqa: F821


def _compile(body: Callable[..., None], forms: tuple[Hashable, ...]) -> Any:
    @primitive(lambda words: types.Tuple([_numba_type(form) for form in forms]))
    def unpack(emitter: Emitter, words: Value) -> Any:
        return emitter.builder.load(emitter.builder.bitcast(words.llvm, emitter.llvm_type(emitter.result).as_pointer()))

    # Numba's cache knows a function by its name and its own file, so the name carries everything else.
    identity = repr((_sources(), _source(inspect.getfile(body)), _describe(body), forms))
    name = f"{body.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    entry = FunctionType(_entry.__code__, {"__name__": __name__, "body": inline(body), "unpack": unpack}, name)
    entry.__qualname__ = name
    signature = types.void(types.voidptr, types.int64)
    try:
        return numba.cfunc(signature, cache=True, **OPTIONS)(entry)
    except (OSError, RuntimeError):  # a full disk, or no folder that Numba may write to; any other cause comes again
        return numba.cfunc(signature, **OPTIONS)(entry)


def _describe(value: Any) -> object:
    """A constant as it is; a function by its name and by what it closes over."""
    if not callable(value):
        return value
    function = getattr(value, "py_func", value)
    closure = [_describe(cell.cell_contents) for cell in function.__closure__ or ()]
    return function.__module__, function.__qualname__, closure


@cache
def _source(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def _sources() -> list[str]:
    """Digests of every file that any kernel may take code or constants from."""
    shared = [inspect.getfile(module) for module in (layout, cache_types, kinds, formats)]
    return [_source(path) for path in (*sorted(Path(__file__).parent.rglob("*.py")), *shared)]

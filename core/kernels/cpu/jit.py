"""The two ways to write a part of a kernel: in Python that Numba compiles, or as a primitive in LLVM's own terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

F = TypeVar("F", bound=Callable[..., Any])

# Kernels neither allocate nor raise. Without fastmath, LLVM reorders no sum and fuses no product.
OPTIONS = {"error_model": "numpy", "_nrt": False}


def inline(function: F) -> F:
    """Compile a function into each kernel that calls it."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))


class Value(NamedTuple):
    type: Any  # Numba's
    llvm: Any


@dataclass(frozen=True)
class Emitter:
    """Where a primitive writes its instructions."""

    context: Any
    builder: Any
    result: Any  # the type that it must return

    def llvm_type(self, numba_type: Any) -> Any:
        return self.context.get_value_type(numba_type)

    def cast(self, value: Value, to: Any) -> Any:
        return self.context.cast(self.builder, value.llvm, value.type, to)

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


def primitive(
    typer: Callable[..., Any], implements: Callable[..., Any] | None = None, on: tuple[Any, ...] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(emitter, *values)` into a function that kernels call with the values alone.

    `typer` maps the types of the arguments to that of the result. To give an operator or a builtin a meaning for new
    types, name it in `implements`, and the classes of its leading arguments in `on`.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        function = implements or emit

        def generic(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
            return typer(*arguments)(*arguments) if all(map(isinstance, arguments, on)) else None

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = emit(Emitter(context, builder, signature.return_type), *map(Value, signature.args, arguments))
            return context.get_dummy_value() if signature.return_type == types.void else result

        members = {"key": function, "generic": generic, "prefer_literal": True}
        templates.infer_global(function, types.Function(type(emit.__name__, (templates.AbstractTemplate,), members)))
        extending.lower_builtin(function, *on, types.VarArg(types.Any))(lower)
        return function

    return register


def void(*_: Any) -> Any:
    return types.void


def like_first(first: Any, *_: Any) -> Any:
    return first

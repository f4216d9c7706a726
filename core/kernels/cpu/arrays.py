"""Tensors as kernels see them: dense along the last axis, with no slices, negative indices or bounds checks."""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from lanewise.core.kernels.cpu.jit import Emitter, Value, like_first, primitive, void

Array: TypeAlias = Any  # has `shape`, a length, and items; fewer indices than axes give a view

LINE_BYTES = 64  # in a cache line


class ArrayType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, axes: int) -> None:
        self.dtype, self.axes = dtype, axes
        super().__init__(f"Array({dtype}, {axes})")


def _model(manager: Any, array: ArrayType) -> Any:
    sizes = types.UniTuple(types.int64, array.axes)
    members = [("data", types.CPointer(array.dtype)), ("shape", sizes), ("strides", sizes)]
    return extending.models.StructModel(manager, array, members)


extending.register_model(ArrayType)(_model)
extending.make_attribute_wrapper(ArrayType, "shape", "shape")


def _members(emitter: Emitter, array: Value) -> tuple[Any, list[Any], list[Any]]:
    data, shape, strides = (emitter.builder.extract_value(array.llvm, member) for member in range(3))
    return data, cgutils.unpack_tuple(emitter.builder, shape), cgutils.unpack_tuple(emitter.builder, strides)


def _assemble(emitter: Emitter, data: Any, shape: list[Any], strides: list[Any]) -> Any:
    sizes = [cgutils.pack_array(emitter.builder, values) for values in (shape, strides)]
    return cgutils.make_anonymous_struct(emitter.builder, [data, *sizes])


def address(emitter: Emitter, array: Value, index: Value) -> Any:
    """A pointer to the first item at an index, which is an integer or a tuple of them."""
    builder, indices = emitter.builder, [index]
    if isinstance(index.type, types.BaseTuple):
        indices = list(map(Value, index.type, cgutils.unpack_tuple(builder, index.llvm)))
    pointer, _, strides = _members(emitter, array)
    strides[-1] = cgutils.intp_t(1)
    for position, stride in zip(indices, strides, strict=False):
        pointer = builder.gep(pointer, [builder.mul(emitter.cast(position, types.int64), stride)])
    return pointer


def _item_type(array: ArrayType, index: Any) -> Any:
    axes = array.axes - (len(index) if isinstance(index, types.BaseTuple) else 1)
    return ArrayType(array.dtype, axes) if axes else array.dtype


@primitive(_item_type, operator.getitem, on=(ArrayType,))
def _get(emitter: Emitter, array: Value, index: Value) -> Any:
    pointer = address(emitter, array, index)
    if not isinstance(emitter.result, ArrayType):
        return emitter.builder.load(pointer)
    _, shape, strides = _members(emitter, array)
    return _assemble(emitter, pointer, shape[-emitter.result.axes :], strides[-emitter.result.axes :])


@primitive(void, operator.setitem, on=(ArrayType,))
def _set(emitter: Emitter, array: Value, index: Value, item: Value) -> None:
    emitter.builder.store(emitter.cast(item, array.type.dtype), address(emitter, array, index))


@primitive(lambda array: types.int64, len, on=(ArrayType,))
def _length(emitter: Emitter, array: Value) -> Any:
    return _members(emitter, array)[1][0]


@primitive(lambda array, index, length: ArrayType(array.dtype, 1))
def span(emitter: Emitter, array: Value, index: Value, length: Value) -> Any:
    """A view of `length` items along the last axis, from an index on."""
    return _assemble(emitter, address(emitter, array, index), [emitter.cast(length, types.int64)], [cgutils.intp_t(1)])


@primitive(like_first)
def shifted(emitter: Emitter, array: Value, index: Value) -> Any:
    """A view whose origin is at an index. It keeps the whole array's shape."""
    return emitter.builder.insert_value(array.llvm, address(emitter, array, index), 0)


@primitive(lambda dtype, *shape: ArrayType(dtype.instance_type, len(shape)))
def local(emitter: Emitter, dtype: Value, *sizes: Value) -> Any:
    """Unset room on the thread's stack, of a constant shape."""
    shape = [size.type.literal_value for size in sizes]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    data = cgutils.alloca_once(emitter.builder, emitter.llvm_type(emitter.result.dtype), math.prod(shape))
    data.align = LINE_BYTES
    return _assemble(emitter, data, list(map(cgutils.intp_t, shape)), list(map(cgutils.intp_t, strides)))


@primitive(void)
def prefetch(emitter: Emitter, array: Value, index: Value) -> None:
    """Ask for the cache line at an index, which may lie outside the array."""
    pointer = emitter.builder.bitcast(address(emitter, array, index), cgutils.voidptr_t)
    read, keep, data = map(cgutils.int32_t, (0, 3, 1))
    emitter.call("llvm.prefetch.p0", ir.VoidType(), pointer, read, keep, data)

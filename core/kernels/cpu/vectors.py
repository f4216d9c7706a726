"""Vectors of a constant number of lanes, which LLVM cuts into the host's registers.

Each operation is one IEEE operation in every lane, so its bits are the same for any width, lane and host. A scalar
beside a vector stands for that value in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from lanewise.core.kernels.cpu.arrays import address
from lanewise.core.kernels.cpu.jit import Emitter, Value, like_first, primitive, void

Vector: TypeAlias = Any  # of float32, int32, int16 or truth values

LANES = 16  # of every sum across a row: part of the arithmetic, whatever the host's registers hold


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


def _model(manager: Any, vector: VectorType) -> Any:
    lane = manager.lookup(vector.dtype).get_value_type()
    return extending.models.PrimitiveModel(manager, vector, ir.VectorType(lane, vector.lanes))


extending.register_model(VectorType)(_model)


def _vector_among(*operands: Any) -> Any:
    return next(operand for operand in operands if isinstance(operand, VectorType))


def _of(dtype: Any) -> Callable[..., VectorType]:
    return lambda *operands: VectorType(dtype, _vector_among(*operands).lanes)


def integers(values: Any) -> Any:
    return ir.Constant(ir.VectorType(cgutils.int32_t, len(values)), list(values))


def spread(emitter: Emitter, value: Value, vector: VectorType) -> Any:
    if isinstance(value.type, VectorType):
        return value.llvm
    blank = ir.Constant(emitter.llvm_type(vector), ir.Undefined)
    first = emitter.builder.insert_element(blank, emitter.cast(value, vector.dtype), cgutils.int32_t(0))
    return emitter.builder.shuffle_vector(first, blank, integers([0] * vector.lanes))


def in_pieces(builder: Any, lanes: int, function: Callable[..., Any], *vectors: Any) -> Any:
    """Apply a function to so many lanes of the vectors at a time, and join its results. A shorter vector repeats."""
    count = vectors[0].type.count
    windows = [integers([lane % count for lane in range(first, first + lanes)]) for first in range(0, count, lanes)]
    parts = [function(*(builder.shuffle_vector(vector, vector, window) for vector in vectors)) for window in windows]
    while len(parts) > 1:
        both = integers(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _define(functions: tuple[Any, ...], typer: Callable[..., Any], floats: str, whole: str, *leading: str) -> None:
    def emit(emitter: Emitter, *operands: Value) -> Any:
        vector = _vector_among(*(operand.type for operand in operands))
        instruction = getattr(emitter.builder, floats if vector.dtype == types.float32 else whole)
        return instruction(*leading, *(spread(emitter, operand, vector) for operand in operands))

    for function in functions:
        primitive(typer, function, on=(VectorType,))(emit)
        primitive(typer, function, on=(types.Number, VectorType))(emit)


_define((operator.add, operator.iadd), _vector_among, "fadd", "add")
_define((operator.sub, operator.isub), _vector_among, "fsub", "sub")
_define((operator.mul, operator.imul), _vector_among, "fmul", "mul")
_define((operator.truediv,), _vector_among, "fdiv", "")
_define((operator.and_,), _vector_among, "", "and_")
_define((operator.or_,), _vector_among, "", "or_")
_define((operator.xor,), _vector_among, "", "xor")
_define((operator.lshift,), _vector_among, "", "shl")
_define((operator.rshift,), _vector_among, "", "ashr")
_define((operator.lt,), _of(types.boolean), "fcmp_ordered", "icmp_signed", "<")
_define((operator.gt,), _of(types.boolean), "fcmp_ordered", "icmp_signed", ">")


@primitive(like_first, operator.neg, on=(VectorType,))
def _negate(emitter: Emitter, x: Value) -> Any:
    return emitter.builder.fneg(x.llvm)


@primitive(lambda vector, index: vector.dtype, operator.getitem, on=(VectorType,))
def _lane(emitter: Emitter, vector: Value, index: Value) -> Any:
    return emitter.builder.extract_element(vector.llvm, index.llvm)


@primitive(lambda lanes: VectorType(types.int32, lanes.literal_value))
def zeros(emitter: Emitter, lanes: Value) -> Any:
    return integers([0] * emitter.result.lanes)


@primitive(lambda value, lanes: VectorType(types.float32, lanes.literal_value))
def splat(emitter: Emitter, value: Value, lanes: Value) -> Any:
    return spread(emitter, value, emitter.result)


@primitive(lambda lanes: VectorType(types.int32, lanes.literal_value))
def iota(emitter: Emitter, lanes: Value) -> Any:
    return integers(range(emitter.result.lanes))


@primitive(_vector_among)
def fma(emitter: Emitter, *operands: Value) -> Any:
    """a * b + c, rounded once."""
    a, b, c = (spread(emitter, operand, emitter.result) for operand in operands)
    return emitter.call(f"llvm.fma.v{emitter.result.lanes}f32", a.type, a, b, c)


@primitive(lambda mask, *choices: _vector_among(*choices))
def where(emitter: Emitter, mask: Value, *choices: Value) -> Any:
    return emitter.builder.select(mask.llvm, *(spread(emitter, choice, emitter.result) for choice in choices))


@primitive(_of(types.float32))
def to_float(emitter: Emitter, x: Value) -> Any:
    return emitter.builder.sitofp(x.llvm, emitter.llvm_type(emitter.result))


@primitive(_of(types.int32))
def to_bits(emitter: Emitter, floats: Value) -> Any:
    return emitter.builder.bitcast(floats.llvm, emitter.llvm_type(emitter.result))


@primitive(_of(types.float32))
def from_bits(emitter: Emitter, bits: Value) -> Any:
    return emitter.builder.bitcast(bits.llvm, emitter.llvm_type(emitter.result))


@primitive(_of(types.float32))
def from_half_bits(emitter: Emitter, bits: Value) -> Any:
    builder, lanes = emitter.builder, emitter.result.lanes
    narrow = builder.trunc(bits.llvm, ir.VectorType(ir.IntType(16), lanes))
    halves = builder.bitcast(narrow, ir.VectorType(ir.HalfType(), lanes))
    return builder.fpext(halves, emitter.llvm_type(emitter.result))


@primitive(_of(types.int32))
def to_half_bits(emitter: Emitter, floats: Value) -> Any:
    builder, lanes = emitter.builder, emitter.result.lanes
    halves = builder.fptrunc(floats.llvm, ir.VectorType(ir.HalfType(), lanes))
    narrow = builder.bitcast(halves, ir.VectorType(ir.IntType(16), lanes))
    return builder.zext(narrow, emitter.llvm_type(emitter.result))


@primitive(lambda words: VectorType(types.int32, LANES))
def widened(emitter: Emitter, words: Value) -> Any:
    """16-bit words without their signs, repeated until they fill LANES."""
    repeats = integers([lane % words.type.lanes for lane in range(LANES)])
    repeated = emitter.builder.shuffle_vector(words.llvm, words.llvm, repeats)
    return emitter.builder.zext(repeated, emitter.llvm_type(emitter.result))


@primitive(like_first)
def evens(emitter: Emitter, a: Value, b: Value) -> Any:
    """The even lanes of a, then those of b."""
    return emitter.builder.shuffle_vector(a.llvm, b.llvm, integers(range(0, 2 * a.type.lanes, 2)))


@primitive(like_first)
def odds(emitter: Emitter, a: Value, b: Value) -> Any:
    return emitter.builder.shuffle_vector(a.llvm, b.llvm, integers(range(1, 2 * a.type.lanes, 2)))


def _pointer(emitter: Emitter, array: Value, index: Value, vector: Any) -> Any:
    return emitter.builder.bitcast(address(emitter, array, index), emitter.llvm_type(vector).as_pointer())


@primitive(lambda array, index, lanes: VectorType(array.dtype, lanes.literal_value))
def load(emitter: Emitter, array: Value, index: Value, lanes: Value) -> Any:
    return emitter.builder.load(_pointer(emitter, array, index, emitter.result), align=1)


@primitive(void)
def store(emitter: Emitter, array: Value, index: Value, vector: Value) -> None:
    emitter.builder.store(vector.llvm, _pointer(emitter, array, index, vector.type), align=1)

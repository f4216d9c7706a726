"""Constant tables that a vector indexes, each lane by itself. An index outside its table is undefined."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lanewise.core.kernels.cpu.host import has_feature
from lanewise.core.kernels.cpu.jit import Emitter, Value, like_first, primitive
from lanewise.core.kernels.cpu.vectors import Vector, VectorType, in_pieces, integers

_LEVELS = 16


def level_table(levels: Sequence[int]) -> Callable[[Vector], Vector]:
    """16 integers that fit in a byte, read as floats. The table stays in a register."""

    @primitive(lambda codes: VectorType(types.float32, codes.lanes))
    def level(emitter: Emitter, codes: Value) -> Any:
        builder, lanes = emitter.builder, codes.type.lanes
        pick = _permute if has_feature("avx512f") else _shuffle
        picked = in_pieces(builder, _LEVELS, partial(pick, emitter, levels), codes.llvm)
        return builder.shuffle_vector(picked, picked, integers(range(lanes)))

    return level


def word_table(words: Sequence[int]) -> Callable[[Vector], Vector]:
    """Any number of 32-bit words, read from memory."""

    @primitive(like_first)
    def word(emitter: Emitter, indices: Value) -> Any:
        builder, values = emitter.builder, ir.Constant(ir.ArrayType(cgutils.int32_t, len(words)), list(words))
        table = cgutils.global_constant(builder, "words", values)
        return _each(builder, indices.llvm, lambda index: builder.load(builder.gep(table, [index.type(0), index])))

    return word


def _permute(emitter: Emitter, levels: Sequence[int], codes: Any) -> Any:
    table = ir.Constant(ir.VectorType(ir.FloatType(), _LEVELS), list(map(float, levels)))
    return emitter.call("llvm.x86.avx512.permvar.sf.512", table.type, table, codes)


def _shuffle(emitter: Emitter, levels: Sequence[int], codes: Any) -> Any:
    builder, table = emitter.builder, ir.Constant(ir.VectorType(cgutils.int8_t, _LEVELS), list(levels))
    codes = builder.trunc(codes, table.type)
    if has_feature("ssse3"):
        picked = emitter.call("llvm.x86.ssse3.pshuf.b.128", table.type, table, codes)
    else:
        picked = _each(builder, codes, lambda code: builder.extract_element(table, code))
    return builder.sitofp(picked, ir.VectorType(ir.FloatType(), _LEVELS))


def _each(builder: Any, vector: Any, function: Callable[[Any], Any]) -> Any:
    result = ir.Constant(vector.type, ir.Undefined)
    for lane in map(cgutils.int32_t, range(vector.type.count)):
        result = builder.insert_element(result, function(builder.extract_element(vector, lane)), lane)
    return result

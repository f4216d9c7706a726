"""Pairs of 16-bit integers: one pair for each lane of an int32 vector, from two neighbouring columns.

Integer sums are exact, so whichever instruction the host has gives the same result.
"""

import operator
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from lanewise.core.kernels.cpu.arrays import address
from lanewise.core.kernels.cpu.host import has_feature
from lanewise.core.kernels.cpu.jit import Emitter, Value, primitive
from lanewise.core.kernels.cpu.panels import PANEL
from lanewise.core.kernels.cpu.vectors import VectorType, in_pieces, integers, spread

Pairs: TypeAlias = Any  # a vector of int16, twice as long as its lanes

_BYTE, _WORD = ir.IntType(8), ir.IntType(16)
# The widest first: a feature, its lanes, and its instruction that multiplies pairs and adds each.
_DOTS = (("avx512bw", 16, "avx512.pmaddw.d.512"), ("avx2", 8, "avx2.pmadd.wd"), ("sse2", 4, "sse2.pmadd.wd"))


class WordBlockType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"WordBlock({lanes})")


def _model(manager: Any, block: WordBlockType) -> Any:
    return extending.models.PrimitiveModel(manager, block, _WORD.as_pointer())


extending.register_model(WordBlockType)(_model)


@primitive(lambda panel, index, lanes: WordBlockType(lanes.literal_value))
def word_block_at(emitter: Emitter, panel: Value, index: Value, lanes: Value) -> Any:
    """The block of `lanes` rows that starts at the index (word, row) of a panel that is transposed by words."""
    return address(emitter, panel, index)


def _word_of(emitter: Emitter, block: Value, byte: Value, vector: Any) -> Any:
    builder, at = emitter.builder, emitter.cast(byte, types.int64)
    pointer = builder.gep(block.llvm, [builder.mul(builder.lshr(at, at.type(1)), at.type(PANEL))])
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


@primitive(lambda block, index: VectorType(types.int32, block.lanes), operator.getitem, on=(WordBlockType,))
def _byte(emitter: Emitter, block: Value, index: Value) -> Any:
    builder, result = emitter.builder, emitter.llvm_type(emitter.result)
    words = builder.zext(_word_of(emitter, block, index, ir.VectorType(_WORD, result.count)), result)
    odd = builder.and_(emitter.cast(index, types.int32), cgutils.int32_t(1))
    shift = spread(emitter, Value(types.int32, builder.shl(odd, odd.type(3))), emitter.result)
    return builder.and_(builder.lshr(words, shift), integers([255] * result.count))


def _pairs_of(source: Any, *_: Any) -> VectorType:
    return VectorType(types.int16, 2 * source.lanes)


@primitive(_pairs_of)
def pair(emitter: Emitter, block: Value, index: Value) -> Any:
    """The unsigned byte at an even index, and the next.

    They are mingled with zeros. If they were extended, LLVM would decode bytes first and widen each result by itself.
    """
    builder, count = emitter.builder, emitter.result.lanes
    both = _word_of(emitter, block, index, ir.VectorType(_BYTE, count))
    places = integers([place for byte in range(count) for place in (byte, count)])
    return builder.bitcast(builder.shuffle_vector(both, both.type(None), places), emitter.llvm_type(emitter.result))


@primitive(_pairs_of)
def signed_pair(emitter: Emitter, block: Value, index: Value) -> Any:
    both = _word_of(emitter, block, index, ir.VectorType(_BYTE, emitter.result.lanes))
    return emitter.builder.sext(both, emitter.llvm_type(emitter.result))


@primitive(_pairs_of)
def paired(emitter: Emitter, halves: Value) -> Any:
    """The low and the high half of each int32."""
    return emitter.builder.bitcast(halves.llvm, emitter.llvm_type(emitter.result))


@primitive(lambda pairs, both: VectorType(types.int32, pairs.lanes // 2))
def dot(emitter: Emitter, pairs: Value, both: Value) -> Any:
    """Each lane's pair times the two halves of one int32, added up."""
    builder, lanes = emitter.builder, emitter.result.lanes
    weights, result = pairs.llvm, emitter.llvm_type(emitter.result)
    values = builder.bitcast(spread(emitter, both, emitter.result), weights.type)
    for feature, width, name in _DOTS:
        if has_feature(feature) and lanes >= width:
            instruction = partial(emitter.call, f"llvm.x86.{name}", ir.VectorType(cgutils.int32_t, width))
            return in_pieces(builder, 2 * width, instruction, weights, values)

    def products(first: int) -> Any:
        halves = [builder.shuffle_vector(x, x, integers(range(first, 2 * lanes, 2))) for x in (weights, values)]
        return builder.mul(*(builder.sext(half, result) for half in halves))

    return builder.add(products(0), products(1))

"""Safetensors' matrices of integers in words of 32 bits: GPTQ, AWQ, and compressed-tensors' `pack-quantized`.

In all three, a weight is its code less its group's zero point, times its group's scale.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.weights.bits import fields
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.gathered import FLOATS, Parts, Recipe
from lanewise.core.weights.repack import NARROWEST, by_blocks, integer_blocks, integer_format

BITS = (2, 4, 8)
WHOLE_ROW = 2**31  # as the size of a group

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibbles that hold eight outputs, from the low end of their word


@dataclass(frozen=True, order=True)
class Grouping:
    bits: int
    size: int  # the columns that share a scale; a row's last group may have fewer
    symmetric: bool  # every zero point is the middle code


def gptq(parts: Parts, sizes: Collection[int], symmetric: bool, zero_offset: int) -> Recipe:
    """A word holds neighbouring inputs. The width of the zero points gives the bits, which may differ by matrix."""
    words, rows = parts.matrix(parts.name, ["I32"])
    groups, zero_words = parts.matrix(zeros := parts.beside(".qzeros"), ["I32"])
    if (bits := 32 * zero_words / rows) not in BITS:
        raise parts.error(zeros, f"is for codes of {bits:.3g} bits, but only 2, 4 and 8 are supported")
    columns = words * 32 // int(bits)
    grouping = Grouping(int(bits), _size(parts, columns, groups, sizes), symmetric)
    if parts.has(order := parts.beside(".g_idx")):
        parts.require(order, ["I32", "I64"], (columns,))

    def stream() -> Tensor:
        if parts.has(order) and (parts.values(order) != torch.arange(columns) // grouping.size).any():
            raise parts.error(order, "reorders the columns (act-order), which is not supported")
        return _transposed(parts.values(parts.name)).view(torch.uint8)

    def zero_points() -> Tensor:
        return (fields(parts.values(zeros).view(torch.uint8), grouping.bits) + zero_offset & (1 << grouping.bits) - 1).T

    parts.require(scales := parts.beside(".scales"), FLOATS, (groups, rows))
    return _recipe(parts, (rows, columns), grouping, stream, scales, zero_points, transposed=True)


def awq(parts: Parts, sizes: Collection[int]) -> Recipe:
    """A word holds eight outputs, in an order of its own."""
    columns, words = parts.matrix(parts.name, ["I32"])
    groups, _ = parts.matrix(zeros := parts.beside(".qzeros"), ["I32"])
    parts.require(zeros, ["I32"], (groups, words))
    parts.require(scales := parts.beside(".scales"), FLOATS, (groups, 8 * words))

    def by_rows(packed: Tensor) -> Tensor:
        return torch.stack([(packed >> 4 * place).to(torch.uint8) & 15 for place in _AWQ_PLACES], 1).flatten(0, 1)

    def stream() -> Tensor:
        pairs = by_rows(_transposed(parts.values(parts.name))).view(torch.int16)
        return (pairs | pairs >> 4).to(torch.uint8)

    grouping = Grouping(4, _size(parts, columns, groups, sizes), symmetric=False)
    shape = 8 * words, columns
    return _recipe(parts, shape, grouping, stream, scales, lambda: by_rows(parts.values(zeros).T), transposed=True)


def pack_quantized(parts: Parts, groupings: Collection[Grouping]) -> Recipe:
    """A word holds neighbouring inputs. Where several of the config's groupings fit, `weight_shape` decides.

    That reads as zeros before the download, so the matrix may then have any of their shapes.
    """
    rows, words = parts.matrix(parts.name, ["I32"])
    _, groups = parts.matrix(scales := parts.beside(".weight_scale"), FLOATS)
    parts.require(scales, FLOATS, (rows, groups))
    parts.require(stated := parts.beside(".weight_shape"), ["I32", "I64"], (2,))
    if parts.has(order := parts.beside(".weight_g_idx")):
        raise parts.error(order, "reorders the columns (act-order), which is not supported")
    zeros = parts.beside(".weight_zero_point")

    def shape_of(grouping: Grouping) -> tuple[int, int]:
        return rows, words * 32 // grouping.bits

    cut = sorted({replace(own, size=min(own.size, shape_of(own)[1])) for own in groupings})
    if not any(own.symmetric for own in cut) or parts.has(zeros):
        zero_words = parts.matrix(zeros, ["I32"])[0]
        parts.require(zeros, ["I32"], (zero_words, groups))
        cut = [own for own in cut if not own.symmetric and zero_words == -(-rows * own.bits // 32)]
    else:
        cut = [own for own in cut if own.symmetric]
    fitting = [own for own in cut if -(-shape_of(own)[1] // own.size) == groups]
    if len(fitting) > 1:
        fitting = [own for own in fitting if list(shape_of(own)) == parts.values(stated).tolist()] or fitting
    if not fitting or len({own.bits for own in fitting}) < len(fitting):
        raise parts.error(parts.name, "does not fit exactly one of the config_groups, with its scales and zero points")
    grouping, shape = fitting[0], shape_of(fitting[0])

    def stream() -> Tensor:
        if (found := parts.values(stated).tolist()) != list(shape):
            raise parts.error(stated, f"holds {found}, but the matrix is {list(shape)}")
        return parts.values(parts.name).view(torch.uint8)

    def zero_points() -> Tensor:
        if grouping.symmetric:
            return torch.full((rows, groups), 2 ** (grouping.bits - 1), dtype=torch.uint8)
        return fields(_transposed(parts.values(zeros)).view(torch.uint8), grouping.bits).T[:rows]

    recipe = _recipe(parts, shape, grouping, stream, scales, zero_points, transposed=False)
    return replace(recipe, other_shapes=[shape_of(own) for own in fitting[1:]])


def _size(parts: Parts, columns: int, groups: int, sizes: Collection[int]) -> int:
    """The shapes alone would not tell, since the last group may be short."""
    fitting = {min(size, columns) for size in sizes if -(-columns // size) == groups}
    if len(fitting) != 1:
        raise parts.error(parts.name, f"has {groups} groups in {columns} columns, which no single group_size gives")
    return fitting.pop()


def _recipe(
    parts: Parts, shape: tuple[int, int], grouping: Grouping, stream: Callable[[], Tensor], scales: str,
    zero_points: Callable[[], Tensor], transposed: bool,
) -> Recipe:  # fmt: skip
    """`stream` gives each row's codes in order, as bytes, and `zero_points` uint8 [rows, groups]."""
    bits, size, columns = grouping.bits, grouping.size, shape[1]
    if columns % NARROWEST or size % NARROWEST:
        cause = f"has groups of {size} in {columns} columns, but both must be multiples of {NARROWEST}"
        raise parts.error(parts.name, cause)
    form = integer_format(bits, columns, size, grouping.symmetric and parts.source.info(scales).format.name == "F16")

    def blocks() -> Tensor:
        factors, zeros = parts.scales(scales).T if transposed else parts.scales(scales), zero_points()
        if grouping.symmetric and (zeros != 2 ** (bits - 1)).any():
            raise parts.error(parts.name, "has zero points off the middle, though its config says that it is symmetric")
        return integer_blocks(form, bits, stream(), *(by_blocks(own, size, form, columns) for own in (factors, zeros)))

    return Recipe(TensorInfo(form, shape), blocks)


def _transposed(words: Tensor) -> Tensor:
    return words.T.clone(memory_format=torch.contiguous_format)

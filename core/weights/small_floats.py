"""Safetensors' matrices of 8-bit floats, and of 4-bit floats under powers of two."""

from collections.abc import Collection
from math import prod

import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.formats import MXFP4
from lanewise.core.weights.gathered import E8M0, FLOATS, Parts, Recipe
from lanewise.core.weights.repack import NARROWEST, by_blocks, fp8_blocks, fp8_format, mxfp4_blocks

Tile = tuple[int, int]  # the rows and columns that share a scale


def holds_fp8(parts: Parts) -> bool:
    """NVFP4's scales have the same type."""
    return parts.info.format.name == "F8_E4M3" and not parts.name.endswith("_scale")


def fp8(parts: Parts, tiles: Collection[Tile]) -> Recipe:
    """A scale serves the whole matrix, a row, or one of the config's tiles. It multiplies, whatever its name."""
    shape = parts.require(parts.name, ["F8_E4M3"]).shape
    if len(shape) not in (2, 3) or shape[-1] % NARROWEST:
        raise parts.error(parts.name, f"is not a matrix whose rows are a multiple of {NARROWEST} wide")
    names = f"{parts.name}_scale_inv", parts.beside(".scale"), f"{parts.name}_scale"
    name = next(filter(parts.has, names), names[0 if tiles else -1])
    found, (*stack, rows, columns) = parts.require(name, (*FLOATS, E8M0)).shape, shape

    if prod(found) == 1 and all(rows <= height and columns <= width for height, width in tiles if name != names[-1]):
        form = fp8_format(columns, columns)
        ones = torch.ones(1).expand(prod(shape[:-1]), columns // form.block)
        return Recipe(
            TensorInfo(form, shape),
            lambda: fp8_blocks(form, parts.values(parts.name), ones),
            lambda: float(parts.scales(name)),
        )

    height, width = _tile(parts, name, (*found, 1) if found == shape[:-1] else found, tiles)
    form = fp8_format(columns, width)

    def blocks() -> Tensor:
        scales = by_blocks(parts.scales(name).view(*stack, -(-rows // height), -1), width, form, columns)
        return fp8_blocks(form, parts.values(parts.name), scales.repeat_interleave(height, -2)[..., :rows, :])

    return Recipe(TensorInfo(form, shape), blocks)


def mxfp4(parts: Parts, exponents: str) -> Recipe:
    """Two codes in each byte, the first in its low half. The bytes of a block may have an axis of their own."""
    codes, size = parts.require(parts.name, ["I8", "U8"]).shape, MXFP4.block // 2
    groups = parts.require(exponents, [E8M0, "U8"]).shape
    if len(groups) < 2 or codes not in ((*groups, size), (*groups[:-1], groups[-1] * size)):
        raise parts.error(exponents, f"must have a scale for each {MXFP4.block} weights, not the shape {list(groups)}")

    def blocks() -> Tensor:
        parts.scales(exponents)
        return mxfp4_blocks(parts.values(parts.name), parts.values(exponents))

    return Recipe(TensorInfo(MXFP4, (*groups[:-1], groups[-1] * MXFP4.block)), blocks)


def _tile(parts: Parts, name: str, found: Shape, tiles: Collection[Tile]) -> Tile:
    """The only one that gives the scales their shape. Those at the edges are cut short."""
    *stack, rows, columns = parts.info.shape
    cut = {(min(height, rows), min(width, columns)) for height, width in (*tiles, (1, columns))}
    fitting = [tile for tile in cut if found == (*stack, -(-rows // tile[0]), -(-columns // tile[1]))]
    if len(fitting) != 1:
        cause = "several sizes of block fit" if fitting else "no size of block fits"
        raise parts.error(name, f"has the shape {list(found)}, which {cause} in a matrix of {rows} by {columns}")
    if fitting[0][1] % NARROWEST:
        raise parts.error(name, f"has blocks {fitting[0][1]} wide, but only multiples of {NARROWEST} are supported")
    return fitting[0]

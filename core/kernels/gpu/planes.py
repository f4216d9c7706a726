"""The layout that all packed weights share on a GPU.

A matrix is a few planes of 16-bit words. Each is [tiles, steps, TILE, words]: a step is the columns that one dot
takes, so a program reads its weights front to back.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Kernel, Pointer, Value, jit
from lanewise.core.weights.formats import Format, Stored

TILE = constexpr(64)  # rows
STEP = constexpr(128)  # columns; matrices and operands are padded with zeros to a multiple of it


@dataclass(frozen=True)
class Decoder:
    """All that the kernels need to know of a format."""

    planes: Callable[[Stored, float], list[Tensor]]  # each [rows, steps, words], for the weights divided by a scale
    decode: Kernel  # (planes, step of each row's tile, row within the tile) -> float16 [rows, step]
    step: int = STEP.value
    peak: Callable[[Stored], Tensor] | None = None  # values that the scale must bring under 2 ** 15
    unit: float = 1.0  # multiplies the scale, since `decode` gives the weights divided by this
    tables: Callable[[Format, torch.device], list[Tensor]] | None = None  # last planes, the same for all rows


def tiled(plane: Tensor) -> Tensor:
    return torch.unflatten(pad(plane, (0, 0, 0, 0, 0, -len(plane) % TILE.value)), 0, (-1, TILE.value)).transpose(1, 2)


def steps(values: Tensor, count: int) -> Tensor:
    """[rows, n] as [rows, steps, count]."""
    return torch.unflatten(pad(values, (0, -values.shape[1] % count)), 1, (-1, count))


def words(values: Tensor, bits: int, count: int = STEP.value) -> Tensor:
    """The low bits of `count` values a step, packed as `halves.spread` takes them apart."""
    runs = torch.unflatten(steps(values, count).short() & (1 << bits) - 1, 2, (16 // bits, -1))
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=values.device)
    return (runs << shifts[:, None]).sum(2, dtype=torch.int16)


def factored(stored: Stored, at: int, count: int = 1) -> tuple[Stored, Tensor]:
    """Take the float16 factors at a byte offset out of each block of 256 weights.

    Returns the matrix with factors of 1, whose scales are therefore the stored integers, and the factors' plane.
    """
    unit = Stored(stored.format, stored.data.clone())
    factors = unit.blocks[..., at : at + 2 * count]
    plane = pad(factors.clone(memory_format=torch.contiguous_format).view(torch.int16), (0, 2 - count))
    factors[:] = torch.ones(count, dtype=torch.float16, device=factors.device).view(torch.uint8)
    return unit, plane


@jit
def opened(planes: Pointer, TABLES: constexpr) -> Value:
    """The planes as a decoder takes them: the last of its tables, 32 values, is read here once and for all."""
    if TABLES:
        return planes[: len(planes) - 1] + (tl.load(planes[len(planes) - 1] + tl.arange(0, 32)[None, :]),)  # noqa: RUF005
    else:
        return planes


@jit
def load(plane: Pointer, step: Value, row: Value, WORDS: constexpr) -> Value:
    return tl.load(plane + ((step * TILE + row) * WORDS)[:, None] + tl.arange(0, WORDS)[None, :])


@jit
def load_factors(plane: Pointer, step: Value, row: Value) -> Value:
    """Both factors of the block, two steps long, that a step lies in."""
    pair = load(plane.to(tl.pointer_type(tl.int32)), step // 2, row, 1)
    return pair.to(tl.int16).to(tl.float16, bitcast=True), (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True)

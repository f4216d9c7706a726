"""Each weight format on the GPU: how it is laid out, and a decoder that turns a step of it into float16.

A matrix is a few planes of 16-bit words. Each is [tiles, steps, TILE, words]: a step is the columns that one dot
takes, so a program reads its weights front to back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, codes, fma, integers, octets, shifted
from lanewise.core.kernels.gpu.launch import Kernel, Pointer, Value, jit
from lanewise.core.kernels.ops import Packed
from lanewise.core.weights.blocks import decode, unpack
from lanewise.core.weights.formats import BF16, F16, F32, FLOAT_TYPES, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, Stored

TILE = constexpr(64)  # rows
STEP = constexpr(128)  # columns; matrices and operands are padded with zeros to a multiple of it
_SLAB = 1 << 25  # weights that are repacked at a time


@dataclass(frozen=True)
class Decoder:
    planes: Callable[[Stored], list[Tensor]]  # whole rows as [rows, steps, words] for each plane
    decode: Kernel  # (planes, step of each row's tile, row within the tile) -> float16 [rows, step]
    step: int = STEP.value


def pack(stored: Stored) -> Packed:
    """Floats of any type become float16 under one power of two, which keeps BF16 exact over 32 binary orders."""
    rows, slab = stored.rows, max(_SLAB // stored.columns // TILE.value, 1) * TILE.value
    slabs = [stored.take(slice(first, first + slab)) for first in range(0, rows, slab)]
    scale = 1.0
    if stored.format in (F32, BF16):
        peak = max(float(decode(part).nan_to_num(0, 0, 0).abs().max()) for part in slabs)
        scale = 2.0 ** max(math.frexp(peak)[1] - 15, -100)
    planes: list[Tensor] = []
    for index, part in enumerate(slabs):
        if stored.format in (F32, BF16):
            part = Stored(F16, (decode(part) / scale).half().view(torch.uint8))
        tiles = [_tiled(plane) for plane in DECODERS[stored.format].planes(part)]
        planes = planes or [tile.new_empty(-(-rows // TILE.value), *tile.shape[1:]) for tile in tiles]
        for plane, tile in zip(planes, tiles, strict=True):
            plane[index * slab // TILE.value :][: len(tile)] = tile
    return Packed(stored.format, rows, stored.columns, tuple(planes), scale)


def _tiled(plane: Tensor) -> Tensor:
    return torch.unflatten(pad(plane, (0, 0, 0, 0, 0, -len(plane) % TILE.value)), 0, (-1, TILE.value)).transpose(1, 2)


def _steps(values: Tensor, count: int) -> Tensor:
    return torch.unflatten(pad(values, (0, -values.shape[1] % count)), 1, (-1, count))


def _words(values: Tensor, bits: int, count: int = STEP.value) -> Tensor:
    """The low bits of `count` values a step, packed as `spread` takes them apart."""
    runs = torch.unflatten(_steps(values, count).short() & (1 << bits) - 1, 2, (16 // bits, -1))
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=values.device)
    return (runs << shifts[:, None]).sum(2, dtype=torch.int16)


def _blocks(stored: Stored, first: int, last: int) -> Tensor:
    """Bytes `first` to `last` of every block: [rows, blocks, bytes]."""
    return torch.unflatten(stored.data, 1, (-1, stored.format.block_bytes))[..., first:last].contiguous()


@jit
def _load(plane: Pointer, step: Value, row: Value, WORDS: constexpr) -> Value:
    return tl.load(plane + ((step * TILE + row) * WORDS)[:, None] + tl.arange(0, WORDS)[None, :])


@jit
def _block_halves(plane: Pointer, step: Value, row: Value) -> Value:
    """The two float16 that a block of 256 weights, two steps, has for each row."""
    pair = _load(plane.to(tl.pointer_type(tl.int32)), step // 2, row, 1)
    return pair.to(tl.int16).to(tl.float16, bitcast=True), (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True)


def _float_planes(stored: Stored) -> list[Tensor]:
    return [_steps(stored.data.view(FLOAT_TYPES[F16]), STEP.value).flatten(1).unflatten(1, (-1, 64))]


@jit
def _float(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _load(planes[0], step, row, 64)


def _scaled_planes(bits: int) -> Callable[[Stored], list[Tensor]]:
    def planes(stored: Stored) -> list[Tensor]:
        parts = unpack(stored)
        return [_words(parts.codes, bits), _steps(parts.scales.half(), 4)]

    return planes


@jit
def _q8_0(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return octets(_load(planes[0], step, row, 64), 128, PTX) * across(_load(planes[1], step, row, 4), STEP)


@jit
def _q4_0(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return codes(_load(planes[0], step, row, 32), 4, 8, PTX) * across(_load(planes[1], step, row, 4), STEP)


def _k_planes(stored: Stored) -> list[Tensor]:
    """Q4_K and Q5_K: low nibbles; a byte each for a group's scale and minimum; the block's two factors; fifth bits."""
    unit = stored.data.clone().unflatten(1, (-1, stored.format.block_bytes))
    unit[..., :4] = torch.ones(2, dtype=torch.float16, device=unit.device).view(torch.uint8)
    parts = unpack(Stored(stored.format, unit.flatten(1)))  # with factors of 1, the scales are the stored integers
    assert parts.minimums is not None
    groups = _steps(parts.scales.short() | parts.minimums.short() << 8, 4)
    planes = [_words(parts.codes, 4), groups, _blocks(stored, 0, 4).view(torch.int16)]
    return [*planes, _words(parts.codes >> 4, 1)] if stored.format == Q5_K else planes


@jit
def _k_weights(values: Value, planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    groups = _load(planes[1], step, row, 4)
    scale_factor, minimum_factor = _block_halves(planes[2], step, row)
    scales = integers(groups, 8, 0, 0, PTX) * scale_factor
    offsets = integers(shifted(groups, 8, PTX), 8, 0, 0, PTX) * -minimum_factor
    return fma(values, across(scales, STEP), across(offsets, STEP), PTX)


@jit
def _q4_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _k_weights(codes(_load(planes[0], step, row, 32), 4, 0, PTX), planes, step, row, PTX)


@jit
def _q5_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(_load(planes[0], step, row, 32), 4, 0, PTX, _load(planes[3], step, row, 8), 1)
    return _k_weights(values, planes, step, row, PTX)


def _q6_k_planes(stored: Stored) -> list[Tensor]:
    """Low nibbles; high bits; a byte for each group's scale, made unsigned; the block's factor."""
    values = unpack(stored).codes
    groups = _words(_blocks(stored, 192, 208).flatten(1) ^ 0x80, 8, 8)
    return [_words(values, 4), _words(values >> 4, 2), groups, pad(_blocks(stored, 208, 210).view(torch.int16), (0, 1))]


@jit
def _q6_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(_load(planes[0], step, row, 32), 4, 32, PTX, _load(planes[1], step, row, 16), 2)
    factor, _ = _block_halves(planes[3], step, row)
    scales = octets(_load(planes[2], step, row, 4), 128, PTX) * factor
    return values * across(scales, STEP)


_FLOAT = Decoder(_float_planes, _float, 64)
DECODERS = {
    F32: _FLOAT,
    F16: _FLOAT,
    BF16: _FLOAT,
    Q8_0: Decoder(_scaled_planes(8), _q8_0),
    Q4_0: Decoder(_scaled_planes(4), _q4_0),
    Q4_K: Decoder(_k_planes, _q4_k),
    Q5_K: Decoder(_k_planes, _q5_k),
    Q6_K: Decoder(_q6_k_planes, _q6_k),
}

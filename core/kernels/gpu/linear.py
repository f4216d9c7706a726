"""Decoders of the formats whose codes stand for evenly spaced values. A last plane holds the codes' high bits."""

from functools import partial

import torch
import triton.language as tl  # noqa: F401  (the interpreter looks for it beside every kernel)
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu.halves import across, codes, fma, integers, octets, shifted, spread
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.planes import STEP, Decoder, factored, load, load_factors, steps, words
from lanewise.core.weights import formats
from lanewise.core.weights.blocks import Codes, unpack
from lanewise.core.weights.formats import Stored


def _around(parts: Codes, low: int, high: int, *middle: Tensor) -> list[Tensor]:
    return [words(parts.codes, low), *middle, *([words(parts.codes >> low, high)] if high else [])]


def block_planes(low: int, high: int, stored: Stored, scale: float) -> list[Tensor]:
    """Blocks of 32, each with a float16 scale and perhaps an offset."""
    parts = unpack(stored)
    offsets = [] if parts.minimums is None else [-parts.minimums]
    return _around(parts, low, high, *(steps((values / scale).half(), 4) for values in (parts.scales, *offsets)))


@jit
def _q8_0(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return octets(load(planes[0], step, row, 64), 128, PTX) * across(load(planes[1], step, row, 4), STEP)


@jit
def _q4_0(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return codes(load(planes[0], step, row, 32), 4, 8, PTX) * across(load(planes[1], step, row, 4), STEP)


@jit
def _q5_0(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(load(planes[0], step, row, 32), 4, 16, PTX, load(planes[2], step, row, 8), 1)
    return values * across(load(planes[1], step, row, 4), STEP)


@jit
def _offset(values: Value, planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return fma(values, across(load(planes[1], step, row, 4), STEP), across(load(planes[2], step, row, 4), STEP), PTX)


@jit
def _q4_1(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _offset(codes(load(planes[0], step, row, 32), 4, 0, PTX), planes, step, row, PTX)


@jit
def _q5_1(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(load(planes[0], step, row, 32), 4, 0, PTX, load(planes[3], step, row, 8), 1)
    return _offset(values, planes, step, row, PTX)


def _q2_k_planes(stored: Stored, scale: float) -> list[Tensor]:
    """A byte for each group of 16 holds its scale below its minimum. Then the factors."""
    unit, factors = factored(stored, 80, 2)
    parts = unpack(unit)
    assert parts.minimums is not None
    return _around(parts, 2, 0, words(parts.scales.short() | parts.minimums.short() << 4, 8, 8), factors)


def _subnormal_planes(high: int, stored: Stored, scale: float) -> list[Tensor]:
    """A word for each group of 32 holds its scale in 10 bits, and above that its minimum. Then the factors.

    Codes are read as subnormals: times 2 ** -20 in odd groups, and 2 ** -24 in even ones, whose scales make up for it.
    """
    unit, factors = factored(stored, 0, 2)
    parts = unpack(unit)
    assert parts.minimums is not None
    scales = parts.scales.short()
    scales[:, 0::2] *= 16
    factors = (factors.view(torch.float16).float() / scale).half().view(torch.int16)
    return _around(parts, 4, high, words(scales | parts.minimums.short() << 10, 16, 4), factors)


def _subnormal_peak(stored: Stored) -> Tensor:
    """The most that each block's factors can come to."""
    factors = stored.blocks[..., :4].contiguous().view(torch.float16).float()
    return factors * factors.new_tensor([16 * 63, 1])


@jit
def _less_minimums(
    values: Value, scales: Value, minimums: Value, planes: Pointer, step: Value, row: Value, PTX: constexpr
) -> Value:
    scale_factor, minimum_factor = load_factors(planes[2], step, row)
    return fma(values, across(scales * scale_factor, STEP), across(minimums * -minimum_factor, STEP), PTX)


@jit
def _q2_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values, pairs = codes(load(planes[0], step, row, 16), 2, 0, PTX), load(planes[1], step, row, 4)
    pairs = spread(pairs, 8, 0, 16, 0, PTX)
    return _less_minimums(values, integers(pairs, 4, 0, 0, PTX), integers(pairs, 4, 4, 0, PTX), planes, step, row, PTX)


@jit
def _by_groups_of_32(values: Value, planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    pairs = load(planes[1], step, row, 4)
    scales, minimums = integers(pairs, 10, 0, 0, PTX), integers(shifted(pairs, 6, PTX), 6, 4, None, PTX)
    return _less_minimums(values, scales, minimums, planes, step, row, PTX)


@jit
def _q4_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return _by_groups_of_32(codes(load(planes[0], step, row, 32), 4, None, PTX), planes, step, row, PTX)


@jit
def _q5_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(load(planes[0], step, row, 32), 4, None, PTX, load(planes[3], step, row, 8), 1)
    return _by_groups_of_32(values, planes, step, row, PTX)


def _signed_planes(low: int, high: int, at: int, stored: Stored, scale: float) -> list[Tensor]:
    """A byte for each group of 16 holds its scale plus 128. Then the factor."""
    unit, factors = factored(stored, at)
    parts = unpack(unit)
    return _around(parts, low, high, words(parts.scales + 128, 8, 8), factors)


@jit
def _signed_scales(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return across(octets(load(planes[1], step, row, 4), 128, PTX) * load_factors(planes[2], step, row)[0], STEP)


@jit
def _q3_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(load(planes[0], step, row, 16), 2, 4, PTX, load(planes[3], step, row, 8), 1)
    return values * _signed_scales(planes, step, row, PTX)


@jit
def _q6_k(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    values = codes(load(planes[0], step, row, 32), 4, 32, PTX, load(planes[3], step, row, 16), 2)
    return values * _signed_scales(planes, step, row, PTX)


DECODERS = {
    formats.Q8_0: Decoder(partial(block_planes, 8, 0), _q8_0),
    formats.Q4_0: Decoder(partial(block_planes, 4, 0), _q4_0),
    formats.Q4_1: Decoder(partial(block_planes, 4, 0), _q4_1),
    formats.Q5_0: Decoder(partial(block_planes, 4, 1), _q5_0),
    formats.Q5_1: Decoder(partial(block_planes, 4, 1), _q5_1),
    formats.Q2_K: Decoder(_q2_k_planes, _q2_k),
    formats.Q3_K: Decoder(partial(_signed_planes, 2, 1, 108), _q3_k),
    formats.Q4_K: Decoder(partial(_subnormal_planes, 0), _q4_k, peak=_subnormal_peak, unit=2.0**20),
    formats.Q5_K: Decoder(partial(_subnormal_planes, 1), _q5_k, peak=_subnormal_peak, unit=2.0**20),
    formats.Q6_K: Decoder(partial(_signed_planes, 4, 2, 208), _q6_k),
}

"""Formats whose 4-bit codes pick one of 16 levels."""

import math

from lanewise.core.kernels.cpu.decoders.parts import Decoder, block_scale, field, half, nibble
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.lookups import level_table
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_bits, from_half_bits, to_float, where
from lanewise.core.weights.blocks import IQ4_LEVELS, MXFP4_LEVELS
from lanewise.core.weights.formats import IQ4_NL, IQ4_XS, MXFP4, NVFP4, NVFP4_MODELOPT

_iq4_level = level_table(IQ4_LEVELS)
_mxfp4_level = level_table(MXFP4_LEVELS)


@inline
def _iq4_nl(block: Block, group: int, i: int) -> Vector:
    return _iq4_level(nibble(block, 2, group, i))


@inline
def _iq4_xs_scale(block: Block, group: int) -> Vector:
    scale = field(block, 4, 4, group >> 1) | field(block, 2, 2, group >> 1) << 4
    return to_float(scale - 32) * half(block, 0)


@inline
def _iq4_xs(block: Block, group: int, i: int) -> Vector:
    return _iq4_level(nibble(block, 8, group, i))


@inline
def _mxfp4_scale(block: Block, group: int) -> Vector:
    """2 ** (byte - 128), built from its bits: the two smallest are subnormal."""
    exponent = block[0]
    return from_bits(where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))


@inline
def _mxfp4(block: Block, group: int, i: int) -> Vector:
    return _mxfp4_level(nibble(block, 1, group, i))


@inline
def _half_e4m3(byte: Vector) -> Vector:
    """Half the magnitude of an 8-bit float, since the levels are doubled. Its bits make a float16 of 2 ** -8 of it."""
    return from_half_bits((byte & 0x7F) << 7) * 128.0


@inline
def _nvfp4_scale(block: Block, group: int) -> Vector:
    return where(block[group] ^ 0x7F > 0, _half_e4m3(block[group]), 0.0)


@inline
def _nvfp4(block: Block, group: int, i: int) -> Vector:
    return _mxfp4_level(field(block, 4 + 8 * group + (i & 7), 4, i >> 3))


@inline
def _modelopt_scale(block: Block, group: int) -> Vector:
    size = where(block[0] & 0x7F < 0x7F, _half_e4m3(block[0]), math.nan)
    return where(block[0] > 0x7F, -size, size)


@inline
def _modelopt(block: Block, group: int, i: int) -> Vector:
    return _mxfp4_level(field(block, 1, 4, i))


DECODERS = {
    IQ4_NL: Decoder(16, block_scale, _iq4_nl),
    IQ4_XS: Decoder(16, _iq4_xs_scale, _iq4_xs),
    MXFP4: Decoder(16, _mxfp4_scale, _mxfp4),
    NVFP4: Decoder(16, _nvfp4_scale, _nvfp4),
    NVFP4_MODELOPT: Decoder(16, _modelopt_scale, _modelopt),
}

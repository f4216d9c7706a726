"""Formats that hold each weight as a float."""

from lanewise.core.kernels.cpu.decoders.parts import Decoder, single_scale
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_bits, from_half_bits
from lanewise.core.weights.formats import BF16, F16, F32, FP8_32, FP8_128


@inline
def _unscaled(block: Block, group: int) -> Vector:
    return 1.0


@inline
def _f32(block: Block, group: int, i: int) -> Vector:
    return from_bits(block[0])


@inline
def _f16(block: Block, group: int, i: int) -> Vector:
    return from_half_bits(block[0])


@inline
def _bf16(block: Block, group: int, i: int) -> Vector:
    return from_bits(block[0] << 16)


@inline
def _fp8(block: Block, group: int, i: int) -> Vector:
    """Its bits make a float16 of 2 ** -8 of it. One more than the largest magnitude carries, and so makes a NaN."""
    byte = block[4 + 16 * group + i]
    size = (byte & 0x7F) << 7
    return from_half_bits(size | size + 0x80 & 0x4000 | byte >> 7 << 15) * 256.0


DECODERS = {
    F32: Decoder(1, _unscaled, _f32),
    F16: Decoder(1, _unscaled, _f16),
    BF16: Decoder(1, _unscaled, _bf16),
    FP8_32: Decoder(16, single_scale, _fp8),
    FP8_128: Decoder(16, single_scale, _fp8),
}

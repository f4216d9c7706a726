"""Formats that hold each weight as a float."""

from lanewise.core.kernels.cpu.decoders.parts import Decoder
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_bits, from_half_bits
from lanewise.core.weights.formats import BF16, F16, F32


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


DECODERS = {F32: Decoder(1, _unscaled, _f32), F16: Decoder(1, _unscaled, _f16), BF16: Decoder(1, _unscaled, _bf16)}

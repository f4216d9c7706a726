"""The ROCmFP formats: codes first, then one scale byte or two."""

from collections.abc import Callable

from lanewise.core.kernels.cpu.decoders.parts import Decoder, field, nibble, word
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.lookups import level_table
from lanewise.core.kernels.cpu.panels import Block
from lanewise.core.kernels.cpu.vectors import Vector, from_half_bits, to_float, where
from lanewise.core.weights import formats
from lanewise.core.weights.rocmfp import FP3_LEVELS, FP4_LEVELS, LARGEST_SCALE

_fp4_level = level_table(FP4_LEVELS)
_fp3_level = level_table(FP3_LEVELS)


def _decoder(code: Callable[[Block, int, int], Vector], at: int, scales: int) -> Decoder:
    @inline
    def scale(block: Block, group: int) -> Vector:
        """A scale byte is the middle of a float16 that is 128 times too small."""
        byte = block[at + group * (scales - 1)]
        return where(byte > LARGEST_SCALE, 0.0, from_half_bits(byte << 7) * 128.0)

    return Decoder(16, scale, code)


@inline
def _streamed(block: Block, bits: int, index: int) -> Vector:
    """A code may straddle two bytes. A scale byte follows the last."""
    return word(block, bits * index >> 3) >> (bits * index & 7) & (1 << bits) - 1


@inline
def _fp2(block: Block, group: int, i: int) -> Vector:
    return to_float(field(block, 0, 2, 16 * group + i) - 1)


@inline
def _fp3(block: Block, group: int, i: int) -> Vector:
    return _fp3_level(_streamed(block, 3, 16 * group + i))


@inline
def _fp4(block: Block, group: int, i: int) -> Vector:
    return _fp4_level(nibble(block, 0, group, i))


@inline
def _fp6(block: Block, group: int, i: int) -> Vector:
    code = _streamed(block, 6, 16 * group + i)
    return to_float(where(code > 31, 32 - code, code))


@inline
def _fp8(block: Block, group: int, i: int) -> Vector:
    return to_float((block[16 * group + i] ^ 128) - 128)


DECODERS = {
    formats.ROCMFP2: _decoder(_fp2, at=8, scales=2),
    formats.ROCMFP3: _decoder(_fp3, at=12, scales=2),
    formats.ROCMFP4: _decoder(_fp4, at=16, scales=2),
    formats.ROCMFP4_FAST: _decoder(_fp4, at=16, scales=1),
    formats.ROCMFP6: _decoder(_fp6, at=24, scales=2),
    formats.ROCMFP8: _decoder(_fp8, at=32, scales=1),
}

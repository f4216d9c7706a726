"""How a head's values lie in a cache entry: as they are, or rounded as they were in training, and packed."""

import struct
from dataclasses import dataclass

import torch

_ALIGNMENT = 16  # bytes, of every entry


@dataclass(frozen=True)
class Rounding:
    """Small floats, to the nearest with ties to even. Each group has the least power of two that lets its peak fit."""

    mantissa: int  # bits
    least_exponent: int  # of a normal value
    largest: float
    least_peak: float
    group: int
    hadamard: bool  # the values go through that transform first, and stay so: it keeps their dot products

    @property
    def largest_bits(self) -> int:
        return int.from_bytes(struct.pack("<f", self.largest), "little")

    @property
    def least_peak_bits(self) -> int:
        return int.from_bytes(struct.pack("<f", self.least_peak), "little")


ROUNDINGS = {  # by the bits of a code
    8: Rounding(mantissa=3, least_exponent=-6, largest=448, least_peak=1e-4, group=64, hadamard=False),
    4: Rounding(mantissa=1, least_exponent=0, largest=6, least_peak=6 * 2.0**-126, group=32, hadamard=True),
}


@dataclass(frozen=True)
class Codec:
    """An entry holds the values that are not rounded, in the cache type; then the codes; then each group's exponent.

    The exponent's byte is a float32's, and 255 in a group that is not finite. Of two codes in a byte, the first is low.
    """

    size: int  # a power of two, from 64 to 512
    rounded: int = 0  # the first values; whole groups, and all of them after a Hadamard transform
    bits: int = 0

    def width(self, cache_type: torch.dtype) -> int:
        """Of an entry, in units of the cache type."""
        packed = self.rounded * self.bits // 8 + self.rounded // ROUNDINGS[self.bits].group if self.bits else 0
        return self.size - self.rounded + -(-packed // _ALIGNMENT) * _ALIGNMENT // cache_type.itemsize

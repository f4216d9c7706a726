"""The types that keys and values can be kept in, and where their parts lie in an entry. Both back ends share this.

A value becomes a code of `low + high` bits. An entry is 16-bit words, in planes: the keys' low bits, the values' low
bits, and then each side's high bits and scales. A plane runs through the heads a block at a time. In a plane of b bits,
a block has 2b words, and value i is field i // 2b of word i % 2b. So one 32-bit read finds neighbours in its halves.
"""

import math
from dataclasses import dataclass
from functools import cache

BLOCK = 32  # values
CENTROIDS = (0.021460, 0.065717, 0.117832, 0.190685)  # the sizes in a rotated unit vector of LONGEST_GROUP values
LONGEST_GROUP = 128
SIGNS = (0x49F250A9A4C63BBB42F85949E46A0359, 0xBEA56562B7A5357A3F628FDC16ACEE90)  # before and after the Hadamard
LARGEST_HALF = 65504.0

_ALIGNMENT = 8  # words, of an entry and of its low planes: the most that a GPU loads at once


@dataclass(frozen=True)
class CacheType:
    """With 16 low bits, a code is a float. Otherwise it counts a float16 scale from its middle, unless noted."""

    low: int
    high: int = 0
    half: bool = False  # a float16, rather than the leading bits of a float32
    offset: bool = False  # counts from a float16 minimum, which follows the scale
    rotated: bool = False  # the low bits pick a centroid, and the high one is its sign
    limit: float = 2.0**15  # values saturate here, so that they decode to a finite float16


F32 = CacheType(16, 16, limit=math.inf)
TYPES = {
    "f16": CacheType(16, half=True, limit=LARGEST_HALF),
    "bf16": CacheType(16),
    "q8_0": CacheType(8),
    "q5_1": CacheType(4, 1, offset=True),
    "q5_0": CacheType(4, 1),
    "q4_1": CacheType(4, offset=True),
    "q4_0": CacheType(4),
    "tq3_0": CacheType(2, 1, rotated=True),
}

Types = tuple[CacheType, CacheType]  # of keys and of values


@dataclass(frozen=True)
class Side:
    """An entry's keys, or its values."""

    form: CacheType
    group: int  # values that share a scale, and that are rotated together
    low_at: int  # the first word of each plane
    high_at: int
    scales_at: int


@dataclass(frozen=True)
class Packing:
    keys: Side
    values: Side
    width: int  # words


@cache
def packing_of(types: Types, heads: int, size: int) -> Packing:
    """For heads whose size is a multiple of BLOCK."""
    count, sides = heads * size, []
    lows = [_rounded_up(count * form.low // 16, _ALIGNMENT) for form in types]
    end = sum(lows)
    for form, low_at in zip(types, (0, lows[0]), strict=True):
        group = math.gcd(size, LONGEST_GROUP) if form.rotated else BLOCK
        sides.append(side := Side(form, group, low_at, end, end + count * form.high // 16))
        end = side.scales_at + _rounded_up(count // group * (1 + form.offset), 2) * (form.low < 16)
    return Packing(sides[0], sides[1], _rounded_up(end, _ALIGNMENT))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

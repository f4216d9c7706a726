"""Every weight format that the GPU reads, and the repacking of a matrix into its planes."""

import math
from dataclasses import replace

import triton.language as tl  # noqa: F401  (the interpreter looks for it beside every kernel)
from torch import Tensor
from triton.language import constexpr

from lanewise.core.errors import ModelError
from lanewise.core.kernels.gpu import grids, levels, linear, minifloats, rocmfp, scaled
from lanewise.core.kernels.gpu.launch import Pointer, Value, jit
from lanewise.core.kernels.gpu.planes import STEP, TILE, Decoder, load, steps, tiled
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import FLOAT_TYPES, Stored
from lanewise.core.weights.matrices import Packed

_SLAB = 1 << 25  # weights that are repacked at a time
_MOST_WEIGHTS = 2**31 - 2**24  # kernels index a matrix, or an expert, in int32, padding included


def pack(stored: Stored, experts: int = 1) -> Packed:
    """Floats of any type become float16 under one power of two, which keeps BF16 exact over 32 binary orders."""
    decoder = DECODERS[stored.format]
    if stored.rows * stored.columns >= experts * _MOST_WEIGHTS:
        raise ModelError(f"a matrix of {stored.rows:,} by {stored.columns:,} is too large for the GPU kernels")
    scale = 1.0
    if decoder.peak:
        scale = 2.0 ** max(math.frexp(stored.shard.peak if stored.shard else peak_of(stored))[1] - 15, -100)
    planes: list[Tensor] = []
    for first, part in _slabs(stored).items():
        tiles = [tiled(plane) for plane in decoder.planes(part, scale)]
        planes = planes or [tile.new_empty(-(-stored.rows // TILE.value), *tile.shape[1:]) for tile in tiles]
        for plane, tile in zip(planes, tiles, strict=True):
            plane[first // TILE.value :][: len(tile)] = tile
    tables = decoder.tables(stored.format, stored.data.device) if decoder.tables else []
    return Packed(stored.format, stored.rows, stored.columns, (*planes, *tables), scale * decoder.unit)


def peak_of(stored: Stored) -> float:
    """The largest value that the matrix's scale must bring within float16; 0 in a format that needs no scale."""
    if not (peaks := DECODERS[stored.format].peak):
        return 0.0
    return max(float(peaks(part).nan_to_num(0, 0, 0).abs().max()) for part in _slabs(stored).values())


def _slabs(stored: Stored) -> dict[int, Stored]:
    """Its rows, some whole tiles at a time, by the first of each."""
    rows, unscaled = max(_SLAB // stored.columns // TILE.value, 1) * TILE.value, replace(stored, scale=1.0)
    return {first: unscaled.take(slice(first, first + rows)) for first in range(0, stored.rows, rows)}


def _float_planes(stored: Stored, scale: float) -> list[Tensor]:
    return [steps(steps((decode(stored) / scale).half(), STEP.value).flatten(1), 64)]


@jit
def _float(planes: Pointer, step: Value, row: Value, PTX: constexpr) -> Value:
    return load(planes[0], step, row, 64)


_FLOAT = Decoder(_float_planes, _float, step=64, peak=decode)
DECODERS = dict.fromkeys(FLOAT_TYPES, _FLOAT) | linear.DECODERS | levels.DECODERS | grids.DECODERS
DECODERS |= minifloats.DECODERS | rocmfp.DECODERS | scaled.DECODERS

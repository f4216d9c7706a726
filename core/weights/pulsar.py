"""The private types of pulsar's GGUFs. Each is another order of the bytes of a format that is read, and is undone.

No key marks such a file, and its ids mean other things in ggml. Its 39 even has the size of ggml's, with the nibbles in
another order. But every such file holds FP8, which is how it is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import Shape, TensorInfo
from lanewise.core.weights.formats import FP8_32, IQ2_XXS, MXFP4, Format
from lanewise.core.weights.mapped import Extent
from lanewise.core.weights.repack import fp8_blocks, mxfp4_blocks, powers_of_two
from lanewise.core.weights.settings import refusal

_FP8, _TILED_FP8 = 38, 41
_GROUP = 32  # columns under one scale
_TILE_ROWS, _TILE_GROUPS = 128, 4
_IQ2_CODES, _IQ2_SCALE = 64, 2  # bytes of a block


class Layout(NamedTuple):
    format: Format
    size: Callable[[Shape], int]  # in the file
    restore: Callable[[Tensor, Shape], Tensor]  # from those bytes to the format's


@dataclass(frozen=True)
class Rearranged(Extent):
    layout: Layout

    @property
    def size(self) -> int:
        return self.layout.size(self.info.shape)

    def read(self) -> Tensor:
        blocks = self.layout.restore(super().read(), self.info.shape)
        if self.info.format == FP8_32 and not blocks.view(torch.float32)[:: FP8_32.block_bytes // 4].isfinite().all():
            raise refusal(self.file.path, f"the tensor {self.name} holds a scale that is not finite")
        return blocks


def is_pulsars(tensors: Sequence[tuple[Shape, int, int]]) -> bool:
    """From each tensor's shape, type and offset. ggml's own type 41 has far less than a byte for each weight."""
    ordered = sorted(tensors, key=lambda tensor: tensor[2])
    return any(kind == _FP8 for _, kind, _ in ordered) or any(
        kind == _TILED_FP8 and following - offset > prod(shape) > _TILE_ROWS * _GROUP
        for (shape, kind, offset), (_, _, following) in pairwise(ordered)
    )


def _matrices(shape: Shape) -> tuple[int, int, int]:
    """How many there are, and their rows and columns."""
    rows, columns = (1, 1, *shape)[-2:]
    return prod(shape[:-2]), rows, columns


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // _TILE_ROWS), -(-columns // _GROUP // _TILE_GROUPS)


def _tiled_size(bits: int, shape: Shape) -> int:
    count, rows, columns = _matrices(shape)
    return count * (rows * columns * bits // 8 + prod(_tiles(rows, columns)) * _TILE_ROWS * _TILE_GROUPS)


def _untiled(bits: int, data: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Each matrix is its codes, then its scales in tiles. Within a tile, rows that are 32 apart lie together."""
    count, rows, columns = _matrices(shape)
    codes, plane = data.view(count, -1).tensor_split([rows * columns * bits // 8], 1)
    high, wide = _tiles(rows, columns)
    scales = plane.reshape(count, high, wide, 32, 4, _TILE_GROUPS).permute(0, 1, 4, 3, 2, 5)
    return codes, scales.reshape(count, high * _TILE_ROWS, -1)[:, :rows, : columns // _GROUP]


def _fp8(data: Tensor, shape: Shape) -> Tensor:
    blocks = data.view(-1, 1 + _GROUP)
    return fp8_blocks(FP8_32, blocks[:, 1:], powers_of_two(blocks[:, 0]))


def _tiled_fp8(data: Tensor, shape: Shape) -> Tensor:
    codes, exponents = _untiled(8, data, shape)
    return fp8_blocks(FP8_32, codes, powers_of_two(exponents))


def _fp4(data: Tensor, shape: Shape) -> Tensor:
    blocks = data.view(-1, MXFP4.block_bytes)
    return mxfp4_blocks(blocks[:, 1:], blocks[:, 0])


def _tiled_fp4(data: Tensor, shape: Shape) -> Tensor:
    return mxfp4_blocks(*_untiled(4, data, shape))


def _iq2_size(shape: Shape, alignment: int) -> int:
    count = prod(shape) // IQ2_XXS.block
    return count * IQ2_XXS.block_bytes + -count * _IQ2_SCALE % alignment


def _iq2(data: Tensor, shape: Shape, scales_first: bool) -> Tensor:
    """All scales of the tensor lie together, at one end."""
    count = prod(shape) // IQ2_XXS.block
    scales = data[: count * _IQ2_SCALE] if scales_first else data[-count * _IQ2_SCALE :]
    codes = data[-count * _IQ2_CODES :] if scales_first else data[: count * _IQ2_CODES]
    return torch.cat([scales.view(count, -1), codes.view(count, -1)], 1).flatten()


LAYOUTS = {
    _FP8: Layout(FP8_32, lambda shape: prod(shape) + prod(shape) // _GROUP, _fp8),
    39: Layout(MXFP4, lambda shape: TensorInfo(MXFP4, shape).nbytes, _fp4),
    40: Layout(MXFP4, lambda shape: _tiled_size(4, shape), _tiled_fp4),
    _TILED_FP8: Layout(FP8_32, lambda shape: _tiled_size(8, shape), _tiled_fp8),
    42: Layout(IQ2_XXS, lambda shape: _iq2_size(shape, 1), lambda data, shape: _iq2(data, shape, scales_first=False)),
    43: Layout(IQ2_XXS, lambda shape: _iq2_size(shape, 64), lambda data, shape: _iq2(data, shape, scales_first=True)),
}

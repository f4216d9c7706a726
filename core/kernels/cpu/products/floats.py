"""Weights that are decoded to float32, and multiplied by rows as they are."""

from functools import cache

import numpy as np

from lanewise.core.kernels.cpu.arrays import LINE_BYTES, Array, local, prefetch
from lanewise.core.kernels.cpu.decoders import FLOAT_DECODERS
from lanewise.core.kernels.cpu.host import has_wide_registers
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.panels import PANEL, block_at
from lanewise.core.kernels.cpu.products.tasks import AHEAD_BYTES, Product, Tile
from lanewise.core.kernels.cpu.vectors import fma, load, splat, store
from lanewise.core.weights.formats import Format

WIDE_TILES = (Tile(1, 64), Tile(2, 64), Tile(4, 64), Tile(6, 64))
NARROW_TILES = (Tile(1, 64), Tile(2, 32), Tile(4, 16), Tile(6, 16))


def unit_bytes(form: Format) -> int:
    return form.block_bytes if form.block == 1 else 1


@cache
def tile_for(form: Format, rows: int) -> Tile:
    """The tile that covers the rows most cheaply, where decoding the weights costs about as much as one row."""
    tiles = WIDE_TILES if has_wide_registers() else NARROW_TILES
    return min(tiles, key=lambda tile: -(-rows // tile.height) * (tile.height + 1))


@cache
def product(form: Format, tile: Tile) -> Product:
    height, lanes = tile
    group_size, scale_of, code = FLOAT_DECODERS[form]
    block_size, block_units = form.block, form.block_bytes // unit_bytes(form)
    line, ahead = LINE_BYTES // unit_bytes(form), block_units * PANEL + AHEAD_BYTES // unit_bytes(form)
    column_units = block_units * PANEL // block_size

    @inline
    def multiply(panel: Array, x: Array, sources: Array, rows: int, out: Array) -> None:
        sums = local(np.float32, height, lanes)  # in registers, since only loops of constant length touch it
        for lane in range(0, PANEL, lanes):
            for row in range(height):
                store(sums[row], 0, splat(0.0, lanes))
            for groups in range(x.shape[1] // group_size):
                blocks, group = divmod(groups, block_size // group_size)
                block = block_at(panel, (blocks * block_units, lane), lanes)
                scale = scale_of(block, group)
                for i in range(group_size):
                    column = groups * group_size + i
                    for unit in range(0, column_units, line):
                        prefetch(panel[0], column * column_units + unit + ahead)
                    weights = code(block, group, i) * scale
                    for row in range(height):
                        store(sums[row], 0, fma(weights, x[sources[row], column], load(sums[row], 0, lanes)))
            for row in range(height):
                store(out[row], lane, load(sums[row], 0, lanes))

    return Product(multiply, height, height)


@cache
def embed(form: Format) -> Kernel:
    group_size, scale_of, code = FLOAT_DECODERS[form]
    block_size, block_units = form.block, form.block_bytes // unit_bytes(form)

    @Kernel
    def embed(row: int, panels: Array, factor: float, tokens: Array, out: Array) -> None:
        index, lane = divmod(tokens[row], PANEL)
        for groups in range(out.shape[1] // group_size):
            blocks, group = divmod(groups, block_size // group_size)
            block = block_at(panels[index], (blocks * block_units, lane), 1)
            scale = scale_of(block, group)
            for i in range(group_size):
                store(out[row], groups * group_size + i, code(block, group, i) * scale * factor)

    return embed

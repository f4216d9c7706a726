"""Products with packed weights, and rows read back from them.

Each lane of a tile holds one output, and adds its products one at a time in column order. Nothing is summed across
lanes, so neither the tile's shape nor the rows that share it can reach a row's bits.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lanewise.core.kernels.cpu.arrays import LINE_BYTES, Array, local, prefetch
from lanewise.core.kernels.cpu.decoders import DECODERS
from lanewise.core.kernels.cpu.host import has_wide_registers
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import read, write
from lanewise.core.kernels.cpu.panels import PANEL, block_at, unit_bytes
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.cpu.vectors import LANES, fma, load, splat, store
from lanewise.core.weights.formats import Format
from lanewise.core.weights.matrices import Packed

_AHEAD_BYTES = 6144  # how far requests for weights run ahead of the block in use
_TASKS_PER_THREAD = 8


class Tile(NamedTuple):
    """The sums that stay in registers: `lanes` outputs for each of `height` rows."""

    height: int
    lanes: int


WIDE_TILES = (Tile(1, 64), Tile(2, 64), Tile(4, 64), Tile(6, 64))
NARROW_TILES = (Tile(1, 32), Tile(2, 32), Tile(4, 16), Tile(6, 16))


@cache
def tile_for(rows: int) -> Tile:
    """The tile that covers the rows most cheaply, where decoding the weights costs about as much as one row."""
    tiles = WIDE_TILES if has_wide_registers() else NARROW_TILES
    return min(tiles, key=lambda tile: -(-rows // tile.height) * (tile.height + 1))


@dataclass(frozen=True, eq=False)
class Groups:
    """Which rows of the result each expert has. A plain matrix is one expert that has them all."""

    order: Tensor  # int32: the rows, group by group
    table: Tensor  # int32 [1 + groups, 3]: first their count, then each one's expert, first place in the order and size


@cache
def _one_group(rows: int) -> Groups:
    return Groups(torch.arange(rows, dtype=torch.int32), torch.tensor([[1, 0, 0], [0, 0, rows]], dtype=torch.int32))


def matmul(
    x: Tensor, weights: Packed, residual: Tensor | None, out: Tensor, tile: Tile, threads: int,
    groups: Groups | None = None,
) -> Launch:  # fmt: skip
    (panels,), groups, adds = weights.tensors, groups or _one_group(len(out)), residual is not None
    tasks = min(len(panels), threads * _TASKS_PER_THREAD)
    call = _matmul(weights.format, tile)(tasks, x, panels, weights.scale, adds, residual if adds else out, groups, out)
    return Launch(call, tasks)


def embed(table: Packed, tokens: Tensor, out: Tensor) -> Launch:
    return Launch(_embed(table.format)(*table.tensors, table.scale, tokens, out), len(tokens))


@cache
def _matmul(form: Format, tile: Tile) -> Kernel:
    height, lanes = tile
    group_size, scaling, code = DECODERS[form]
    block_size, block_units = form.block, form.block_bytes // unit_bytes(form)
    line, ahead = LINE_BYTES // unit_bytes(form), block_units * PANEL + _AHEAD_BYTES // unit_bytes(form)
    column_units = block_units * PANEL // block_size

    @Kernel
    def matmul(
        task: int, tasks: int, x: Array, panels: Array, factor: float, adds: bool, residual: Array,
        by: Groups, out: Array,
    ) -> None:  # fmt: skip
        columns, fan, each = x.shape[1], len(out) // len(x), (out.shape[1] + PANEL - 1) // PANEL
        sums, done = local(np.float32, height, lanes), local(np.float32, height, lanes)
        sources, table, jobs = local(np.int64, height), by.table, int(by.table[0, 0]) * each
        for job in range(task * jobs // tasks, (task + 1) * jobs // tasks):
            entry, index = 1 + job // each, job % each
            expert, first, end = int(table[entry, 0]), int(table[entry, 1]), int(table[entry, 1] + table[entry, 2])
            panel = panels[expert * each + index]
            for top in range(first, end, height):
                for row in range(height):
                    sources[row] = by.order[min(top + row, end - 1)] // fan
                for lane in range(0, PANEL, lanes):
                    for row in range(height):
                        store(sums[row], 0, splat(0.0, lanes))

                    for groups in range(columns // group_size):
                        blocks, group = divmod(groups, block_size // group_size)
                        block = block_at(panel, (blocks * block_units, lane), lanes)
                        scale, offset = scaling(block, group)
                        for i in range(group_size):
                            column = groups * group_size + i
                            for unit in range(0, column_units, line):
                                prefetch(panel[0], column * column_units + unit + ahead)
                            weights = fma(code(block, group, i), scale, offset)
                            for row in range(height):
                                value = x[sources[row], column]
                                store(sums[row], 0, fma(weights, value, load(sums[row], 0, lanes)))

                    for row in range(height):  # only loops of constant length may touch what stays in registers
                        store(done[row], 0, load(sums[row], 0, lanes) * factor)
                    for row in range(min(height, end - top)):
                        at = int(by.order[top + row])
                        _finish(done[row], index * PANEL + lane, adds, residual[at], out[at])

    return matmul


@inline
def _finish(sums: Array, first: int, adds: bool, residual: Array, out: Array) -> None:
    for start in range(0, len(sums), LANES):
        result = load(sums, start, LANES)
        if adds:
            result += read(residual, first + start, 0.0)
        write(out, first + start, result)


@cache
def _embed(form: Format) -> Kernel:
    group_size, scaling, code = DECODERS[form]
    block_size, block_units = form.block, form.block_bytes // unit_bytes(form)

    @Kernel
    def embed(row: int, panels: Array, factor: float, tokens: Array, out: Array) -> None:
        index, lane = divmod(tokens[row], PANEL)
        for groups in range(out.shape[1] // group_size):
            blocks, group = divmod(groups, block_size // group_size)
            block = block_at(panels[index], (blocks * block_units, lane), 1)
            scale, offset = scaling(block, group)
            for i in range(group_size):
                store(out[row], groups * group_size + i, fma(code(block, group, i), scale, offset) * factor)

    return embed

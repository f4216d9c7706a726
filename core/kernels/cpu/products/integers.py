"""Weights whose codes are multiplied as integers, by rows that are rounded to 16 bits.

A group's products add up exactly. Its sum is then scaled, and added in float32 to those of the groups before it.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from lanewise.core.kernels.cpu.arrays import LINE_BYTES, Array, local, prefetch
from lanewise.core.kernels.cpu.decoders import LINEAR_DECODERS
from lanewise.core.kernels.cpu.host import has_wide_registers
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.pairs import dot, word_block_at
from lanewise.core.kernels.cpu.panels import PANEL
from lanewise.core.kernels.cpu.products.rounding import BLOCK, Rounded
from lanewise.core.kernels.cpu.products.tasks import AHEAD_BYTES, Product, Tile
from lanewise.core.kernels.cpu.vectors import Vector, fma, load, store, to_float, zeros
from lanewise.core.weights.formats import Format

_WORD_BYTES = 2
_LINE = LINE_BYTES // _WORD_BYTES
_STRIP_COLUMNS = 512  # that are decoded at a time for many rows, and stay in the first cache
_BATCH = 96  # rows that share a decoded strip
_FEW_ROWS = 2


def unit_bytes(form: Format) -> int:
    return _WORD_BYTES


@cache
def tile_for(form: Format, rows: int) -> Tile:
    wide = has_wide_registers()
    if rows <= _FEW_ROWS:
        sums = (256 if wide else 64) // (rows * LINEAR_DECODERS[form].together)
        return Tile(rows, min(max(sums, 8), PANEL))
    return Tile(min((6, 4), key=lambda height: -(-rows // height) * (height + 1)), 64 if wide else 16)


@cache
def product(form: Format, tile: Tile) -> Product:
    return _few_rows(form, tile) if tile.height <= _FEW_ROWS else _many_rows(form, tile)


def _group_adder(form: Format, lanes: int) -> Callable[..., None]:
    group_size, has_minimum = LINEAR_DECODERS[form].group_size, LINEAR_DECODERS[form].minimum is not None

    @inline
    def add_group(
        total: Vector, scale: Vector, minimum: Vector, x: Rounded, source: int, group: int, sums: Array, lane: int
    ) -> None:
        result = fma(to_float(total), scale * x.steps[source, group * group_size // BLOCK], load(sums, lane, lanes))
        store(sums, lane, fma(-minimum, x.sums[source, group], result) if has_minimum else result)

    return add_group


def _few_rows(form: Format, tile: Tile) -> Product:
    """Decodes the weights as they are multiplied. Memory sets the pace, so the panel is read once, in order."""
    (height, lanes), add_group = tile, _group_adder(form, tile.lanes)
    group_size, scale_of, codes, together, minimum_of = LINEAR_DECODERS[form]
    block_steps, block_words = form.block // (together * group_size), form.block_bytes // _WORD_BYTES
    turn_words = block_words * 2 * together * lanes // form.block  # that one turn of the innermost loop uses up
    ahead, minimum_of = block_words * PANEL + AHEAD_BYTES // _WORD_BYTES, minimum_of or scale_of

    @inline
    def multiply(panel: Array, x: Rounded, sources: Array, rows: int, sums: Array) -> None:
        totals = local(np.int32, together, height, lanes)
        for step in range(2 * x.pairs.shape[1] // (together * group_size)):
            blocks, first = step // block_steps, step % block_steps * together
            wanted = ahead + step * (block_words * PANEL // block_steps)
            for lane in range(0, PANEL, lanes):
                block = word_block_at(panel, (blocks * block_words, lane), lanes)
                for g in range(together):
                    for row in range(height):
                        store(totals[g, row], 0, zeros(lanes))
                for i in range(group_size // 2):
                    for word in range(0, turn_words, _LINE):
                        prefetch(panel[0], wanted + word)
                    wanted += turn_words
                    for g in range(together):
                        pairs, at = codes(block, first + g, 2 * i), (step * together + g) * (group_size // 2) + i
                        for row in range(height):
                            total = load(totals[g, row], 0, lanes) + dot(pairs, x.pairs[sources[row], at])
                            store(totals[g, row], 0, total)
                for g in range(together):
                    scale, minimum = scale_of(block, first + g), minimum_of(block, first + g)
                    for row in range(height):
                        total = load(totals[g, row], 0, lanes)
                        add_group(total, scale, minimum, x, sources[row], step * together + g, sums[row], lane)

    return Product(multiply, height, height)


def _many_rows(form: Format, tile: Tile) -> Product:
    """Decodes a strip of the panel once, and takes the rows past it a tile at a time."""
    (height, lanes), add_group = tile, _group_adder(form, tile.lanes)
    group_size, scale_of, codes, _, minimum_of = LINEAR_DECODERS[form]
    block_groups, block_words = form.block // group_size, form.block_bytes // _WORD_BYTES
    strip_groups, group_pairs, pair_lanes = _STRIP_COLUMNS // group_size, group_size // 2, 2 * lanes
    share, minimum_of = block_words * lanes // block_groups, minimum_of or scale_of

    @inline
    def multiply(panel: Array, x: Rounded, sources: Array, rows: int, sums: Array) -> None:
        strip = local(np.int16, strip_groups, group_pairs, pair_lanes)
        scales, minimums = local(np.float32, strip_groups, lanes), local(np.float32, strip_groups, lanes)
        totals, groups = local(np.int32, height, lanes), 2 * x.pairs.shape[1] // group_size
        for first in range(0, groups, strip_groups):
            count = min(strip_groups, groups - first)
            next_strip = (first + count) // block_groups * block_words * PANEL
            for lane in range(0, PANEL, lanes):
                for g in range(count):
                    blocks, group = divmod(first + g, block_groups)
                    block = word_block_at(panel, (blocks * block_words, lane), lanes)
                    store(scales[g], 0, scale_of(block, group))
                    store(minimums[g], 0, minimum_of(block, group))
                    for i in range(group_pairs):
                        store(strip[g, i], 0, codes(block, group, 2 * i))

                for top in range(0, rows, height):
                    for g in range(count):
                        if top == 0:
                            for word in range(0, share, _LINE):
                                prefetch(panel[0], next_strip + (lane // lanes * strip_groups + g) * share + word)
                        for row in range(height):
                            store(totals[row], 0, zeros(lanes))
                        for i in range(group_pairs):
                            pairs, at = load(strip[g, i], 0, pair_lanes), (first + g) * group_pairs + i
                            for row in range(height):
                                total = load(totals[row], 0, lanes) + dot(pairs, x.pairs[sources[top + row], at])
                                store(totals[row], 0, total)
                        scale, minimum = load(scales[g], 0, lanes), load(minimums[g], 0, lanes)
                        for row in range(height):
                            total = load(totals[row], 0, lanes)
                            add_group(total, scale, minimum, x, sources[top + row], first + g, sums[top + row], lane)

    return Product(multiply, height, _BATCH)


@cache
def embed(form: Format) -> Kernel:
    group_size, scale_of, codes, _, minimum_of = LINEAR_DECODERS[form]
    block_groups, block_words = form.block // group_size, form.block_bytes // _WORD_BYTES
    has_minimum, minimum_of = minimum_of is not None, minimum_of or scale_of

    @Kernel
    def embed(row: int, panels: Array, factor: float, tokens: Array, out: Array) -> None:
        index, lane = divmod(tokens[row], PANEL)
        for groups in range(out.shape[1] // group_size):
            blocks, group = divmod(groups, block_groups)
            block = word_block_at(panels[index], (blocks * block_words, lane), 1)
            scale, offset = scale_of(block, group)[0], -minimum_of(block, group)[0] if has_minimum else -0.0
            for i in range(0, group_size, 2):
                store(out[row], groups * group_size + i, fma(to_float(codes(block, group, i)), scale, offset) * factor)

    return embed

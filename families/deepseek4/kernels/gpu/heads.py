"""Makes entries: of a row's own heads, and of the block that a row ends."""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.layout import Layout
from lanewise.core.state.kinds import Pool
from lanewise.families.deepseek4.kernels.gpu.entries import rotate, write_entries
from lanewise.families.deepseek4.kernels.interface import Compressor, Head

_HEADS = 8  # at most, that one program turns
_TOKENS = constexpr(8)  # of a pool, that are merged at a time


def turn(chip: Chip, x: Tensor, head: Head, positions: Tensor, out: Tensor) -> None:
    heads = x.shape[1] // head.codec.size
    tile = min(next_power_of_2(heads), _HEADS)
    chip(_turn, (len(x), cdiv(heads, tile)), x, x.stride(0), positions, *_making(head, out), heads, tile, warps=4)


def compress(chip: Chip, x: Tensor, compressor: Compressor, pending: Pool, pages: Pool, layout: Layout) -> None:
    chip(
        _compress, (len(x),),
        x, x.stride(0), compressor.ape, pending.data, pending.base,
        layout.slots, layout.positions, layout.depths, layout.lineages, layout.notes, layout.ancestors,
        *_making(compressor.head, pages.data), compressor.ratio, compressor.pool, pending.span, warps=4,
    )  # fmt: skip


def _making(head: Head, out: Tensor) -> tuple[object, ...]:
    codec = head.codec
    sizes = len(head.frequencies), out.shape[1], codec.size, codec.rounded, codec.bits
    return out, head.norm, float(head.eps), head.frequencies, *sizes


@jit
def _shaped(x: Value, norm: Pointer, eps: Value, frequencies: Pointer, position: Value, PAIRS: constexpr) -> Value:
    if norm is not None:
        x = (
            x
            * tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + eps)[:, None]
            * tl.load(norm + tl.arange(0, x.shape[1]))[None, :]
        )
    return rotate(x, frequencies, position, PAIRS)


@kernel()
def _turn(
    x: Pointer, stride: Value, positions: Pointer, out: Pointer, norm: Pointer, eps: Value, frequencies: Pointer,
    PAIRS: constexpr, WIDTH: constexpr, SIZE: constexpr, ROUNDED: constexpr, BITS: constexpr,
    HEADS: constexpr, TILE: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    row, head = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    values = tl.load(x + row * stride + head * SIZE + tl.arange(0, SIZE)[None, :], head < HEADS, 0.0)
    values = _shaped(values, norm, eps, frequencies, tl.load(positions + row), PAIRS)
    write_entries(out + (row * HEADS + head) * WIDTH, head < HEADS, values, WIDTH, ROUNDED, BITS)


@kernel("base")
def _compress(
    x: Pointer, stride: Value, ape: Pointer, pending: Pointer, base: Value,
    slots: Pointer, positions: Pointer, depths: Pointer, lineages: Pointer, notes: Pointer, ancestors: Pointer,
    out: Pointer, norm: Pointer, eps: Value, frequencies: Pointer,
    PAIRS: constexpr, WIDTH: constexpr, SIZE: constexpr, ROUNDED: constexpr, BITS: constexpr,
    RATIO: constexpr, POOL: constexpr, SPAN: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """A token has the same place in the same tile, be it committed or in the window."""
    gates: constexpr = POOL // RATIO * SIZE  # where they start
    await_inputs(PTX)
    row = tl.program_id(0)
    slot, end, note = tl.load(slots + row), tl.load(positions + row) + 1, tl.load(notes + row)
    committed, path = end - 1 - tl.load(depths + row), ancestors + tl.load(lineages + row)
    if note >= 0:
        whole = tl.arange(0, 2 * gates)
        tl.store(pending + note * 2 * gates + whole, tl.load(x + row * stride + whole))

    if (slot >= 0) & (end % RATIO == 0):
        peak = tl.full((1, SIZE), -1e30, tl.float32)
        mass, total = tl.zeros((1, SIZE), tl.float32), tl.zeros((1, SIZE), tl.float32)
        for start in range(0, POOL, _TOKENS):
            place = start + tl.arange(0, _TOKENS)[:, None]
            position = end - POOL + place
            there = (position >= 0) & (place < POOL)
            old, new = there & (position < committed), there & (position >= committed)
            column = place // RATIO * SIZE + tl.arange(0, SIZE)[None, :]
            kept = pending + (base + slot * SPAN + position % SPAN) * 2 * gates + column
            fresh = x + tl.load(path + position - committed, new, 0) * stride + column
            gate = tl.where(old, tl.load(kept + gates, old), tl.load(fresh + gates, new, -float("inf")))
            gate += tl.load(ape + place % RATIO * gates + column, there, 0.0)
            value = tl.where(old, tl.load(kept, old), tl.load(fresh, new, 0.0))

            higher = tl.maximum(peak, tl.max(gate, 0)[None, :])
            fade, weights, peak = tl.exp(peak - higher), tl.exp(gate - higher), higher
            mass = tl.fma(mass, fade, tl.sum(weights, 0)[None, :])
            total = tl.fma(total, fade, tl.sum(weights * value, 0)[None, :])
        pooled, one = _shaped(total / mass, norm, eps, frequencies, end - RATIO, PAIRS), tl.zeros((1, 1), tl.int32)
        write_entries(out + row * WIDTH + one, one == 0, pooled, WIDTH, ROUNDED, BITS)

"""Puts the ranks' pieces of each row in order, and in the same launch makes whatever operand follows from the row."""

from itertools import accumulate

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.exchange import Pieces
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, jit, kernel
from lanewise.core.kernels.gpu.rows import empty_operand, for_each_row, load_chunks, rms_norm, store_operand
from lanewise.core.kernels.ops import Operand
from lanewise.core.weights.cuts import ALIGNMENT

_ALIGNMENT = constexpr(ALIGNMENT)
_WIDEST = 32768  # values that one program holds


def suits(pieces: Pieces) -> bool:
    """Alignment picks a block's layout, and so the order of a norm's sum. It must be that of `rows.norm`."""
    return pieces.width <= _WIDEST and not any(width % ALIGNMENT for width in pieces.widths)


def in_order(chip: Chip, pieces: Pieces, norm: tuple[Tensor, float] | None = None) -> tuple[Tensor, Operand | None]:
    """The whole rows. With a norm's weight and epsilon, also the operand that `rows.norm` would make of them."""
    out = pieces.data.new_empty(pieces.rows, pieces.width)
    normed = empty_operand(chip, out) if norm else None
    _launch(chip, pieces, out, normed, *(norm or (None, 0.0)))
    return out, normed


def operand(chip: Chip, pieces: Pieces) -> Operand:
    """What `rows.plain` would make of the whole rows."""
    made = empty_operand(chip, _like_whole(pieces))
    _launch(chip, pieces, None, made, None, 0.0)
    return made


def _like_whole(pieces: Pieces) -> Tensor:
    return pieces.data.view(-1)[: pieces.rows * pieces.width].view(pieces.rows, -1)


def _launch(
    chip: Chip, pieces: Pieces, out: Tensor | None, made: Operand | None, weight: Tensor | None, eps: float
) -> None:
    values, scales = (made.values, made.scales) if made else (None, None)
    sizes = (0, *accumulate(pieces.widths)), max(pieces.widths), pieces.runs
    for_each_row(chip, _in_order, _like_whole(pieces), pieces.data, out, values, scales, weight, eps, *sizes)


@jit
def _places(column: Value, EDGES: constexpr, MOST: constexpr, RUNS: constexpr, WIDTH: constexpr) -> Value:
    """Where these columns of the program's row lie among the pieces."""
    run, within = tl.program_id(0) * RUNS + column // (WIDTH // RUNS), column % (WIDTH // RUNS)
    at = run * EDGES[1] + within
    for rank in tl.static_range(1, len(EDGES) - 1):
        piece = rank * RUNS * MOST * tl.num_programs(0)
        at = tl.where(within < EDGES[rank], at, piece + run * (EDGES[rank + 1] - EDGES[rank]) + within - EDGES[rank])
    return tl.max_contiguous(tl.multiple_of(at, _ALIGNMENT), _ALIGNMENT)


@kernel()
def _in_order(
    pieces: Pointer, out: Pointer, values: Pointer, scales: Pointer, weight: Pointer, eps: Value,
    EDGES: constexpr, MOST: constexpr, RUNS: constexpr, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    if weight is not None:
        weights = load_chunks(weight, WIDTH, CHUNK)
    await_inputs(PTX)
    chunks: Value = ()
    for first in tl.static_range(0, WIDTH, CHUNK):
        column = first + tl.arange(0, CHUNK)
        chunks += (tl.load(pieces + _places(column, EDGES, MOST, RUNS, WIDTH), column < WIDTH, 0.0),)
    if weight is not None:
        store_operand(values, scales, rms_norm(chunks, weights, eps, WIDTH, CHUNK), WIDTH, CHUNK)
    elif values is not None:
        store_operand(values, scales, chunks, WIDTH, CHUNK)
    if out is not None:
        store_operand(out, None, chunks, WIDTH, CHUNK)

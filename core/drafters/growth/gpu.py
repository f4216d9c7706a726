"""Grows trees on a GPU. A program takes one stream, and holds the heap of `best_first` as a vector of keys."""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.drafters.candidates import EDGES, LARGEST, WIDTH
from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.draws import noise
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, jit, kernel
from lanewise.core.lanes.tree_rows import MOST_NODES

_WIDTH, _LARGEST, _NODES = constexpr(WIDTH), constexpr(LARGEST), constexpr(MOST_NODES + 1)
_EDGES, _BINS = constexpr(tuple(EDGES.tolist())), constexpr(len(EDGES) + 1)


def grow(ops: GpuOps, found: Tensor, guesses: int, table: Tensor, trees: Tensor) -> None:
    rows = next_power_of_2(min(guesses, MOST_NODES))
    ops.chip(_grow, (len(trees),), found, table, trees, trees.shape[2], guesses, rows, warps=1)


@jit
def _ranked(found: Pointer, settings: Pointer, GUESSES: constexpr, ROWS: constexpr) -> Value:
    """[ROWS, WIDTH] chances and their tokens, likeliest first."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, _WIDTH)
    scores = tl.load(found + 2 * row * _WIDTH + column[None, :], row < GUESSES, 0.0)
    tokens = tl.load(found + (2 * row + 1) * _WIDTH + column[None, :], row < GUESSES, 0.0)
    seed, position = tl.load(settings).to(tl.int64, bitcast=True), tl.load(settings + 1).to(tl.int32)
    scores += tl.load(settings + 2).to(tl.float32) * noise(seed, position + row, tokens.to(tl.int32))
    scores = tl.where(scores > -_LARGEST, tl.minimum(scores, _LARGEST), -_LARGEST)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    beliefs = weights / tl.sum(weights, 1)[:, None]
    bins = tl.zeros(beliefs.shape, tl.int32)
    for edge in tl.static_range(_BINS - 1):
        bins += (beliefs > _EDGES[edge]).to(tl.int32)
    trusted = beliefs * tl.load(settings + 4 + bins).to(tl.float32)

    own, other, rank = scores[:, :, None], scores[:, None, :], column[None, :, None]
    ranks = tl.sum(((other > own) | ((other == own) & (column[None, None, :] < rank))).to(tl.int32), 2)[:, None, :]
    chances = tl.min(tl.where(ranks <= rank, trusted[:, None, :], _LARGEST), 2)
    chances = tl.minimum(tl.div_rn(chances, tl.maximum(tl.sum(chances, 1), 1.0)[:, None]), 1.0)
    return chances, tl.sum(tl.where(ranks == rank, tokens[:, None, :], 0.0), 2)


@jit
def _key(chance: Value, order: Value, candidate: Value, parent: Value) -> Value:
    """The highest is of the likeliest path, and among equals of the one that was offered first."""
    return chance.to(tl.int32, bitcast=True).to(tl.int64) << 32 | ((127 - order) << 24 | candidate << 8 | parent)


@jit
def _at(values: Value, index: Value) -> Value:
    """One of some values that are not negative, or 0 past their end."""
    bits = tl.where(tl.arange(0, values.shape[0]) == index, values.to(tl.int32, bitcast=True), 0)
    return tl.max(bits).to(tl.float32, bitcast=True)


@kernel("budget")
def _grow(
    found: Pointer, table: Pointer, trees: Pointer, budget: Value, GUESSES: constexpr, ROWS: constexpr, PTX: constexpr
) -> None:
    """Each node offers its first child in a place of its own, and its next sibling in the place that it leaves."""
    await_inputs(PTX)
    stream, place = tl.program_id(0), tl.arange(0, _NODES)
    settings = table + stream * (4 + _BINS)
    chances, tokens = _ranked(found + stream * GUESSES * 2 * _WIDTH, settings, GUESSES, ROWS)
    chances, deepest = chances.reshape(ROWS * _WIDTH), tl.load(settings + 3).to(tl.int32)

    offers = tl.where(place == 0, _key(_at(chances, 0), 0, 0, 0), -1)
    reached, keys = tl.full((_NODES,), 1.0, tl.float32), tl.zeros((_NODES,), tl.int32)  # of the nodes so far
    for node in range(1, budget + 1):
        best = tl.max(offers)
        chance, key = (best >> 32).to(tl.int32).to(tl.float32, bitcast=True), best.to(tl.int32)
        candidate, parent = key >> 8 & 0xFFFF, key & 0xFF
        below = (candidate // _WIDTH + 1) * _WIDTH
        sibling = _key(_at(reached, parent) * _at(chances, candidate + 1), 2 * node + 1, candidate + 1, parent)
        child = _key(chance * _at(chances, below), 2 * node, below, node)
        offers = tl.where(offers == best, tl.where(candidate + 1 < below, sibling, -1), offers)
        offers = tl.where((place == node) & (below < deepest * _WIDTH), child, offers)
        reached, keys = tl.where(place == node, chance, reached), tl.where(place == node, key, keys)

    tree, live = trees + 3 * budget * stream + place - 1, (place > 0) & (place <= budget)
    tl.store(tree, reached, live)
    tl.store(tree + budget, tl.gather(tokens.reshape(ROWS * _WIDTH), keys >> 8 & 0xFFFF, 0), live)
    tl.store(tree + 2 * budget, (keys & 0xFF).to(tl.float32), live)

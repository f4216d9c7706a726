"""Lays trees out on a GPU. A program takes one stream, whose window is one block."""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, jit, kernel
from lanewise.core.kernels.layout import Count, Layout
from lanewise.core.lanes.tree_rows import MOST_NODES, Choice
from lanewise.core.state.limits import Limits

_ROWS = constexpr(MOST_NODES + 1)
_DOUBLINGS = constexpr(MOST_NODES.bit_length())  # of a path, until it surely holds the root
_WIDEST, _LONGEST, _RUNS = (constexpr(count.value) for count in (Count.WIDEST, Count.LONGEST, Count.RUNS))


def lay_out(ops: GpuOps, choice: Choice, roots: Tensor, layout: Layout, limits: Limits, reach: int) -> None:
    trees = choice.trees
    ops.chip(
        _lay_out, (len(trees),),
        trees, roots, layout.counts, layout.tokens, layout.positions, layout.slots, layout.depths, layout.guesses,
        layout.lineages, layout.run_ends, layout.notes, layout.ancestors, layout.window_firsts, layout.window_sizes,
        layout.block_firsts, layout.block_sizes, trees.shape[2], choice.drafts, limits.depth + 1, int(not reach),
        next_power_of_2(limits.streams), warps=4,
    )  # fmt: skip


@jit
def _shares(trees: Pointer, nodes: Value, drafts: Value, STREAMS: constexpr) -> Value:
    """The drafts of the streams before this program's, and its own. Chances are in the order of their bits."""
    stream, node = tl.arange(0, STREAMS * _ROWS) // _ROWS, tl.arange(0, STREAMS * _ROWS) % _ROWS
    live = (stream < tl.num_programs(0)) & (node < nodes)
    keys = tl.load(trees + 3 * nodes * stream + node, live, -1.0).to(tl.int32, bitcast=True)
    bar = 0  # the last that gets a row
    for bit in range(30):
        higher = bar | (1 << 29 >> bit)
        bar = tl.where(tl.sum((keys >= higher).to(tl.int32)) >= drafts, higher, bar)
    ties = (keys == bar).to(tl.int32)
    spare = drafts - tl.sum((keys > bar).to(tl.int32))
    taken = tl.where(keys > bar, 1, ties * (tl.cumsum(ties, 0) <= spare).to(tl.int32))
    own = tl.program_id(0)
    return tl.sum(tl.where(stream < own, taken, 0)), tl.sum(tl.where(stream == own, taken, 0))


@jit
def _sum_over(others: Value, values: Value) -> Value:
    """For each node, the sum of the values of the nodes that its row of `others` marks."""
    return tl.sum(tl.where(others, values[None, :], 0), 1)


@kernel("nodes", "drafts", "longest_path", "unnoted")
def _lay_out(
    trees: Pointer, roots: Pointer, counts: Pointer, tokens: Pointer, positions: Pointer, slots: Pointer,
    depths: Pointer, guesses: Pointer, lineages: Pointer, run_ends: Pointer, notes: Pointer, ancestors: Pointer,
    window_firsts: Pointer, window_sizes: Pointer, block_firsts: Pointer, block_sizes: Pointer,
    nodes: Value, drafts: Value, longest_path: Value, unnoted: Value, STREAMS: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """Node 0 is the pending token. A run ends at each leaf, and its lineage is the path to that leaf."""
    await_inputs(PTX, False)
    stream, node = tl.program_id(0), tl.arange(0, _ROWS)
    before, share = _shares(trees, nodes, drafts, STREAMS)
    first, live, tree = stream + before, node <= share, trees + 3 * nodes * stream + node - 1
    parent = tl.load(tree + 2 * nodes, live & (node > 0), 0.0).to(tl.int32)
    token = tl.load(tree + nodes, live & (node > 0), 0.0).to(tl.int32)

    path, up = tl.where(live, 1 << node, 0), parent
    for _ in tl.static_range(_DOUBLINGS):
        path, up = path | tl.gather(path, up, 0), tl.gather(up, up, 0)
    on_path = ((path[:, None] >> node[None, :] & 1) != 0) & live[:, None]
    depth, size = tl.sum(on_path.to(tl.int32), 1) - 1, tl.sum(on_path.to(tl.int32), 0)
    elders = (parent[:, None] == parent[None, :]) & (node[None, :] < node[:, None]) & (node[None, :] > 0)
    row = first + depth + _sum_over(on_path, _sum_over(elders, size))
    leaf, earlier = size == 1, row[None, :] < row[:, None]
    lineage = stream + before * longest_path + _sum_over(leaf[None, :] & earlier, depth + 1)
    run_end = tl.min(tl.where(leaf[None, :] & ~earlier, row[None, :], first + share), 1) + 1

    position = tl.load(roots + 3 * stream + 2) + depth
    tl.store(tokens + row, tl.where(node > 0, token, tl.load(roots + 3 * stream)), live)
    tl.store(slots + row, tl.load(roots + 3 * stream + 1), live)
    tl.store(positions + row, position, live)
    tl.store(depths + row, depth, live)
    tl.store(guesses + row, depth, live)
    tl.store(lineages + row, lineage, live)
    tl.store(run_ends + row, run_end, live)
    tl.store(notes + row, tl.where(node < unnoted, -1, row - unnoted * (stream + 1)), live)
    tl.store(ancestors + lineage[:, None] + depth[None, :], row[None, :], leaf[:, None] & on_path)
    tl.store(window_firsts + stream, first)
    tl.store(block_firsts + stream, first)
    tl.store(window_sizes + stream, share + 1)
    tl.store(block_sizes + stream, share + 1)
    tl.atomic_max(counts + _WIDEST, share + 1, sem="relaxed")
    tl.atomic_max(counts + _LONGEST, tl.max(position) + 1, sem="relaxed")
    tl.atomic_add(counts + _RUNS, tl.sum(leaf.to(tl.int32)), sem="relaxed")

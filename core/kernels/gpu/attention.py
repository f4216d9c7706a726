"""Attention over pages or a ring, for chains and trees alike.

Keys are cut into tiles and segments by their absolute position. A row's softmax starts afresh in each segment, and
the segments are merged in order. A row finds each ancestor in the tile slot that serial decoding gives it, and a tile
that it cannot see changes nothing, so its bits ignore the rest of the round.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu import packed
from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.rows import capped
from lanewise.core.kernels.layout import BLOCK, Count, Layout
from lanewise.core.kernels.ops import Attention
from lanewise.core.state.kinds import PAGE, Pool

PARTIAL_BYTES = 256 << 20  # the most that is spent on giving each segment a program of its own
_SPLIT_ROWS = 256  # a wider round fills the card without that
_FEW_ROWS, _MANY_ROWS = 8, 640  # on Hopper, up to the first take the smallest tile, and past the second the largest

_SEGMENT = constexpr(256)  # keys, at the least
_ALIKE = constexpr(16)  # in pages, segments double in length after so many; the first time, after twice as many
_FINISHED = constexpr(4)  # heads that one program finishes
_LOG2_E = constexpr(math.log2(math.e))
_PAGE = constexpr(PAGE)
_NONE = constexpr(-1e30)  # the peak of no scores; finite, so that peaks can be subtracted
_BLOCKS, _WIDEST, _LONGEST = (constexpr(count.value) for count in (Count.BLOCKS, Count.WIDEST, Count.LONGEST))
_WINDOWS, _RUNS = constexpr(Count.WINDOWS.value), constexpr(Count.RUNS.value)
_TWIG = constexpr(2)  # rows, at the least


def attend(chip: Chip, queries: Tensor, kv_heads: int, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
    rows, heads, size = queries.shape
    block, causal = next_power_of_2(size), attention.causal
    k_side, v_side, width = packed.sides(attention.types, kv_heads, size)
    tile_pairs, keys, warps, stages = _tile_for(chip, block, rows > _MANY_ROWS and heads > kv_heads)
    quantised = attention.types and all(form.low < 16 for form in attention.types)
    small = chip.ptx == 90 and rows <= _FEW_ROWS and not attention.types
    if small:
        tile_pairs = 16
    if block <= 256 and ((chip.ptx and quantised) or small):
        stages += 2  # there is room for one more tile to be on its way
    parts = (cache.span + rows) // _SEGMENT.value + 2 if cache.span else _segments(cache.table.shape[1] * PAGE)
    split = rows <= _SPLIT_ROWS and 2 * parts * queries.nbytes <= PARTIAL_BYTES
    parts = parts if split else 1
    sums = queries.new_empty(rows, heads, parts, size, dtype=torch.float32)
    stats = sums.new_empty(rows, heads, parts, 2)
    tiles = len(layout.block_firsts) * cdiv(min(rows, BLOCK) * heads // kv_heads, tile_pairs)
    items = tiles * parts + rows // _TWIG.value
    chip(
        _attend, (kv_heads, min(items, cdiv(2 * chip.processors, kv_heads)) if split else tiles),
        queries, cache.data, cache.table, cache.table.stride(0), cache.base, sums, stats, parts,
        layout.counts, layout.block_firsts, layout.block_sizes, layout.slots, layout.positions, layout.depths,
        layout.lineages, layout.run_ends, layout.ancestors, _LOG2_E.value / math.sqrt(size),
        heads, kv_heads, size, block, keys, tile_pairs, cache.span, split, causal, k_side, v_side, width,
        attention.cap * _LOG2_E.value, warps=warps, stages=stages,
    )  # fmt: skip
    out = sums.new_empty(rows, heads * size)
    rotated = v_side.group if v_side and v_side.form.rotated else 0
    chip(
        _finish, (rows, cdiv(heads, _FINISHED.value)),
        sums, stats, parts, out, layout.slots, layout.positions, layout.depths, layout.run_ends, attention.sinks,
        heads, size, block, cache.span, split, causal, rotated, warps=8 if split and block > 128 else 4,
        registers=128 if split else None,  # or ptxas would save registers, and wait for each segment in turn
    )  # fmt: skip
    return out


def _tile_for(chip: Chip, block: int, wide: bool) -> tuple[int, int, int, int]:
    """Pairs of row and query head, keys, warps and stages. What orders a sum may follow only the chip and the head."""
    keys, stages = 32 if block > 128 else 64, 3 if chip.shared_bytes > 128 << 10 else 1
    if block > 256:  # the sums of 16 pairs are all that the registers hold
        return 16, keys if stages > 1 else keys // 2, 4 if chip.ptx else 16, stages
    if chip.ptx == 90 and wide:  # each four warps do as they would alone, and share their keys with the others
        return 128, keys, 8, stages
    if chip.ptx == 90 or block <= 64:
        return 64, keys, 4, stages
    # Only Hopper's dots read queries from shared memory. Elsewhere large heads would crowd out the registers.
    return (32, keys, 4, stages) if chip.ptx else (32, keys // 2, 8, stages)


def _segments(keys: int) -> int:
    unit = (keys - 1) // _SEGMENT.value
    doublings = max((unit // _ALIKE.value).bit_length() - 1, 0)
    return int(doublings * _ALIKE.value + (unit >> doublings) + 1)


@jit
def _segment_of(position: Value, SPAN: constexpr) -> Value:
    unit = position // _SEGMENT
    if SPAN:
        return unit
    doublings = tl.maximum(((unit // _ALIKE).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, 0)
    return doublings * _ALIKE + (unit >> doublings)


@jit
def _segment_start(segment: Value, SPAN: constexpr) -> Value:
    if SPAN:
        return segment * _SEGMENT
    doublings = tl.maximum(segment // _ALIKE - 1, 0)
    return (segment - doublings * _ALIKE << doublings) * _SEGMENT


@jit
def _oldest(position: Value, SPAN: constexpr) -> Value:
    """The first key that this position sees."""
    return tl.maximum(position - SPAN + 1, 0) if SPAN else 0 * position


@jit
def _merge(peak: Value, mass: Value, other_peak: Value, other_mass: Value) -> Value:
    """Join two softmaxes. Returns the joint peak and mass, and what to weigh each one's sum by."""
    joint = tl.maximum(peak, other_peak)
    weight, other_weight = tl.exp2(peak - joint), tl.exp2(other_peak - joint)
    return joint, tl.fma(mass, weight, other_mass * other_weight), weight, other_weight


@jit
def _locate(start: Value, places: Value, sight: Value, SPAN: constexpr, PAST: constexpr) -> Value:
    """The entries of the keys at these places of a tile, and which of them a run reads at all."""
    table, base, ancestors, oldest, committed, reach = sight
    key, page = start + places, start // _PAGE
    entry = base + key % SPAN if SPAN else tl.load(table + page, start < committed) - page * _PAGE + key
    if PAST:
        return entry.to(tl.int64), tl.full(places.shape, True, tl.int1)
    else:
        present = (key >= oldest) & (key < reach)
        ancestor = tl.load(ancestors + key - committed, present & (key >= committed), 0)
        return tl.where(key < committed, entry, ancestor).to(tl.int64), present


@jit
def _unpacked(
    cache: Pointer, start: Value, sight: Value, WIDTH: constexpr, SIDE: constexpr, KEYS: constexpr, SIZE: constexpr,
    BLOCK: constexpr, SPAN: constexpr, PAST: constexpr, PTX: constexpr,
) -> Value:  # fmt: skip
    entry, present = _locate(start, packed.places(SIDE, KEYS, BLOCK), sight, SPAN, PAST)
    return packed.read(cache + entry * WIDTH, present, tl.program_id(0), SIDE, KEYS, SIZE, BLOCK, PTX)


@jit
def _pieces(total: Value) -> Value:
    """Of at most 128 columns. The registers cannot hold a large head's sums beside those of the earlier segments."""
    if total.shape[1] <= 128:
        return (total,)
    else:
        early, late = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
        return _pieces(early) + _pieces(late)


@jit
def _sums(terms: Value) -> Value:
    """Of each row, by adding its halves. A sum of two has one order, however a tile's warps share its keys."""
    if terms.shape[1] == 2:
        return tl.sum(terms, 1)
    else:
        return _sums(tl.sum(terms.reshape(terms.shape[0], 2, terms.shape[1] // 2), 1))


@jit
def _products_in_steps(queries: Pointer, keys: Pointer, present: Value, SIZE: constexpr) -> Value:
    """Of heads at these addresses, 128 columns at a time. An AMD thread cannot hold its share of a large query."""
    products = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, SIZE, 128):
        column = (first + tl.arange(0, 128))[None, :]
        own = tl.load(keys[:, None] + column, present[:, None] & (column < SIZE), 0.0)
        products = tl.dot(tl.load(queries[:, None] + column, column < SIZE, 0.0), tl.trans(own), products)
    return products


@kernel("table_stride", "base", "parts")
def _attend(
    queries: Pointer, cache: Pointer, table: Pointer, table_stride: Value, base: Value, sums: Pointer, stats: Pointer,
    parts: Value, counts: Pointer, block_firsts: Pointer, block_sizes: Pointer, slots: Pointer, positions: Pointer,
    depths: Pointer, lineages: Pointer, run_ends: Pointer, ancestors: Pointer, scale: Value,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr, KEYS: constexpr, PAIRS: constexpr,
    SPAN: constexpr, SPLIT: constexpr, CAUSAL: constexpr, K_SIDE: constexpr, V_SIDE: constexpr, WIDTH: constexpr,
    CAP: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """An item of work is a tile of pairs: with SPLIT over one segment, otherwise over all, merged as they come.

    A tree's runs take their last tiles one after another. So with SPLIT, the segments that hold trees are left to
    twigs: items of only a few rows, and so of few runs.

    All streams take a segment at the same time, so the pages of a common prefix come from memory once, and then from
    the card's cache. Pages that are wholly in the PAST are seen by every row, so they need no masks.
    """
    group: constexpr = HEADS // KV_HEADS
    paired: constexpr = PTX > 0  # a thread holds neighbouring keys. AMD has one tile, and cannot reshape a dot's
    kv_head, index = tl.program_id(0), tl.arange(0, BLOCK)
    inside = (index < SIZE)[None, :]
    blocks, widest = tl.load(counts + _BLOCKS), tl.load(counts + _WIDEST) * group
    tiles = tl.cdiv(widest, PAIRS)
    segments = tl.minimum(_segment_of(tl.load(counts + _LONGEST) - 1, SPAN) + 1, parts)
    all_tiles, branches = blocks * tiles, (tl.load(counts + _RUNS) > tl.load(counts + _WINDOWS)) & SPLIT
    twig_pairs = tl.minimum(tl.maximum(tl.cdiv(2 * blocks * widest, tl.num_programs(1)), _TWIG * group), PAIRS)
    twigs = tl.cdiv(widest, twig_pairs)
    items = all_tiles * segments + tl.where(branches, blocks * twigs, 0)
    for turn in range(tl.program_id(1), items, tl.num_programs(1)):
        item = items - 1 - turn  # the latest segments and rows have the most keys, so they go first
        part, twig = item // all_tiles, branches & (item >= all_tiles * segments)
        place = tl.where(twig, item - all_tiles * segments, item % all_tiles)
        count, most = tl.where(twig, twigs, tiles), tl.where(twig, twig_pairs, PAIRS)
        block, first_pair = place // count, place % count * most
        first = tl.load(block_firsts + block)
        pairs = tl.minimum(tl.load(block_sizes + block) * group, first_pair + most)
        if first_pair < pairs:
            pair = first_pair + tl.arange(0, PAIRS)
            row = first + tl.minimum(pair, pairs - 1) // group
            head = row * HEADS + kv_head * group + pair % group
            position, run_end = tl.load(positions + row), tl.load(run_ends + row)
            newest = position if CAUSAL else tl.load(positions + run_end - 1)  # the last key that it sees
            slot, committed = tl.load(slots + first), tl.load(positions + first) - tl.load(depths + first)
            first_row, end_row = first + first_pair // group, tl.max(row) + 1
            oldest = _oldest(tl.min(position), SPAN)
            await_inputs(PTX)
            query = tl.load(queries + head[:, None] * SIZE + index[None, :], inside, 0.0)

            first_segment, last_segment = _segment_of(oldest, SPAN), _segment_of(tl.max(newest), SPAN)
            if SPLIT:
                origin, newest_segment = _segment_of(_oldest(committed, SPAN), SPAN), _segment_of(committed, SPAN)
                own = tl.where(twig, newest_segment, origin + part)
                last_own = tl.where(twig, last_segment, tl.where(branches & (own >= newest_segment), -1, own))
                first_segment, last_segment = tl.maximum(first_segment, own), tl.minimum(last_segment, last_own)
            for segment in range(first_segment, last_segment + 1):
                peak = tl.full((PAIRS,), _NONE, tl.float32)
                masses = tl.zeros((PAIRS, KEYS // 2) if paired else (PAIRS,), tl.float32)
                total = tl.zeros((PAIRS, BLOCK), tl.float32)
                low = tl.maximum(_segment_start(segment, SPAN), oldest // KEYS * KEYS)
                shared = committed // KEYS * KEYS  # all rows take the tiles before this one together
                run = first_row
                while run < end_row:
                    end, lineage = tl.load(run_ends + run), ancestors + tl.load(lineages + run)
                    reach = tl.load(positions + (tl.minimum(end, end_row) if CAUSAL else end) - 1) + 1
                    sight = table + slot * table_stride, base + slot * SPAN, lineage, oldest, committed, reach
                    for PAST in tl.static_range(0 if SPAN else 1, -1, -1):
                        high = tl.minimum(_segment_start(segment + 1, SPAN), shared if PAST else reach)
                        for start in range(low, high, KEYS):
                            if K_SIDE is None:
                                entry, present = _locate(start, tl.arange(0, KEYS), sight, SPAN, PAST)
                                heads_at = cache + (entry * 2 * KV_HEADS + kv_head) * SIZE
                                at = heads_at[:, None] + index[None, :]
                                keys = tl.load(at, present[:, None] & inside, 0.0)
                            else:
                                keys = _unpacked(cache, start, sight, WIDTH, K_SIDE, KEYS, SIZE, BLOCK, SPAN, PAST, PTX)
                            if PTX == 0 and BLOCK > 256 and K_SIDE is None:
                                scores = _products_in_steps(queries + head * SIZE, heads_at, present, SIZE) * scale
                            else:
                                scores = tl.dot(query, tl.trans(keys)) * scale
                            if CAP > 0:
                                scores = capped(scores, CAP)
                            if not PAST:
                                key = start + tl.arange(0, KEYS)[None, :]
                                visible = (key <= newest[:, None]) & ((run_end == end) | (start < shared))[:, None]
                                if SPAN:
                                    visible &= key > position[:, None] - SPAN
                                scores = tl.where(visible, scores, -float("inf"))

                            new_peak = tl.maximum(peak, tl.max(scores, 1))
                            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                            peak = new_peak
                            if paired:
                                masses = tl.fma(masses, fade[:, None], tl.sum(weights.reshape(PAIRS, KEYS // 2, 2), 2))
                            else:
                                masses = tl.fma(masses, fade, tl.sum(weights, 1))
                            if V_SIDE is None:
                                held = tl.load(at + KV_HEADS * SIZE, present[:, None] & inside, 0.0)
                            else:
                                held = _unpacked(cache, start, sight, WIDTH, V_SIDE, KEYS, SIZE, BLOCK, SPAN, PAST, PTX)
                            total = tl.dot(weights.to(tl.float16), held, total * fade[:, None])
                        low = tl.maximum(low, shared)
                    run = end

                live, mass = pair < pairs, _sums(masses) if paired else masses
                at_part = head * parts + (segment - origin if SPLIT else 0)
                stat, summed = stats + at_part * 2, sums + (at_part * SIZE)[:, None]
                if not SPLIT:
                    earlier = live & (segment > first_segment)
                    tl.debug_barrier()
                    peak, mass, old, new = _merge(
                        tl.load(stat, earlier, _NONE), tl.load(stat + 1, earlier, 0.0), peak, mass
                    )
                    pieces = _pieces(total) if PTX else (total,)  # on AMD, splitting spills more than it saves
                    for piece in tl.static_range(len(pieces)):
                        column = (tl.arange(0, pieces[0].shape[1]) + piece * pieces[0].shape[1])[None, :]
                        before = tl.load(summed + column, earlier[:, None] & (column < SIZE), 0.0)
                        merged = tl.fma(before, old[:, None], pieces[piece] * new[:, None])
                        tl.debug_barrier()
                        tl.store(summed + column, merged, live[:, None] & (column < SIZE))
                else:
                    tl.store(summed + index[None, :], total, live[:, None] & inside)
                tl.store(stat, peak, live)
                tl.store(stat + 1, mass, live)
    await_inputs(PTX)


@kernel("parts")
def _finish(
    sums: Pointer, stats: Pointer, parts: Value, out: Pointer, slots: Pointer, positions: Pointer, depths: Pointer,
    run_ends: Pointer, sinks: Pointer,
    HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr, SPAN: constexpr, SPLIT: constexpr, CAUSAL: constexpr,
    ROTATED: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    row, value = tl.program_id(0), tl.arange(0, _FINISHED * BLOCK)
    own, index = tl.program_id(1) * _FINISHED + value // BLOCK, value % BLOCK
    head = row * HEADS + tl.minimum(own, HEADS - 1)
    position, live = tl.load(positions + row), tl.load(slots + row) >= 0
    newest = position if CAUSAL else tl.load(positions + tl.load(run_ends + row) - 1, live, 0)
    first, last = 0, 0
    if SPLIT:
        origin = _segment_of(_oldest(position - tl.load(depths + row), SPAN), SPAN)
        first, last = _segment_of(_oldest(position, SPAN), SPAN) - origin, _segment_of(newest, SPAN) - origin
    peak, mass = tl.full(head.shape, _NONE, tl.float32), tl.zeros(head.shape, tl.float32)
    total = tl.zeros(head.shape, tl.float32)
    await_inputs(PTX)
    for segment in tl.range(first, last + live.to(tl.int32), loop_unroll_factor=8):
        part = head * parts + segment
        peak, mass, old, new = _merge(peak, mass, tl.load(stats + 2 * part), tl.load(stats + 2 * part + 1))
        total = tl.fma(total, old, tl.load(sums + part * SIZE + index, index < SIZE) * new)
    if sinks is not None:  # last, since a wide round comes with its segments merged already
        peak, mass, old, _ = _merge(peak, mass, tl.load(sinks + tl.minimum(own, HEADS - 1)) * _LOG2_E, 1.0)
        total *= old
    if ROTATED:
        total = packed.rotated(total, ROTATED, 1)
    tl.store(out + head * SIZE + index, total / tl.where(live, mass, 1.0), (own < HEADS) & (index < SIZE))

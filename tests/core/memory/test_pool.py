import random

import pytest
import torch

from lanewise.core.errors import SetupError
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.plan import Capacity, Memory, plan_memory
from lanewise.core.memory.pool import AcceptedPath, StatePool
from lanewise.core.state.kinds import PAGE, Pages, Ring, Slot, Trail
from lanewise.core.state.limits import Limits

LIMITS = Limits(streams=3, context=1000, cache_tokens=1500, rows=200, drafts=0, depth=0, outputs=0)


@pytest.mark.parametrize("kind", [Pages((0, 5), 16), Pages((2,), 16, 4), Pages((1,), 16, 128), Ring((0, 1), 16, 10)])
def test_committed_rows_land_at_their_positions(ops, kind):
    rng, pool = random.Random(0), StatePool([kind], LIMITS, ops)
    pool.close(pool.open(300))
    allocations = [pool.open(700), pool.open(800)]
    layer = pool.layer_pools[kind, kind.layers[-1]]
    while allocations[0].length < 600:
        paths = []
        for allocation, rows in zip(allocations, (range(100), range(100, 200)), strict=True):
            kept = sorted(rng.sample(rows, rng.randint(1, 70)))
            marks = torch.arange(allocation.length, allocation.length + len(kept)) + 1000 * allocation.slot
            layer.data[kept] = marks[:, None].to(layer.data)
            paths += [AcceptedPath(allocation, kept, [], 0)] * (
                allocation.length + len(kept) <= allocation.reserved_tokens
            )
        pool.commit(paths)

    for allocation in allocations:
        if isinstance(kind, Ring):
            positions = range(allocation.length - 10, allocation.length)
            entries = [layer.base + allocation.slot * layer.span + position % layer.span for position in positions]
        else:
            positions = range(kind.stride - 1, allocation.length, kind.stride)
            entries = [int(layer.table[allocation.slot, e // PAGE]) + e % PAGE for e in range(len(positions))]
        assert layer.data[entries, 15].tolist() == [position + 1000 * allocation.slot for position in positions]


@pytest.mark.parametrize("lag", [0, 7])
def test_a_trail_keeps_the_accepted_drafts_and_its_lag_before_them(ops, lag):
    rng, kind, limits = random.Random(0), Trail((0,), 16, lag=lag), Limits(1, 2000, 2000, 32, 5, 5, 0)
    pool = StatePool([kind], limits, ops)
    allocation, trail = pool.open(2000), pool.layer_pools[kind, 0]
    for _ in range(60):
        certain, accepted = rng.choice([1, 1, 3, 20]), rng.randint(0, 5)
        window = Window(allocation, [0] * (certain + 5), range(certain - 1, certain + 4))
        row_map = Batch(32, 0, limits, reach_of([kind]), ops.device).fill([window])
        for row, note in enumerate(row_map.arrangement.notes):
            if note >= 0:
                trail.data[note] = allocation.length + row if row < certain + accepted else -1
        pool.commit([row_map.path(window, certain - 1 + accepted)])

        positions = range(max(allocation.length - accepted - lag, 0), allocation.length)
        assert trail.data[[trail.base + position % trail.span for position in positions], 0].tolist() == [*positions]


def test_fresh_streams_never_share_a_page_and_give_all_back(ops):
    kind, rng, allocations = Pages((0,), 16), random.Random(1), []
    pool = StatePool([kind], LIMITS, ops)
    for _ in range(300):
        if pool.has_room(tokens := rng.randint(1, 1000)):
            allocations.append(pool.open(tokens))
            pool.grow(allocations[-1], tokens)
        else:
            pool.close(allocations.pop(rng.randrange(len(allocations))))
        pages = [page for allocation in allocations for page in allocation.pages[kind]]
        assert len(pages) == len(set(pages))
    for allocation in allocations:
        pool.close(allocation)
    assert (pool.has_room(1500), pool.has_room(1501)) == (True, False)


def test_a_slot_is_zero_for_its_next_stream(ops):
    kind = Slot((0,), 16)
    pool = StatePool([kind], LIMITS, ops)
    pool.layer_pools[kind, 0].data.fill_(7)
    assert not pool.layer_pools[kind, 0].data[pool.open(10).slot].any()


def plan(ops, streams, gib, keeps_prefixes=False):
    def demand(limits):
        return Memory(limits.cache_tokens * 2**20, limits.streams * 2**30)

    return plan_memory(
        [ops], [Capacity("it", demand, gib * 2**30, ops.kind == "cpu")], streams, 2048, 0, keeps_prefixes
    )


def test_streams_share_as_much_cache_as_fits(ops):
    assert plan(ops, 4, 100).cache_tokens == 4 * 2048
    assert plan(ops, 4, 7).cache_tokens == 3072


def test_kept_prefixes_get_room_beside_a_lone_stream_but_a_cpu_spares_half(ops):
    def tokens(gib):
        return plan(ops, 1, gib, keeps_prefixes=True).cache_tokens

    assert (tokens(100), tokens(8), tokens(3)) == (4 * 2048, 3072 if ops.kind == "cpu" else 7168, 2048)


@pytest.mark.parametrize(
    ("gib", "advice"),
    [
        (5, "--context 1024 or --parallel 3"),
        (3, "--parallel 1"),
        (2, "--context 1024 --parallel 1"),
        (1, "only a smaller model"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_size_that_would(ops, gib, advice):
    with pytest.raises(SetupError, match=f"needs 6.00 GiB .* {gib}.00 GiB is free; {advice} would fit"):
        plan(ops, 4, gib)

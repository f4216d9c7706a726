"""What block drafters ask of attention: rows that see their whole window, and keys and values without queries."""

from dataclasses import replace

import pytest
import torch

from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Attention
from lanewise.core.lanes.window import Window
from lanewise.core.state.kinds import Pages, Ring
from tests.support.kernels import randn, relative_error, tolerance
from tests.support.networks import Stage

pytestmark = pytest.mark.interpreter

HEADS, SIZE = [4, 2, 2], 32  # of queries, keys and values
WIDTH = 2 * HEADS[1] * SIZE


@pytest.fixture
def attention(ops):
    norms = [(1 + 0.2 * randn(SIZE, seed=seed)).to(ops.device) for seed in (1, 2)]
    return Attention((1e4 ** -torch.linspace(0, 1, SIZE // 2)).to(ops.device), *norms, eps=1e-6, causal=False)


def expected_of_block(heads, committed, attention, window):
    q, k, v = heads.split(HEADS, 1)
    q, k = reference.turn(q, attention.q_norm, attention)[committed:], reference.turn(k, attention.k_norm, attention)
    age = torch.arange(committed, len(heads))[:, None] - torch.arange(len(heads))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * SIZE**-0.5
    weights = scores.masked_fill(age >= (window or len(heads)), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.double().repeat_interleave(2, 1)).flatten(1)


@pytest.mark.parametrize("window", [0, 5, 40])
def test_a_row_that_is_not_causal_sees_its_whole_window(ops, attention, window):
    kind = Ring((0,), WIDTH, window) if window else Pages((0,), WIDTH)
    stage = Stage(ops, [kind])
    lengths = {
        stage.allocation(): pair for pair in [(0, 7), (57, 16), (250, 16)]
    }  # the blocks cross a tile and a segment
    heads = {
        allocation: randn(sum(pair), sum(HEADS), SIZE, seed=allocation.slot) for allocation, pair in lengths.items()
    }

    layout = stage.lay_out(
        *(Window(allocation, [0] * committed) for allocation, (committed, _) in lengths.items() if committed)
    )
    _, k, v = stage.padded(*(heads[allocation][:committed] for allocation, (committed, _) in lengths.items())).split(
        HEADS, 1
    )
    ops.remember(k, v, attention, stage.pools[kind, 0], layout)
    stage.commit()

    layout = stage.lay_out(*(Window(allocation, [0] * block) for allocation, (_, block) in lengths.items()))
    q, k, v = stage.padded(*(heads[allocation][allocation.length :] for allocation in lengths)).split(HEADS, 1)
    results = ops.attend(q, k, v, attention, stage.pools[kind, 0], layout)
    expected = torch.cat(
        [expected_of_block(heads[allocation], allocation.length, attention, window) for allocation in lengths]
    )
    assert max(map(relative_error, results, expected)) < tolerance(ops)


def test_remembering_writes_the_bits_that_attending_does_and_no_others(ops, attention):
    kind, rows = Pages((0,), WIDTH), 9
    stage = Stage(ops, [kind])
    layout, pool = stage.lay_out(Window(stage.allocation(), [0] * rows)), stage.pools[kind, 0]
    other = replace(pool, data=pool.data.clone())
    q, k, v = stage.padded(randn(rows, sum(HEADS), SIZE)).split(HEADS, 1)
    ops.attend(q, k, v, attention, other, layout)
    ops.remember(k, v, attention, pool, layout)
    assert torch.equal(pool.data[:rows], other.data[:rows])
    assert pool.data[pool.base :].isnan().all()

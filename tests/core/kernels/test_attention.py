import random

import pytest
import torch

from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Attention
from lanewise.core.state.kinds import Pages, Ring
from tests.support.kernels import TOKENS, Rounds, by_sequence, randn, relative_error, tolerance


class Heads:
    """Each token has its own query, key and value."""

    def __init__(self, ops, heads, kv_heads, size, window, context=1024):
        self.table, self.sizes, self.window = (
            randn(TOKENS, heads + 2 * kv_heads, size),
            [heads, kv_heads, kv_heads],
            window,
        )
        norms = [(1 + 0.2 * randn(size, seed=seed)).to(ops.device) for seed in (1, 2)] if size > 64 else []
        self.attention = Attention((1e4 ** -torch.linspace(0, 1, size // 4)).to(ops.device), *norms, eps=1e-6)
        kind = Ring((0,), 2 * kv_heads * size, window) if window else Pages((0,), 2 * kv_heads * size)

        def attend(tokens, pools, layout):
            q, k, v = self.table.to(ops.device)[tokens].split(self.sizes, 1)
            return ops.attend(q, k, v, self.attention, pools[kind, 0], layout)

        self.rounds = Rounds(ops, [kind], attend, context)

    def expected(self, tokens):
        return reference.attend(*self.table[list(tokens)].split(self.sizes, 1), self.attention, self.window)


@pytest.mark.interpreter
@pytest.mark.parametrize(("shape", "window"), [((3, 1, 48), 0), ((2, 2, 128), 40)])
def test_chunks_and_trees_follow_the_reference(ops, shape, window):
    heads = Heads(ops, *shape, window)
    for tokens, rows in by_sequence(heads.rounds.run([280, 9], seed=3, chunk=150, drafts=6)):
        expected = heads.expected(tokens)
        assert max(relative_error(result, expected[position]) for position, result in rows) < tolerance(ops)


@pytest.mark.interpreter
@pytest.mark.parametrize("window", [0, 100])
def test_a_long_chunk_follows_the_reference(ops, window):
    heads, tokens = Heads(ops, 1, 1, 32, window), random.Random(0).choices(range(TOKENS), k=300)
    assert relative_error(heads.rounds.whole(tokens), heads.expected(tokens)) < tolerance(ops)


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("shape", [(9, 3, 64), (10, 1, 128), (6, 1, 256)])
def test_a_row_has_the_same_bits_in_any_chunk_tree_or_company(ops, shape, window):
    heads = Heads(ops, *shape, window)
    for tokens, rows in by_sequence(heads.rounds.run([600, 130, 40], seed=window, chunk=90)):
        whole = heads.rounds.whole(tokens)
        assert all(torch.equal(result, whole[position]) for position, result in rows)


@pytest.mark.gpu
def test_segments_that_have_grown_keep_the_bits(ops):
    heads = Heads(ops, 2, 1, 64, 0, context=18_000)
    tokens, rows = max(by_sequence(heads.rounds.run([17_000], 0, chunk=400, drafts=0)), key=lambda found: len(found[0]))
    whole = heads.rounds.whole(tokens)
    assert all(torch.equal(result, whole[position]) for position, result in rows)
    assert relative_error(whole[:9000], heads.expected(tokens[:9000])) < tolerance(ops)


@pytest.mark.interpreter
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(ops, part):
    heads = Heads(ops, 1, 1, 32, 0)
    heads.table[7, part, 3] = torch.nan
    broken = heads.rounds.whole([1, 2, 3, 7, 4]).isnan().any(1)
    assert broken.tolist() == [False, False, False, True, True]

"""Which blocks are seen, the kernels that attend to them, and the scores that come of it."""

import math

import pytest
import torch

from lanewise.core.compression import reading, sparse
from lanewise.core.compression.sparse import BLOCK, choose_blocks
from lanewise.core.family import family_of
from lanewise.core.kernels import reference
from lanewise.core.weights.source import open_checkpoint
from tests.families.qwen3.models import tiny_qwen3
from tests.support.kernels import randn, relative_error, tolerance
from tests.support.models import random_tokens, reference_model


def seen_by(seen):
    return seen.nonzero()[:, 0].tolist()


def test_a_block_sees_the_first_the_nearest_and_the_strong():
    means = torch.zeros(2, 20, 16)
    means[0, 7], means[0, 9], means[0, 11], means[1, 5] = 2.0, 1.6, 1.4, 2.0  # logits of 8, 6.4 and 5.6
    seen = choose_blocks(torch.ones(2 * BLOCK, 4, 16), means, range(19, 20))
    assert seen_by(seen[0, 0]) == [0, 1, 7, 9, 15, 16, 17, 18]
    assert seen_by(seen[1, 0]) == [0, 1, 5, 15, 16, 17, 18]
    assert seen[:, 1].all()


def test_blocks_that_are_all_alike_are_bounded_in_number():
    seen = choose_blocks(torch.ones(BLOCK, 2, 16), torch.ones(1, 100, 16), range(0))
    assert seen.sum() == sparse.MOST
    assert {0, 1, 96, 97, 98, 99} <= set(seen_by(seen[0, 0]))


@pytest.mark.interpreter
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 2, 128), (3, 1, 48)])
def test_attention_reads_the_listed_blocks_and_no_others(ops, heads, kv_heads, size):
    q, k, v = (
        randn(*shape, size, seed=seed).to(ops.cache_type)
        for seed, shape in enumerate([(2 * BLOCK, heads), (kv_heads, 6 * BLOCK), (kv_heads, 6 * BLOCK)])
    )
    seen = torch.tensor([[[1, 0, 0, 1, 0], [1, 0, 1, 0, 1]], [[0, 0, 1, 1, 0], [0, 0, 0, 0, 1]]])[:kv_heads].bool()
    visible = seen.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2).tril(3 * BLOCK)
    keys, values = (x[:, : 5 * BLOCK].transpose(0, 1).double() for x in (k, v))
    logits = reference.scores(q.double(), keys).masked_fill(~visible.repeat_interleave(heads // kv_heads, 0), -math.inf)
    expected = torch.einsum("hqk,khd->qhd", logits.softmax(2), values.repeat_interleave(heads // kv_heads, 1))

    for x in (k, v):
        x[:, BLOCK : 2 * BLOCK] = x[:, 5 * BLOCK :] = math.nan
    got = ops.own_kernels("lanewise.core.compression").attend(ops, *(x.to(ops.device) for x in (q, k, v, seen)))
    assert relative_error(got, expected.flatten(1)) < tolerance(ops)


def test_the_kernel_compiles_for_hopper_and_fits():
    pytest.importorskip("triton")
    from lanewise.core.contract.binaries import _findings, _of_triton
    from lanewise.core.contract.rigs import Rig, shared_bytes

    ops, cache = Rig(None, "sm_90").ops, torch.zeros(8, BLOCK, 128).half()
    ops.own_kernels("lanewise.core.compression").attend(
        ops, torch.zeros(BLOCK, 16, 128).half(), cache, cache, torch.ones(8, 1, 1).bool()
    )
    assert not list(_findings(_of_triton(ops.chip.binaries[-1]), shared_bytes("sm_90"), 0))


@pytest.fixture(scope="module")
def scorer(ops, tmp_path_factory):
    """In steps of 256 rows, and sections of 1,024."""
    folder = tiny_qwen3(tmp_path_factory.mktemp("scorer"), max_position_embeddings=1024)
    checkpoint = open_checkpoint(str(folder))
    return folder, family_of(checkpoint).load(checkpoint, ops)


def scores_of(model, tokens):
    steps = reading.read(model, tokens)
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def reference_scores(folder, sections):
    """From transformers' queries and keys, after their norms."""
    model, queries, keys = reference_model(folder, torch.float32, "cpu"), [], []
    for layer in model.model.layers:
        layer.self_attn.q_norm.register_forward_hook(lambda _, __, out: queries.append(out[0]))
        layer.self_attn.k_norm.register_forward_hook(lambda _, __, out: keys.append(out[0]))
    with torch.no_grad():
        for section in sections:
            model(torch.tensor([section]))
    layers = len(model.model.layers)
    logits = torch.cat([reference.scores(q[-8:], torch.cat(keys[i::layers])) for i, q in enumerate(queries[-layers:])])
    unseen = ~torch.ones(logits.shape[1:]).bool().tril(logits.shape[2] - 8)
    return logits.masked_fill(unseen, -math.inf).softmax(2).amax(0).mean(0)


@pytest.mark.parametrize("sections", [[259], [256, 800]], ids=["one section", "two sections"])
def test_a_score_is_the_last_tokens_attention_without_positions(ops, scorer, sections):
    folder, model = scorer
    parts = [random_tokens(count, seed) for seed, count in enumerate(sections)]
    scores = scores_of(model, [token for part in parts for token in part])
    assert relative_error(scores, reference_scores(folder, parts)) < 4 * tolerance(ops)


def test_long_prompts_skip_blocks_but_not_for_their_last_two(scorer, monkeypatch):
    counts = []

    def counted(*arguments):
        counts.extend((seen := choose_blocks(*arguments)).sum(2)[0].tolist())
        return seen

    monkeypatch.setattr(sparse, "choose_blocks", counted)
    monkeypatch.setattr(sparse, "MOST", 4)
    monkeypatch.setattr(sparse, "SPARSE_FROM", 850)
    for length, expected in {849: [1, 2, 3, 4, 5, 6, 7, 8], 850: [1, 2, 3, 4, 4, 6, 7, 4]}.items():
        counts.clear()
        scores_of(scorer[1], random_tokens(length))
        assert counts == expected * 2


@pytest.mark.gpu
def test_the_longest_prompt_stays_within_its_planned_memory(ops, tmp_path):
    checkpoint = open_checkpoint(str(tiny_qwen3(tmp_path, max_position_embeddings=40960, head_dim=128)))
    model = family_of(checkpoint).load(checkpoint, ops)
    torch.cuda.reset_peak_memory_stats()
    before, tokens = torch.cuda.memory_allocated(), random_tokens(reading.LONGEST)
    assert torch.equal(scores_of(model, tokens), scores_of(model, tokens))
    assert torch.cuda.max_memory_allocated() - before <= reading.peak_bytes(model)

"""Scoring a text gives the logprobs that generating it gave, and choices share a prefill."""

from dataclasses import replace

import pytest
import torch

from lanewise.core.lanes.prompt_scorer import PromptScorer
from lanewise.core.lanes.window import Targets, Window
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens


@pytest.fixture(scope="module", params=[tiny_llama, tiny_qwen35], ids=["pages", "recurrent"])
def lanes(request, tmp_path_factory, device):
    target = request.param(tmp_path_factory.mktemp("model"))
    return assemble(Options(str(target), device=device, context=1024, parallel=4, no_drafts=True))


@pytest.fixture(scope="module")
def generated(lanes):
    sampling = Sampling(1, temperature=1.5, top_k=50, presence_penalty=0.5)
    return solo(lanes, [Request((1, 2, 3), sampling, 300, ignore_eos=True)])[0]


def scored(tokens, first=1, **fields):
    return Request(tuple(tokens), Sampling(0), **{"max_tokens": 0, "score_from": first} | fields)


def updates_of(lanes, request):
    lanes.submit(0, request)
    updates = []
    while lanes.busy:
        updates += lanes.advance()
    return updates


@pytest.mark.parametrize("rows", [7, 24, None])
def test_scores_are_the_logprobs_of_generating_beside_any_other_streams(lanes, generated, rows):
    others = [
        Request(tuple(random_tokens(30)), Sampling(2), 20),
        scored(random_tokens(90, 1), 40, prompt_logprobs=3),
        scoring(random_tokens(70, 2)),
    ]
    *beside, found = trace(rescheduled(lanes, rows=rows), [*others, scored(generated.sequence, 3)], [0, 1, 1, 2])
    assert found.logprobs == generated.logprobs
    assert [each.logprobs for each in beside] == [each.logprobs for each in solo(lanes, others)]


def test_a_reply_follows_its_scored_prompt(lanes):
    plain = Request(tuple(random_tokens(40)), Sampling(3), 8, ignore_eos=True)
    alone, both, prompt = solo(lanes, [plain, replace(plain, score_from=1), scored(plain.prompt)])
    assert (both.tokens, both.logprobs, len(prompt.logprobs)) == (alone.tokens, prompt.logprobs + alone.logprobs, 39)


def test_ranks_and_the_likeliest_tokens_follow_the_logits(lanes):
    request = Request((1, 2, 3), Sampling(5), 20, ignore_eos=True, top_logprobs=4)
    drawn = updates_of(rescheduled(lanes), request)
    (plain,) = solo(lanes, [request])
    scores = [
        s for u in updates_of(rescheduled(lanes), scored(plain.sequence, 3, prompt_logprobs=4)) for s in u.prompt_scores
    ]
    assert [score.top for score in scores] == [top for update in drawn for top in update.top_logprobs]
    ranks = [1 + int((row > row[token]).sum()) for row, token in zip(plain.logits.values(), plain.tokens, strict=True)]
    assert [score.rank for score in scores] == ranks
    assert min(ranks) <= 4 < max(ranks)


def test_a_wide_round_holds_no_more_logits_than_were_planned(lanes, generated, monkeypatch):
    model, limits, heights = lanes.runner.model, lanes.runner.limits, []
    head = type(model).head
    monkeypatch.setattr(type(model), "head", lambda self, x: heights.append(len(x)) or head(self, x))
    served = rescheduled(lanes)
    trace(served, [scored(generated.sequence * 3)])
    assert max(heights) == limits.outputs < limits.rows
    assert served.stats().totals.rounds == -(-909 // limits.rows)


@pytest.mark.parametrize("cached", [False, True])
def test_a_paused_stream_scores_each_token_once(lanes, generated, cached):
    lanes.cache.clear()
    served = rescheduled(lanes, rows=100, cached=cached)
    (found,) = trace(served, [scored(generated.sequence, 3)], pauses=[0, 2])
    assert (found.logprobs, served.stats().totals.pauses) == (generated.logprobs, 2)


def test_scoring_resumes_from_the_cache_only_before_the_rows_that_it_needs(lanes, generated):
    lanes.cache.clear()
    served, tokens = rescheduled(lanes, cached=True), generated.sequence
    for first, cached in [(200, 0), (200, 199), (3, 0 if lanes.runner.pool.snapshot_bytes else 2)]:
        (found,) = trace(served, [scored(tokens, first, checkpoints=(first - 1,))])
        assert (found.logprobs, found.finish.cached_tokens) == (generated.logprobs[first - 3 :], cached)


@pytest.mark.parametrize("length", [5, 150])
def test_choices_share_one_prefill_and_each_is_the_reply_of_its_seed(lanes, length):
    lanes.cache.clear()
    request = Request(tuple(random_tokens(length)), Sampling(9), 6, ignore_eos=True, checkpoints=(length - 3,))
    choices = [request.choice(index) for index in range(6)]  # more than there are streams
    together = trace(rescheduled(lanes, cached=True), choices)
    assert [found.finish.cached_tokens for found in together] == [0] + [length - 1] * 5
    assert [difference(*pair) for pair in zip(together, solo(lanes, choices), strict=True)] == [None] * 6
    assert (choices[0], len({tuple(found.tokens) for found in together})) == (request, 6)


def test_neighbouring_seeds_have_no_choice_in_common():
    seeds = {Request((1,), Sampling(seed)).choice(index).sampling.seed for seed in range(32) for index in range(32)}
    assert len(seeds) == 32 * 32


class Given:
    """A model whose head passes its rows on as logits."""

    def __init__(self, ops, vocab):
        self.ops, self.vocab, self.head = ops, vocab, lambda x: x


@pytest.mark.interpreter
def test_ties_go_to_the_lower_id_and_share_a_rank_in_every_slice(ops):
    logits = torch.tensor([[0.0, 2, 1, 2, 1, -torch.inf]]).repeat(7, 1).to(ops.device)
    windows = [Window(None, [0] * 2), Window(None, [0] * 5, targets=Targets([3, 4, 0, 5], row=1, top=3))]
    _, scores = PromptScorer(Given(ops, 6), outputs=3).score(logits, windows, held=1).values()
    assert [score.rank for score in scores] == [1, 3, 5, 6]
    assert [[token for token, _ in score.top] for score in scores] == [[1, 3, 2]] * 4
    expected = logits[0].log_softmax(0)[[3, 4, 0, 5]].cpu()
    torch.testing.assert_close(torch.tensor([score.logprob for score in scores]), expected)

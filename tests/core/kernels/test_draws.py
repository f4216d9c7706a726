import math

import pytest
import torch

from lanewise.core.kernels import reference
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import Allocation
from lanewise.core.messages.request import Sampling
from lanewise.core.state.limits import Limits
from tests.support.kernels import randn

FILTERS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.95},
    {"top_k": 1},
    {"temperature": 2, "top_k": 2500},
    {"top_p": 0.6},
    {"top_p": 0},
    {"temperature": 1.5, "min_p": 0.05},
]


def draw(ops, logits, sampling, window=None, prompt=(), reply=()):
    """Draws for consecutive positions from 100 on, unless a window says otherwise."""
    rows, vocab = logits.shape
    sampler = Sampler(2, vocab, ops.device)
    sampler.open(1, sampling, prompt)
    sampler.count(1, reply)
    batch = Batch(rows, rows, Limits(2, 10**6, 10**6, rows, 8, 8, rows), 0, ops.device)
    batch.fill([window or Window(Allocation(1, 10**6, length=100), [0] * rows, outputs=rows)])
    return ops.draw(logits.to(ops.device), sampler.tables, batch.layout)


def expected_token(logits, sampling, position):
    if not sampling.temperature:
        return int(logits.argmax())
    scores = logits / sampling.temperature
    kept = reference.kept(scores, sampling.top_k, sampling.top_p, sampling.min_p)
    return int((scores + reference.noise(sampling.seed, position, len(logits))).masked_fill(~kept, -math.inf).argmax())


@pytest.mark.parametrize("settings", FILTERS, ids=str)
@pytest.mark.parametrize("vocab", [pytest.param(3000, marks=pytest.mark.interpreter), 248_320])
def test_a_draw_is_the_references(ops, settings, vocab):
    logits, sampling = randn(4, vocab) * torch.tensor([[0.5], [1], [3], [6]]), Sampling(2**63 + 5, **settings)
    draws = draw(ops, logits, sampling)
    tokens = [expected_token(row, sampling, 100 + index) for index, row in enumerate(logits)]
    assert draws.tokens.tolist() == tokens
    expected = logits.double().log_softmax(1)[range(4), tokens]
    torch.testing.assert_close(draws.logprobs.cpu().double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("settings", [{"top_k": 6}, {"top_p": 0.8}, {"temperature": 1.6, "min_p": 0.1}], ids=str)
def test_draws_follow_the_filtered_distribution(ops, settings):
    logits, sampling, count = 2 * randn(64), Sampling(11, **settings), 8000
    scores = logits / sampling.temperature
    kept = reference.kept(scores, sampling.top_k, sampling.top_p, sampling.min_p)
    seen = draw(ops, logits.repeat(count, 1), sampling).tokens.cpu().bincount(minlength=64)
    expected = count * scores[kept].softmax(0)
    assert seen[~kept].sum() == 0
    chi_square, freedom = ((seen[kept] - expected) ** 2 / expected).sum(), kept.sum() - 1
    assert torch.special.gammaincc(freedom / 2, chi_square / 2) > 0.001


@pytest.mark.interpreter
def test_ties_go_to_the_lower_id(ops):
    logits = torch.zeros(1, 5000)
    logits[0, [4500, 2100, 2101]] = 1
    assert draw(ops, logits, Sampling(0, temperature=0)).tokens.tolist() == [2100]


@pytest.mark.interpreter
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5, "top_p": 0.5}], ids=str)
def test_logits_that_are_not_finite_give_no_token(ops, settings):
    logits = torch.full((4, 3000), -math.inf)
    logits[:3, 9] = 1
    logits[0, 2999], logits[1, 5] = math.nan, math.inf
    assert draw(ops, logits, Sampling(0, **settings)).tokens.tolist() == [-1, -1, 9, -1]


@pytest.mark.interpreter
def test_penalties_follow_each_rows_own_path(ops):
    logits = torch.zeros(5, 300)
    logits[:, 1:6] = torch.tensor([9.0, 5.9, 5.0, 4.9, 3.0])
    sampling = Sampling(0, 0, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={5: 1.75})
    window = Window(Allocation(1, 999, length=10), [2, 3, 4, 5, 4], [0, 1, 2, 0], outputs=5)
    # The prompt halves token 1 to 4.5, the reply takes 2 to 2.2, and the bias lifts 5 to 4.75.
    assert draw(ops, logits, sampling, window, prompt=[1], reply=[2]).tokens.tolist() == [3, 4, 5, 1, 3]

import itertools
import math
import random

import numpy as np
import pytest
import torch

from lanewise.core.drafters.candidates import WIDTH, Candidates, Confidence, best_first, candidates
from lanewise.core.drafters.likeliest import likeliest
from lanewise.core.kernels import reference
from lanewise.core.lanes.drafts import walk
from lanewise.core.messages.request import Sampling
from tests.support.kernels import randn

FORKED = Candidates(np.array([[1, 2], [3, 4], [5, 6]]), np.full((3, 2), 0.4), np.array([[2, 1], [3, 3], [3, 3]]))


def paths_of(forest):
    paths = {None: ()}
    for node, parent in walk(forest):
        paths[node] = (*paths[parent], node.token)
    return {path: node.chance for node, path in paths.items() if node}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("budget", [1, 7, 30, 500])
def test_a_tree_holds_the_likeliest_prefixes(seed, budget):
    rng = random.Random(seed)
    chances = [sorted((rng.random() / 3 for _ in range(3)), reverse=True) for _ in range(4)]
    prefixes = [path for depth in range(1, 5) for path in itertools.product(range(3), repeat=depth)]
    expected = {path: math.prod(chances[depth][rank] for depth, rank in enumerate(path)) for path in prefixes}
    best = dict(sorted(expected.items(), key=lambda item: -item[1])[:budget])
    guesses = Candidates(np.array([[0, 1, 2]] * 4), np.array(chances))
    assert paths_of(best_first(guesses, guesses.beliefs, budget, 9)) == pytest.approx(best)


@pytest.mark.parametrize(("deepest", "below"), [(1, set()), (2, {(1, 5), (1, 6), (2, 3), (2, 4)})])
def test_each_guess_is_followed_by_its_own_row_down_to_a_depth(deepest, below):
    assert set(paths_of(best_first(FORKED, FORKED.beliefs, 9, deepest))) == {(1,), (2,)} | below


@pytest.mark.parametrize(("actual", "rows"), [([1, 5, 7], [0, 2]), ([2, 9], [0, 1]), ([9, 3], [0])])
def test_only_the_rows_on_a_replys_own_path_are_judged(actual, rows):
    assert FORKED.along(actual).tokens.tolist() == FORKED.tokens[rows].tolist()


def test_the_known_noise_lets_a_drafter_guess_the_same_sample(ops):
    logits, sampling = 3 * randn(300, 100), Sampling(-5)
    draws = torch.stack([row + reference.noise(-5, position, 100) for position, row in enumerate(logits)]).argmax(1)
    found = likeliest(ops, logits.to(ops.device), WIDTH)
    guessed = candidates(found, [(sampling, position) for position in range(300)]).tokens[:, 0]
    assert (guessed == draws.numpy()).mean() > 1.5 * (logits.argmax(1) == draws).float().mean()


@pytest.mark.parametrize("vocab", [100, 1280])
def test_greedy_guesses_are_the_highest_logits_in_order(ops, vocab):
    logits = randn(5, vocab)
    found = likeliest(ops, logits.to(ops.device), WIDTH)
    assert candidates(found, [(Sampling(1, 0), 7)] * 5).tokens.tolist() == logits.topk(8).indices.tolist()


def test_an_overconfident_drafter_comes_to_be_believed_as_far_as_it_is_right():
    rng, confidence = random.Random(0), Confidence()
    guesses = Candidates(np.array([[1, 2]]), np.array([[0.9, 0.1]]))
    assert confidence.chances(guesses).tolist() == [[0.9, 0.1]]
    for _ in range(600):
        confidence.learn(guesses, rng.choices([1, 2, 3], [0.4, 0.2, 0.4]))
    assert confidence.chances(guesses)[0] == pytest.approx([0.4, 0.2], abs=0.07)

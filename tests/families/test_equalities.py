"""The promise, on every row's logits: drafted = plain, concurrent = solo, prefill = decode."""

import random
from dataclasses import replace

import pytest
import torch

from lanewise.core.lanes.window import Window
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.support.suite import cases

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0.6, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3},
]
TINY = cases(lambda models: models.makers(models.state_variants))
FULL_SIZE = cases(lambda models: {**models.real, **{name: name for name in models.synthetic}}, pytest.mark.gpu)


@pytest.fixture(scope="module", params=TINY + FULL_SIZE)
def lanes(request, tmp_path_factory, device):
    model = request.param
    source = (
        {"synthetic": model} if isinstance(model, str) else {"target": str(model(tmp_path_factory.mktemp("model")))}
    )
    return assemble(Options(**source, device=device, context=4096))


def random_requests(lanes, seed, count):
    """Prompts on either side of a page and of an attention segment, and replies that cross them."""
    rng = random.Random(seed)
    return [
        Request(
            tuple(rng.choices(range(lanes.summary.vocab), k=rng.choice([1, 2, 5, 50, 63, 120, 245]))),
            Sampling(rng.getrandbits(64), **SAMPLINGS[(seed + index) % len(SAMPLINGS)]),
            max_tokens=rng.randint(12, 30),
            ignore_eos=True,
        )
        for index in range(count)
    ]


@pytest.mark.parametrize("branches", [False, True], ids=["chains", "trees"])
@pytest.mark.parametrize(("seed", "streams"), [(0, 1), (1, 1), (2, 2), (3, 8)])
def test_drafted_equals_plain(lanes, seed, streams, branches, monkeypatch):
    requests = random_requests(lanes, seed, streams)
    plain = solo(lanes, requests)
    paths, verify = [], Window.verify
    monkeypatch.setattr(Window, "verify", lambda window, draws: paths.append([*verify(window, draws)]) or paths[-1])
    for script in range(seed, seed + 4):  # one short reply may never leave the trunk
        drafter = ScriptedDrafter([found.tokens for found in plain], lanes.summary.vocab, script, branches)
        drafted = trace(rescheduled(lanes, [drafter]), requests)
        for got, expected in zip(drafted, plain, strict=True):
            assert difference(got, expected) is None
        if (took_a_side_branch := any(path[-1] - path[0] >= len(path) for path in paths)) == branches:
            break
    assert took_a_side_branch == branches
    assert 0 < sum(got.finish.accepted for got in drafted) < sum(got.finish.drafted for got in drafted)


def test_rejected_rows_have_the_logits_of_their_own_paths(lanes):
    requests = random_requests(lanes, 4, 1)
    (plain,) = solo(lanes, requests)
    (drafted,) = trace(rescheduled(lanes, [ScriptedDrafter([plain.tokens], lanes.summary.vocab, 4)]), requests)
    rejected = sorted(drafted.logits.keys() - plain.logits.keys())
    for context in random.Random(0).sample(rejected, 6):
        (scored,) = solo(lanes, [scoring(context)])
        assert torch.equal(drafted.logits[context], scored.logits[context])


@pytest.mark.parametrize("seed", range(3))
def test_concurrent_equals_solo(lanes, seed):
    rng, requests = random.Random(seed), random_requests(lanes, 10 + seed, 11)
    arrivals = [rng.randrange(25) for _ in requests]
    together = trace(rescheduled(lanes, rows=rng.choice([7, 40, 300])), requests, arrivals)
    for got, expected in zip(together, solo(lanes, requests), strict=True):
        assert difference(got, expected) is None


@pytest.mark.parametrize("rows", [1, 3, 17, 64, None])
def test_prefill_equals_decode(lanes, rows):
    request = replace(random_requests(lanes, 20, 1)[0], prompt=(1, 2, 3), max_tokens=70 if rows == 1 else 280)
    (decoded,) = solo(lanes, [request])
    (scored,) = trace(rescheduled(lanes, rows=rows), [replace(scoring(decoded.sequence), score_from=3)])
    assert difference(scored, decoded) is None
    assert scored.logprobs == decoded.logprobs


def test_a_long_prompt_gives_the_same_reply_at_any_chunk_size(lanes):
    prompt = tuple(random.Random(0).choices(range(lanes.summary.vocab), k=2500))
    request = Request(prompt, Sampling(7), max_tokens=4, ignore_eos=True)
    (whole,) = solo(lanes, [request])
    for rows in (16, 100, 250, 700):
        (chunked,) = trace(rescheduled(lanes, rows=rows), [request])
        assert difference(chunked, whole) is None

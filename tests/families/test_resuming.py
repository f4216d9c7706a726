"""Resumed = fresh on every row's logits, for each family's kinds of state, from memory and from disk."""

import random
from dataclasses import replace

import pytest
import torch

from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.support.suite import cases

TINY = cases(lambda models: models.makers(models.state_variants))
FULL_SIZE = cases(lambda models: {**models.real, **{name: name for name in models.synthetic}}, pytest.mark.gpu)


@pytest.fixture(scope="module", params=TINY + FULL_SIZE)
def options(request, tmp_path_factory, device):
    model = request.param
    source = (
        {"synthetic": model} if isinstance(model, str) else {"target": str(model(tmp_path_factory.mktemp("model")))}
    )
    return Options(**source, device=device, context=1024)


@pytest.fixture(scope="module")
def lanes(options):
    return assemble(options)


def turns(lanes, requests, seed, drafted):
    """Each request's trace through the cache, once it is known to be the fresh one."""
    fresh = solo(lanes, requests)
    drafters = [ScriptedDrafter([found.tokens for found in fresh], lanes.summary.vocab, seed)] * drafted
    resumed = trace(rescheduled(lanes, drafters, cached=True), requests)
    assert [difference(*pair) for pair in zip(resumed, fresh, strict=True)] == [None] * len(requests)
    return resumed


def asking(rng, lanes, start, more):
    prompt = (*start, *rng.choices(range(lanes.summary.vocab), k=more))
    return Request(prompt, Sampling(rng.getrandbits(32), rng.choice([0, 1])), rng.randint(5, 20), ignore_eos=True)


def test_a_prefix_on_disk_is_resumed_after_a_restart(options, tmp_path):
    """This runs before `lanes` is loaded, since a card may hold only one copy of a model."""
    rng, options = random.Random(1), replace(options, kv_cache_dir=str(tmp_path), context=512)
    lanes = assemble(options)
    before = [past.sequence for past in turns(lanes, [asking(rng, lanes, (), n) for n in (200, 300)], 0, drafted=True)]
    lanes.close()
    del lanes

    lanes = assemble(options)
    found = turns(lanes, [asking(rng, lanes, past, 9) for past in before], 1, drafted=True)
    assert [now.finish.cached_tokens for now in found] == [len(past) - 1 for past in before]


@pytest.mark.parametrize("drafted", [False, True], ids=["plain", "drafted"])
@pytest.mark.parametrize("streams", [1, 8])
def test_a_next_turn_computes_only_what_is_new(lanes, streams, drafted):
    lanes.cache.clear()
    rng = random.Random(streams)
    found = turns(lanes, [asking(rng, lanes, (), rng.choice([2, 50, 245])) for _ in range(streams)], 0, drafted)
    for turn in range(2):
        before = [past.sequence for past in found]
        found = turns(lanes, [asking(rng, lanes, past, rng.choice([0, 1, 70])) for past in before], turn, drafted)
        assert [now.finish.cached_tokens for now in found] == [len(past) - 1 for past in before]


def test_a_turn_whose_reply_was_dropped_resumes_from_a_checkpoint(lanes):
    lanes.cache.clear()
    rng = random.Random(0)
    first = replace(asking(rng, lanes, (), 200), checkpoints=(64, 190))
    turns(lanes, [first], 0, drafted=True)
    found = turns(lanes, [asking(rng, lanes, first.prompt[:kept], 30) for kept in (64, 190)], 0, drafted=True)
    assert [now.finish.cached_tokens for now in found] == [64, 190]


@pytest.mark.parametrize("drafted", [False, True])
def test_a_reply_goes_on_from_given_tokens_with_the_same_logits(lanes, drafted):
    rng = random.Random(2)
    requests = [asking(rng, lanes, (), more) for more in (1, 40, 150)]
    requests[1] = replace(requests[1], sampling=Sampling(3, presence_penalty=1.5, frequency_penalty=1))
    whole = solo(lanes, requests)
    cuts = [rng.randrange(1, len(found.tokens)) for found in whole]
    moved = [replace(found.request, given=tuple(found.tokens[:cut])) for found, cut in zip(whole, cuts, strict=True)]
    rests = trace(rescheduled(lanes, lanes.scheduler.drafters if drafted else (), rows=7, cached=True), moved)
    for found, cut, rest in zip(whole, cuts, rests, strict=True):
        assert (rest.tokens, rest.logprobs) == (found.tokens[cut:], found.logprobs[cut:])
        rows = [found.sequence[:length] for length in range(len(found.request.prompt) + cut, len(found.sequence))]
        assert all(torch.equal(rest.logits[row], found.logits[row]) for row in rows)

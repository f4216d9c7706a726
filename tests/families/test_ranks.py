"""Any number of ranks gives the bits of one device."""

import random
from dataclasses import replace

import pytest

from lanewise.core.errors import SetupError
from lanewise.core.family import family_of
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.source import open_checkpoint
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.support.ranks import split_lanes
from tests.support.suite import cases

OPTIONS = {"context": 512, "parallel": 2, "no_drafts": False}
TINY = cases(lambda models: models.makers(models.state_variants))
FULL_SIZE = cases(lambda models: {name: name for name in models.synthetic}, pytest.mark.gpu)


@pytest.fixture(scope="module", params=TINY + FULL_SIZE)
def one_device(request, tmp_path_factory, device):
    """A model's options, and its plain replies without ranks; none if its family declares no split."""
    if isinstance(model := request.param, str):
        options = {"synthetic": model, **OPTIONS}
    else:
        options = {"target": str(model(tmp_path_factory.mktemp("model"))), **OPTIONS}
        if not family_of(open_checkpoint(options["target"])).splits:
            return options, None
    lanes, rng = assemble(Options(**options, device=device)), random.Random(0)
    prompts = [tuple(rng.choices(range(lanes.summary.vocab), k=length)) for length in (3, 135)]
    return options, solo(lanes, [Request(prompt, Sampling(1), 9, ignore_eos=True) for prompt in prompts])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_give_the_logits_of_one_device(one_device, ranks, device):
    options, plain = one_device
    if plain is None:
        with pytest.raises(SetupError, match="family does not declare how its tensors split"):
            split_lanes(ranks, device, **options).__enter__()
        return
    with split_lanes(ranks, device, **options) as lanes:
        requests = [found.request for found in plain]
        drafter = ScriptedDrafter([found.tokens for found in plain], lanes.summary.vocab, 0)
        drafted = trace(rescheduled(lanes, [drafter]), requests, arrivals=[0, 1])
        (scored,) = solo(lanes, [scoring(plain[0].sequence)])
        trace(rescheduled(lanes, cached=True), [replace(requests[1], max_tokens=3)])
        rest = replace(requests[1], prompt=plain[1].sequence[:-4], max_tokens=4)
        (resumed,) = trace(rescheduled(lanes, cached=True), [rest])
    assert [difference(*pair) for pair in zip([*drafted, scored, resumed], plain * 2, strict=True)] == [None] * 4
    assert sum(found.finish.accepted for found in drafted)
    assert resumed.finish.cached_tokens > 130

"""Any number of ranks gives the bits of one device."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from lanewise.core.errors import SetupError
from lanewise.core.family import family_of
from lanewise.core.lanes.runner import Runner
from lanewise.core.lanes.window import Window
from lanewise.core.memory.plan import limits_for
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model import Stage
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.startup.loading import open_model
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.support.ranks import on_each_rank, split_lanes
from tests.support.suite import cases

TINY = cases(lambda models: models.makers(models.state_variants))
FULL_SIZE = cases(lambda models: {name: name for name in models.synthetic}, pytest.mark.gpu)


def logits_of(checkpoint, ops):
    """Of two prompts, a tree of drafts, and single rows. On a GPU they reach the narrow kernels and the wide ones."""
    model = family_of(checkpoint).load(replace(checkpoint, rank=ops.exchange and ops.exchange.rank), ops)
    runner, rng = Runner([Stage.whole(model)], limits_for([ops], 2, 2048, 16)), random.Random(0)
    runner.graph_runner.buckets = runner.graph_runner._wide = []  # these peers cannot be recorded
    logits = []
    first, second = runner.pool.open(1024), runner.pool.open(1024)

    def window(allocation, rows, parents=()):
        return Window(allocation, rng.choices(range(model.vocab), k=rows), parents, 1 + len(parents))

    rounds = [(window(first, 700 if ops.has_card else 70), window(second, 3)), (window(first, 6, [0, 1, 0, 3, 4]),)]
    for windows in [*rounds, (window(first, 1),), (window(first, 1), window(second, 29))]:
        round_ = runner.run(windows)
        logits += [outcome.logits.to("cpu", copy=True) for outcome in round_.outcomes]
        runner.commit(round_, {window: len(window.tokens) - 1 for window in windows})
    return torch.cat(logits)


@pytest.mark.parametrize("model", TINY + FULL_SIZE)
def test_ranks_that_take_turns_give_the_logits_of_one_device(model, tmp_path, ops):
    checkpoint = open_model(*((None, model) if isinstance(model, str) else (str(model(tmp_path)), None)), ops.device)
    if not family_of(checkpoint).splits:
        pytest.skip("the family declares no split")
    whole = logits_of(checkpoint, ops)
    assert whole.isfinite().all()
    for ranks in (2, 3, 4):
        gc.collect()
        found = on_each_rank(ranks, ops, lambda ops: logits_of(checkpoint, ops))
        assert [torch.equal(logits, whole) for logits in found] == [True] * ranks, f"with {ranks} ranks"


@pytest.mark.parametrize("model", cases(lambda models: {"tiny": models.tiny}))
def test_a_leader_and_its_followers_keep_every_equality_or_are_refused_by_name(model, tmp_path, device):
    options = {"target": str(model(tmp_path)), "context": 256, "parallel": 2}
    if not (family := family_of(open_model(options["target"], None, device))).splits:
        with pytest.raises(SetupError, match=f"the {family.name} family does not declare how its tensors split"):
            split_lanes(3, device, **options).__enter__()
        return
    alone, rng = assemble(Options(**options, device=device, no_drafts=True)), random.Random(0)
    prompts = [tuple(rng.choices(range(alone.summary.vocab), k=length)) for length in (3, 135)]
    plain = solo(alone, requests := [Request(prompt, Sampling(1), 9, ignore_eos=True) for prompt in prompts])

    with split_lanes(3, device, **options) as lanes:
        drafter = ScriptedDrafter([found.tokens for found in plain], lanes.summary.vocab, 0)
        drafted = trace(rescheduled(lanes, [drafter]), requests, arrivals=[0, 1])
        (scored,) = solo(lanes, [scoring(plain[0].sequence)])
        trace(rescheduled(lanes, cached=True), [replace(requests[1], max_tokens=3)])
        rest = replace(requests[1], prompt=plain[1].sequence[:-4], max_tokens=4)
        (resumed,) = trace(rescheduled(lanes, cached=True), [rest])
    assert [difference(*pair) for pair in zip([*drafted, scored, resumed], plain * 2, strict=True)] == [None] * 4
    assert sum(found.finish.accepted for found in drafted)
    assert resumed.finish.cached_tokens > 130

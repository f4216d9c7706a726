import operator
from itertools import accumulate, count

import pytest
import torch

from lanewise.core.drafters.chains import ChainDrafter
from lanewise.core.kernels.reference import noise
from lanewise.core.lanes.drafts import walk
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F16
from lanewise.core.weights.synthetic import synthesize
from lanewise.families.deepseek4 import shapes
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.deepseek4.files import BLOCK, NOISE, TAPS, chains, random_dspark, write_dspark
from tests.support.files import edited, load, refused
from tests.support.launches import assert_launches_are_registered
from tests.support.models import VOCAB, random_tokens
from tests.support.networks import Pair, assert_close, tapped


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder, tensors, numbers = tmp_path_factory.mktemp("dspark"), random_dspark(tiny), count()
    return lambda form, **changes: write_dspark(folder / f"{next(numbers)}.gguf", form, tensors, tiny, **changes)


@pytest.fixture(scope="module")
def lanes(written, device):
    return assemble(Options(str(written("merged")), device=device, context=256, parallel=3))


def features(*lengths):
    return [torch.randn(length, 128, generator=torch.Generator().manual_seed(length)) for length in lengths]


@pytest.mark.parametrize("form", ["lucebox", "ds4", "pulsar", "merged"])
def test_every_form_drafts_as_llama_cpps_does(tiny, written, ops, form):
    pair = Pair(tiny, ops)
    network = Pair(written(form), ops).built_in() if form == "merged" else pair.drafter(written(form))
    assert (network.taps, network.block_size, network.mask_token) == (tuple(TAPS), BLOCK, NOISE)
    got, expected = (chains(own, features(3, 30), [5, 6]) for own in (network, pair.drafter(written("llama.cpp"))))
    assert all(map(torch.equal, got, expected))


def test_a_target_without_one_has_no_built_in_drafter_and_no_drafts_leaves_one_unloaded(tiny, written, ops, lanes):
    assert Pair(tiny, ops).built_in() is None
    plain = assemble(Options(str(written("merged")), device=str(ops.device), context=64, parallel=1, no_drafts=True))
    assert ("DSpark" in lanes.summary.drafters, plain.summary.drafters) == (True, ())
    assert plain.summary.weight_bytes < lanes.summary.weight_bytes


@pytest.mark.parametrize("rounded", [False, True])
def test_it_launches_only_registered_kernels(written, rounded):
    assert_launches_are_registered("deepseek4", written("merged"), cache_rounding=rounded)


def test_a_synthetic_model_holds_a_drafter_that_loads(tiny, ops):
    blueprint = shapes.blueprint(load(tiny).config, taps=(1, 2))
    whole = {name: TensorInfo(F16, info.shape) for name, info in blueprint.tensors.items() if "exps" in name}
    blueprint.tensors.update(whole)  # rows this short are not whole blocks of the published types
    network = Pair(synthesize("tiny", blueprint, torch.device("cpu")), ops).built_in()
    assert (network.taps, len(network.stages), network.block_size) == ((1, 2), 3, 5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafted_equals_plain(lanes, temperature):
    requests = [
        Request(tuple(random_tokens(length, length)), Sampling(length, temperature), max_tokens=12, ignore_eos=True)
        for length in (1, 25, 122)
    ]
    drafted = trace(rescheduled(lanes, lanes.scheduler.drafters[-1:]), requests)
    assert [difference(*pair) for pair in zip(drafted, solo(lanes, requests), strict=True)] == [None] * 3
    assert all(found.finish.drafted for found in drafted)


@pytest.fixture(scope="module", params=[0, 1], ids=["greedy", "sampled"])
def proposals(request, lanes):
    """The settings of one reply. Then for each of its rounds: its tokens so far, its chain, and the network's links."""
    seen = []

    class Watched(ChainDrafter):
        def propose(self, depths, prices):
            ((stream, forest),) = super().propose(depths, prices).items()
            _, links = self._chain.run(self._blocks(depths, outputs=1))
            own = [(link.logits[0].cpu().clone(), float(link.confidence[0].sigmoid())) for link in links]
            seen.append((list(stream.tokens), [node for node, _ in walk(forest)], own))
            return {stream: forest}

    drafter, sampling = (
        Watched(lanes.scheduler.drafters[-1].network, lanes.runner.limits, 31),
        Sampling(9, request.param),
    )
    trace(rescheduled(lanes, [drafter]), [Request(tuple(random_tokens(25)), sampling, max_tokens=9, ignore_eos=True)])
    return sampling, seen


def test_a_chain_is_drawn_with_the_noise_that_the_target_will_draw_with(proposals):
    sampling, ((tokens, nodes, links), *_) = proposals
    noises = [noise(sampling.seed, len(tokens) - 1 + row, VOCAB) for row in range(BLOCK)]
    drawn = [(logits + sampling.temperature * own).argmax() for (logits, _), own in zip(links, noises, strict=True)]
    assert [node.token for node in nodes] == drawn


def test_the_scheduler_is_first_given_the_products_of_the_confidences(proposals):
    _, ((_, nodes, links), *_) = proposals
    assert [node.chance for node in nodes] == pytest.approx([*accumulate((own for _, own in links), operator.mul)])


def test_a_later_chain_follows_from_the_features_of_all_committed_tokens(lanes, proposals):
    (_, (first, *_, (tokens, _, links))), network = proposals, lanes.scheduler.drafters[-1].network
    context = network.features(tapped(lanes.runner.model, tokens[:-1], network.taps))
    assert len(tokens) > len(first[0])
    assert_close(network.ops, links[0][0], chains(network, [context], tokens[-1:])[0][0, 0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"taps": [0, 3]}, r"taps the layers \[0, 3\], but the target has 3"),
        ({"taps": [0]}, "main_proj.weight has the shape"),
        ({"noise": 384}, "noise token 384"),
        ({"block": 99}, "a block of 99"),
    ],
)
def test_a_drafter_that_does_not_fit_its_target_is_refused(tiny, written, ops, changes, cause):
    with refused(cause):
        Pair(tiny, ops).drafter(written("ds4", **changes))


def test_a_drafter_without_its_markov_head_is_refused(tiny, written, ops):
    with refused("markov_w1.weight is missing"):
        Pair(tiny, ops).drafter(edited(written("llama.cpp"), tensors={"markov_w1.weight": None}))

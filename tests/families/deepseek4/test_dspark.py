from itertools import count

import pytest
import torch

from lanewise.core.assembly import assemble
from lanewise.core.drafters.chains import ChainDrafter
from lanewise.core.kernels.reference import noise
from lanewise.core.lanes.drafts import walk
from lanewise.core.lanes.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F16
from lanewise.core.weights.synthetic import synthesize
from lanewise.families.deepseek4 import shapes
from lanewise.verify.tracing import difference, replanned, solo, trace
from tests.families.deepseek4.files import BLOCK, NOISE, TAPS, chains, random_dspark, write_dspark
from tests.support.files import edited, load, refused
from tests.support.models import random_tokens
from tests.support.networks import Pair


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
    drafted = trace(replanned(lanes, lanes.planner.drafters[-1:]), requests)
    assert [difference(*pair) for pair in zip(drafted, solo(lanes, requests), strict=True)] == [None] * 3
    assert all(found.finish.drafted for found in drafted)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_chain_is_drawn_as_the_target_would_draw_it_and_its_chances_are_the_confidences(lanes, temperature):
    network, seen = lanes.planner.drafters[-1].network, []

    class Watched(ChainDrafter):
        def propose(self, depths, prices):
            forests = super().propose(depths, prices)
            (stream,) = depths
            _, links = self._chain.run(self._blocks(depths, outputs=1))
            drawn = [draw_at(link.logits[:1], stream.seat.length + row, stream) for row, link in enumerate(links)]
            chances = torch.cat([link.confidence[0] for link in links]).sigmoid().cumprod(0).tolist()
            seen.append(([node for node, _ in walk(forests[stream])], drawn, chances))
            return forests

    request = Request((1, 2, 3), Sampling(9, temperature), max_tokens=8, ignore_eos=True)
    trace(replanned(lanes, [Watched(network, lanes.runner.limits, budget=31)]), [request])
    nodes, drawn, chances = seen[0]
    assert [node.token for node in nodes] == drawn
    assert [node.chance for node in nodes] == pytest.approx(chances)


def draw_at(logits, position, stream):
    sampling = stream.request.sampling
    return int((logits[0].cpu() + sampling.temperature * noise(sampling.seed, position, logits.shape[1])).argmax())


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

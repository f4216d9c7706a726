"""Every family that takes control vectors gives the logits of hooks on transformers' model, and keeps the promise."""

import pytest
import torch

from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model import SublayerModel
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.support.files import load
from tests.support.models import random_tokens, reference_logits
from tests.support.parity import TOLERANCE
from tests.support.steering import adding, hooked_logits, removing, unit_vectors, write_control_vector, write_directions
from tests.support.suite import models_of

TOKENS = random_tokens(30)


@pytest.fixture(scope="module")
def steered(family, tmp_path_factory):
    """A tiny model, options for all the steering that it takes, and the same as hooks."""
    folder = tmp_path_factory.mktemp("steered")
    model = load(path := models_of(family).tiny(folder / "tiny", gguf=True))
    if not model.residual_parts:
        pytest.skip("the family declares no residual_parts")
    layers, width = range(1, len(model.blocks)), model.embedding.columns
    added, removed, rows = (unit_vectors(len(model.blocks), width, seed) for seed in range(3))
    shift = write_control_vector(folder / "add.gguf", {n: added[n] for n in layers})
    projection = write_control_vector(folder / "glp.gguf", {1: removed[1]}, mode="project", alpha_default=1.5)
    options = {"target": str(path), "control_vector": str(projection), "control_vector_scaled": f"{shift}:-3"}
    hooks = [(1, removing(removed[1], 1.5)), *((n, adding(-3 * added[n])) for n in layers)]
    if isinstance(model, SublayerModel):
        file = write_directions(folder / "directions.f32", rows)
        options |= {"dir_steering_file": str(file), "dir_steering_attn": 2.0, "dir_steering_ffn": -1.0}
        for part, scale in {"self_attn": 2, "mlp": -1}.items():
            hooks += [(f"{n}.{part}", removing(row, scale)) for n, row in enumerate(rows)]
    return options, hooks


@pytest.fixture(scope="module")
def lanes(steered, device):
    return assemble(Options(**steered[0], device=device, context=96, parallel=3))


def test_steering_gives_the_logits_of_hooks(family, steered, lanes, device):
    if device != "cpu" or models_of(family).reference is not reference_logits:
        pytest.skip("needs float32 throughout, and a reference that takes hooks")
    (options, hooks), (scored,) = steered, solo(lanes, [scoring(TOKENS)])
    expected = hooked_logits(options["target"], TOKENS, hooks)
    torch.testing.assert_close(torch.stack([*scored.logits.values()]), expected, rtol=0, atol=TOLERANCE)
    assert (hooked_logits(options["target"], TOKENS, hooks[1:]) - expected).abs().max() > 10 * TOLERANCE


def test_steered_replies_are_the_same_drafted_among_others_and_resumed(lanes):
    requests = [
        Request(tuple(random_tokens(size, seed)), Sampling(seed), max_tokens=10, ignore_eos=True)
        for seed, size in enumerate((1, 20, 70))
    ]
    plain = solo(lanes, requests)
    drafter = ScriptedDrafter([found.tokens for found in plain], lanes.summary.vocab, 0)
    together = trace(rescheduled(lanes, [drafter], rows=23, cached=True), requests, arrivals=range(3))
    resumed = trace(rescheduled(lanes, cached=True), requests)
    assert [difference(*pair) for pair in zip([*together, *resumed], 2 * plain, strict=True)] == [None] * 6
    assert sum(found.finish.accepted for found in together) > 0
    assert sum(found.finish.cached_tokens for found in resumed) > 0

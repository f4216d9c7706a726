"""What a DFlash computes, against a float64 reference."""

import pytest
import torch

from lanewise.core.lanes.window import Window
from lanewise.core.model import matrices_of
from lanewise.core.weights.formats import BF16, Q4_0, Q8_0
from tests.families.qwen35.drafter_reference import dflash_logits, weights_in
from tests.families.qwen35.drafters import DFLASH, rounded, tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.kernels import randn
from tests.support.networks import Pair, Stage, assert_close, guesses

CONTEXTS = [30 * randn(length, 3 * 128, seed=length) for length in (1, 60, 131)]
ANCHORS = [5, 17, 201]
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}}
FULL = {"layer_types": ["full_attention"] * 2}


@pytest.fixture(scope="module")
def target_folder(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def pair(target_folder, ops):
    return Pair(target_folder, ops)


def assert_follows(network, weights, config):
    expected = [dflash_logits(weights, DFLASH | config, *case) for case in zip(CONTEXTS, ANCHORS, strict=True)]
    assert_close(network.ops, guesses(network, CONTEXTS, ANCHORS), torch.stack(expected))


@pytest.mark.parametrize("form", ["safetensors", "llama.cpp", "forks"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        FULL,
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"is_causal": True},
        {"is_causal": False},
        YARN,
    ],
    ids=["sliding-first", "full", "sliding-last", "causal", "not-causal", "yarn"],
)
def test_streams_that_draft_together_follow_the_reference(pair, target_folder, tmp_path, form, config):
    network = pair.drafter(tiny_dflash(tmp_path, form=form, **config))
    assert_follows(network, weights_in(target_folder, tmp_path), config)


@pytest.mark.parametrize(
    ("form", "settings", "config"),
    [
        ("lucebox", {}, FULL),
        ("lucebox", {"window": 9}, {"sliding_window": 9}),
        ("llama.cpp", {"rope_base": 300.0, "mask_token": 0}, {"rope_theta": 300.0, "mask_token_id": 0}),
        ("bare", {"mask_token": 380}, FULL | {"rope_theta": 1e7, "block_size": 16}),
    ],
)
def test_overrides_and_defaults_stand_in_for_a_files_settings(pair, target_folder, tmp_path, form, settings, config):
    network = pair.drafter(tiny_dflash(tmp_path, form=form), **settings)
    assert_follows(network, weights_in(target_folder, tmp_path), config)


@pytest.mark.parametrize(("bits", "form"), [(8, Q8_0), (4, Q4_0)])
def test_bits_quantise_its_own_matrices_and_not_the_targets(pair, target_folder, tmp_path, bits, form):
    network = pair.drafter(tiny_dflash(tmp_path), bits=bits)
    borrowed = pair.target.embedding, pair.target.output
    for matrix in matrices_of(network):
        assert [part.format for part in matrix.parts] == [BF16 if matrix in borrowed else form]
    assert_follows(network, weights_in(target_folder) | rounded(weights_in(tmp_path), form.name), {})


def test_recorded_passes_replay_on_new_inputs(pair, tmp_path, ops):
    network, context = pair.drafter(tiny_dflash(tmp_path)), CONTEXTS[1]
    stage = Stage(ops, network.state)
    allocation, features = stage.allocation(), stage.padded(torch.zeros_like(context))
    layout = stage.lay_out(Window(allocation, [0] * len(context)))
    _, remember = ops.record(lambda: network.remember(features, layout, stage.pools))
    features.copy_(stage.padded(context))
    remember()
    stage.commit()

    layout = stage.lay_out(
        Window(allocation, [network.mask_token] * network.block_size, outputs=network.block_size - 1)
    )
    logits, guess = ops.record(lambda: network.guess(layout, stage.pools))
    layout.tokens[0] = 17
    guess()
    assert torch.equal(logits.cpu(), guesses(network, [context], [17])[0])

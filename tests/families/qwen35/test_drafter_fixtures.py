"""Drafters in files from other people's converters, against the logits that their makers' code gives."""

import numpy as np
import pytest
import torch

from lanewise.core.lanes.window import Window
from tests.support.files import edited
from tests.support.models import FIXTURES
from tests.support.networks import Pair, Stage, assert_close, guesses, tapped

pytestmark = pytest.mark.skipif(not FIXTURES.exists(), reason="the fixtures are not beside this checkout")

FOLDER = FIXTURES / "qwen35"


def recorded(name):
    with np.load(FOLDER / f"{name}.expected.npz") as arrays:
        return {key: torch.from_numpy(values) for key, values in arrays.items()}


@pytest.fixture(scope="module")
def pair(ops):
    return Pair(FOLDER / "tiny-qwen35-bf16.gguf", ops)


def assert_guesses(network, key):
    case = recorded("tiny-dflash")
    assert case["block_tokens"][0, 1:].tolist() == [network.mask_token] * (network.block_size - 1)
    contexts = [case["target_features"][:length] for length in case["context_lengths"]]
    assert_close(network.ops, guesses(network, contexts, case["block_tokens"][:, 0].tolist()), case[key])


@pytest.mark.parametrize(
    ("file", "settings", "key"),
    [
        ("tiny-dflash", {}, "logits"),
        ("tiny-dflash/model.safetensors", {"window": 0}, "logits_no_window"),
        ("tiny-dflash-bf16.gguf", {}, "logits"),
        ("tiny-dflash-lucebox-f16.gguf", {}, "logits_no_window"),
        ("tiny-dflash-lucebox-f16.gguf", {"window": 32}, "logits"),
    ],
)
def test_dflash_gives_its_recorded_logits(pair, file, settings, key):
    network = pair.drafter(FOLDER / file, **settings)
    assert network.taps == (0, 1, 2)
    assert_guesses(network, key)


@pytest.mark.parametrize(
    ("file", "key"), [("tiny-dflash", "is_causal"), ("tiny-dflash-bf16.gguf", "dflash.attention.causal")]
)
def test_a_file_can_say_that_no_layer_is_causal(pair, file, key):
    assert_guesses(pair.drafter(edited(FOLDER / file, {key: False})), "logits_noncausal")


@pytest.mark.parametrize(("window", "key"), [(None, "logits_no_window"), (32, "logits")])
def test_a_bare_file_loads_from_its_shapes(pair, tmp_path, window, key):
    (tmp_path / "model.safetensors").write_bytes((FOLDER / "tiny-dflash" / "model.safetensors").read_bytes())
    assert_guesses(pair.drafter(tmp_path, mask_token=373, window=window), key)


def test_a_tap_is_the_residual_after_its_layer(pair, ops):
    case = recorded("tiny-dflash")
    features = tapped(pair.target, case["tokens"][:70].tolist(), pair.drafter(FOLDER / "tiny-dflash").taps)
    assert_close(ops, features, case["target_features"])


def test_the_mtp_head_gives_its_recorded_logits(pair, ops):
    case, head = recorded("tiny-qwen35-bf16"), pair.built_in()
    tokens, stage = case["tokens"].tolist(), Stage(ops, head.state)
    features = head.features(stage.padded(tapped(pair.target, tokens[:-1], head.taps)))
    logits, _ = head.step(
        features, stage.lay_out(Window(stage.allocation(), tokens[1:], outputs=len(tokens) - 1)), stage.pools
    )
    assert_close(ops, logits, case["mtp_logits"])

"""Laguna's DFlash, against a reference written from its description: no published one has been run."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from lanewise import Engine
from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.family import open_synthetic
from lanewise.core.state.kinds import Ring
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32
from lanewise.core.weights.loading import Weights
from lanewise.families.laguna.drafter.dialects import shapes_of, unfused
from lanewise.families.laguna.drafter.loader import defaults_for
from lanewise.families.laguna.shapes import DFLASH_XS
from tests.families.laguna.drafters import FORMS, SETTINGS, WIDTH, dflash_logits, tiny_dflash
from tests.families.qwen35 import drafters as qwen
from tests.support.files import edited, refused
from tests.support.kernels import randn
from tests.support.launches import assert_launches_are_registered
from tests.support.models import random_tokens
from tests.support.networks import Pair, assert_close, guesses

SCALES = torch.tensor([0.5, 30.0]).repeat_interleave(WIDTH)  # taps differ in size, which their own norms undo
CONTEXTS = [SCALES * randn(length, 2 * WIDTH, seed=length) for length in (1, 19, 70)]
ANCHORS = [5, 17, 201]


@pytest.fixture(scope="module")
def pair(tiny, ops):
    return Pair(tiny, ops)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {form: tiny_dflash(tmp_path_factory.mktemp(form), form) for form in FORMS}


def assert_follows(network, tiny, streams=3, **changes):
    target, contexts, anchors = load_file(tiny.parent / "model.safetensors"), CONTEXTS[:streams], ANCHORS[:streams]
    expected = [dflash_logits(target, *case, **changes) for case in zip(contexts, anchors, strict=True)]
    assert_close(network.ops, guesses(network, contexts, anchors), torch.stack(expected))


@pytest.mark.parametrize("form", FORMS)
def test_streams_that_draft_together_follow_the_reference(pair, tiny, files, form):
    network = pair.drafter(files[form])
    assert list(network.taps) == SETTINGS["taps"]
    assert_follows(network, tiny)


@pytest.mark.interpreter
def test_overrides_win_over_the_file(pair, tiny, files):
    network = pair.drafter(files["lucebox"], window=9, rope_base=300.0, mask_token=0)
    assert_follows(network, tiny, streams=2, window=9, base=300.0, mask=0)


def test_a_bare_file_has_the_published_settings(pair, tiny, files):
    bare = dict.fromkeys(["sliding_window", "rope_theta"]) | {"dflash_config": {"target_layer_ids": [0, 2]}}
    network = pair.drafter(edited(files["safetensors"], bare))
    assert [(type(kind), kind.window) for kind in network.state] == [(Ring, 512)]
    assert_follows(network, tiny, window=512, base=5e5, mask=12, block=16)


def test_the_synthetic_drafter_is_the_published_one_whose_taps_need_no_naming():
    checkpoint, dialect = unfused(open_synthetic("laguna-xs-dflash", torch.device("cpu")))
    sizes = Sizes.of(checkpoint, dialect)
    Weights.open(checkpoint, None, shapes_of(sizes), dialect)
    for file in (checkpoint, replace(checkpoint, metadata={})):
        config = Config.from_gguf(file, sizes, 40, defaults_for(40))
        assert (sizes, config.taps, config.block_size) == (DFLASH_XS, (1, 13, 25, 33, 39), 16)


def test_drafts_run_and_change_no_reply(tiny, files, device):
    prompt = random_tokens(40)
    with Engine(str(tiny), drafter=str(files["poolside"]), device=device, context=100, parallel=1) as engine:
        drafted, plain = (engine.generate(prompt, max_tokens=30, draft=draft) for draft in (True, False))
    assert drafted.drafted > 0
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)


def test_it_launches_only_registered_kernels(tiny, files):
    assert_launches_are_registered("laguna", tiny, drafter=str(files["poolside"]))


def test_a_leftover_qwen_drafter_is_left_out_with_a_warning(tiny, tmp_path, caplog):
    leftover = qwen.tiny_dflash(tmp_path / "qwen", form="lucebox")
    with Engine(str(tiny), drafter=str(leftover), drafter_window=2048, device="cpu", context=64, parallel=1) as engine:
        assert len(engine.generate([1, 2, 3], max_tokens=4).token_ids) == 4
    cause = "qwen is a DFlash of Qwen's design, which cannot draft for a Laguna"
    assert caplog.messages == [f"Warning: {cause}, so {tiny.stem} is served without it"]


@pytest.mark.parametrize(
    ("form", "settings", "tensors", "cause"),
    [
        ("safetensors", {}, {"d2t": TensorInfo(F32, (32,))}, r"Laguna-XS\.2-speculator\.dflash, is not supported"),
        ("safetensors", {"dflash_config": {"target_layer_ids": [0, 3]}}, {}, "taps layer 3, but the target's"),
        ("safetensors", {}, {"layers.1.self_attn.qkv_proj.weight": TensorInfo(F32, (9, WIDTH))}, "qkv_proj.weight has"),
        ("poolside", {}, {"enc.aux_norm.weight": None}, "enc.aux_norm.weight is missing"),
        ("poolside", {}, {"enc.aux_norm.weight": TensorInfo(F32, (10**9, WIDTH))}, "enc.aux_norm.weight has the shape"),
        ("lucebox", {}, {"blk.1.attn_gate.weight": None}, "blk.1.attn_gate.weight is missing"),
    ],
)
def test_a_drafter_that_cannot_be_run_is_refused_by_name(pair, files, form, settings, tensors, cause):
    with refused(cause):
        pair.drafter(edited(files[form], settings, tensors))

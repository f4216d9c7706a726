from math import prod

import pytest
import torch

from lanewise.core.family import open_synthetic
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32
from lanewise.families.ricursive.config import Config
from tests.families.ricursive.models import tiny_ricursive
from tests.support.files import edited, load, refused, tensors_of

META = torch.device("meta")
SCALAR = TensorInfo(F32, (1,))


def test_both_names_of_the_value_residuals_scalar_load_as_safetensors_do(tiny, tmp_path):
    expected = tensors_of(load(tiny.parent))
    for path in (tiny, tiny_ricursive(tmp_path, gguf=True, scalar="attn_value_res")):
        found = tensors_of(load(path))
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[name], expected[name]) for name in found)
    assert 0 < expected[".blocks.0.value_shares"][0] < 1


def test_a_clamp_may_be_given_for_each_layer_and_a_rope_pattern_may_repeat_the_windows(tiny):
    keys = {"ricursive.swiglu_clamp": [2.0, 0.0, 7.0], "ricursive.attention.rope_pattern": [True, False, True]}
    assert [block.clamp for block in load(edited(tiny, keys)).blocks] == [2, 0, 7]


def test_what_a_config_leaves_out_takes_the_publishers_default(tiny):
    absent = ("layer_types", "embed_scale", "ffn_clamp_threshold", "use_valres", "use_gated_attention")
    config = Config.from_hf(edited(tiny.parent, dict.fromkeys(absent) | {"num_hidden_layers": 10}))
    assert [index for index, slides in enumerate(config.sliding) if not slides] == [4, 9]
    assert (config.embedding_scale, set(config.clamps), config.value_residual, config.gated) == (1, {0}, False, True)


@pytest.mark.parametrize(
    ("gguf", "settings", "tensors", "cause"),
    [
        (True, {}, {"blk.0.attn_value_mix.weight": SCALAR}, "attn_value_mix.weight cannot be used"),
        (True, {}, {"blk.0.attn_value_res.weight": SCALAR}, "attn_vres_lambda.weight cannot be used"),
        (True, {}, {"blk.0.attn_vres_lambda.weight": None}, "blk.0.attn_vres_lambda.weight is missing"),
        (True, {}, {"blk.2.attn_gate.weight": None}, "blk.2.attn_gate.weight is missing"),
        (True, {"ricursive.attention.rope_pattern": [True] * 3}, {}, "rope on other layers than the sliding ones"),
        (True, {"ricursive.rope.dimension_count": 8}, {}, "rope on part of a head"),
        (True, {"ricursive.swiglu_clamp": [1.0]}, {}, "swiglu_clamp must be a number from 0 to 256, or a list of 3"),
        (True, {"ricursive.attention.sliding_window": None}, {}, "sliding_window is missing"),
        (True, {"ricursive.expert_count": 8}, {}, "a mixture of experts"),
        (False, {"use_valres": False}, {}, "value_res_lambda cannot be used"),
        (False, {"ffn_clamp_threshold": 1e4}, {}, "ffn_clamp_threshold must be a number from 0 to 256"),
        (False, {"hidden_act": "gelu"}, {}, "this activation"),
        (False, {"head_dim": 24}, {}, "heads of 24 are not supported"),
        (False, {"final_logit_softcapping": 30}, {}, "capping the logits"),
        (False, {"rope_scaling": {"rope_type": "yarn"}}, {}, "this rope scaling"),
        (False, {"layer_types": ["linear_attention"] * 3}, {}, "layer_types must be a list of 3"),
    ],
)
def test_what_the_forward_does_not_do_is_refused_by_name(tiny, gguf, settings, tensors, cause):
    with refused(cause):
        load(edited(tiny if gguf else tiny.parent, settings, tensors))


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [("ripple-65b-nvfp4", 1203, 64_782_689_360), ("ripple-65b-dflash2", 81, 4_037_752_064)],
)
def test_a_synthetic_model_has_the_published_counts(name, tensors, parameters):
    infos = open_synthetic(name, META).tensors.values()
    assert (len(infos), sum(prod(info.shape) for info in infos)) == (tensors, parameters)

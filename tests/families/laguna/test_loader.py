from dataclasses import replace

import pytest
import torch

from lanewise.core.family import open_synthetic
from lanewise.core.state.kinds import Pages, Ring
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32
from lanewise.core.weights.loading import Dialect, Weights
from lanewise.core.weights.source import open_checkpoint
from lanewise.families.laguna.config import Config
from tests.families.laguna.models import FULL, ROPES, SLIDING
from tests.support.files import assert_same_values, edited, load, refused


def with_full_rope(**changes):
    return {"rope_parameters": ROPES | {FULL: ROPES[FULL] | changes}}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("expert_gating_func", 1, "a router without a sigmoid"),
        ("expert_weights_norm", False, "weights are not normalised"),
        ("expert_group_count", 4, "routing by groups"),
        ("expert_used_count", 9, "cannot use 9 of 8 experts"),
        ("attention.head_count", [4, 6], "2 head counts for 3 layers"),
        ("attention.head_count", [], "must give every layer a head"),
        ("attention.head_count", [4, 0, 6], "must give every layer a head"),
        ("attention.head_count", [4, 5, 6], "5 query heads cannot share 2"),
        ("attention.head_count", 4, r"blk\.1\.attn_q\.weight has the shape"),
        ("attention.sliding_window_pattern", [True], "must be a list of 3"),
        ("block_count", 2**30, "claims 1,073,741,824 layers"),
        ("rope.scaling.type", "longrope", "this rope scaling"),
        ("rope.dimension_count_swa", 128, "cannot turn 128 values in heads of 64"),
        ("rope.swa.scaling.factor", 2.0, "rope scaling in the sliding layers"),
        ("attention.sink_enabled", True, "an attention sink"),
        ("rope.freq_base", 1.0, "rotary base must be more than 1"),
        ("rope.freq_base_swa", None, "freq_base_swa is missing"),
    ],
)
def test_a_gguf_that_asks_for_what_the_forward_lacks_is_refused(tiny, key, value, cause):
    with refused(cause):
        load(edited(tiny, {f"laguna.{key}": value}))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gating": False}, "attention without its gate"),
        ({"moe_apply_router_weight_on_input": True}, "weighting an expert's input"),
        ({"moe_router_logit_softcapping": 30.0}, "capping the router's logits"),
        ({"swa_attention_sink_enabled": True}, "an attention sink"),
        ({"attention_bias": True}, "a bias in attention"),
        ({"layer_types": [FULL, SLIDING, "chunked_attention"]}, "layer_types must be"),
        ({"rope_parameters": {FULL: ROPES[FULL]}}, "rope_parameters.sliding_attention is missing"),
        (with_full_rope(rope_type="dynamic"), "this rope scaling"),
    ],
)
def test_a_config_that_asks_for_what_the_forward_lacks_is_refused(tiny, settings, cause):
    with refused(cause):
        load(edited(tiny.parent, settings))


def test_ollamas_blob_holds_the_same_model(tiny):
    own = open_checkpoint(str(tiny))
    moved = {f"rope.{key}_swa": f"rope.swa.{key}" for key in ("freq_base", "dimension_count")}
    moved |= {f"rope.scaling.yarn_{key}": f"rope.scaling.{key}" for key in ("beta_fast", "beta_slow", "attn_factor")}
    keys = {key: own.metadata.get(f"laguna.{old}") for old, key in moved.items()} | dict.fromkeys(moved)
    keys |= {"rope.swa.scaling.type": "linear", "rope.swa.scaling.factor": 1.0, "rope.partial_rotary_factor": 0.5}
    keys |= {"attention.sink_enabled": False, "attention.layer_types": [0, 1, 1], "attention.gating_type": 1}
    blob = edited(tiny, {f"laguna.{key}": value for key, value in keys.items()})
    renamed = {
        part: {name.replace("attn_gate", "attn_g"): entry for name, entry in getattr(blob, part).items()}
        for part in ("tensors", "extents")
    }
    assert_same_values(load(replace(blob, **renamed)), load(tiny))


def test_a_tensor_of_unknown_role_is_refused(tiny):
    with refused("attn_sinks.weight cannot be used"):
        load(edited(tiny, tensors={"blk.1.attn_sinks.weight": TensorInfo(F32, (6,))}))


def test_yarns_magnitude_follows_from_its_factor_whatever_placeholder_a_file_holds(tiny):
    sources = [
        tiny,
        edited(tiny, {"laguna.rope.scaling.yarn_attn_factor": 1.277}),
        tiny.parent,
        edited(tiny.parent, with_full_rope(attention_factor=1.0)),
    ]
    first, *others = (load(source).blocks[0].attention.q_norm for source in sources)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("pattern", "sliding"), [(None, (1, 2)), (2, (1,)), ([True, False, True], (0, 2))])
def test_a_file_may_say_which_layers_slide(tiny, pattern, sliding):
    state = load(edited(tiny, {"laguna.attention.sliding_window_pattern": pattern})).state
    full = tuple(index for index in range(3) if index not in sliding)
    assert {type(kind): kind.layers for kind in state} == {Ring: sliding, Pages: full}


def test_the_synthetic_model_has_the_tensors_and_the_size_of_a_q4_k_m_file():
    checkpoint = open_synthetic("laguna-xs", torch.device("cpu"))
    assert (len(checkpoint.tensors), round(checkpoint.nbytes / 2**30, 1)) == (678, 18.9)
    Weights.open(checkpoint, None, Config.from_gguf(checkpoint, Dialect()).shapes(), Dialect())

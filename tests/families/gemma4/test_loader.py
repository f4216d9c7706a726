from dataclasses import replace

import pytest

from lanewise.core.weights.checkpoint import Share, TensorInfo
from lanewise.core.weights.formats import F32
from tests.families.gemma4.models import EDGE, tiny_gemma4
from tests.support.files import edited, load, refused, same_model
from tests.support.models import with_tower


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    return tiny_gemma4(tmp_path_factory.mktemp("gemma4"), gguf=True, **EDGE)


def test_the_text_part_of_a_multimodal_checkpoint_loads_with_its_heads_in_the_published_spelling(tmp_path):
    alone, folder = tiny_gemma4(tmp_path / "alone"), tiny_gemma4(tmp_path / "whole")
    with_tower(folder, "gemma4", "model.language_model.")
    heads = {"per_layer_config": None, "global_head_dim": 128, "num_global_key_value_heads": 1}
    assert same_model(load(edited(folder, {"text_config": edited(alone).metadata | heads})), load(alone))


def test_layers_that_share_keys_keep_none_and_ignore_any_weights_for_them(edge):
    model = load(edited(edge, tensors={"blk.3.attn_k_norm.weight": TensorInfo(F32, (128,))}))
    assert [kind.layers for kind in model.state] == [(0,), (1,)]
    assert [block.source for block in model.blocks] == [0, 1, 0, 1]


def test_layers_that_share_keys_are_not_split_between_devices(edge):
    with refused("cannot be split between devices"):
        load(replace(edited(edge), share=Share(range(2), embedding=True)))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("attention_bias", True, "attention_bias"),
        ("hidden_activation", "silu", "hidden_activation"),
        ("use_bidirectional_attention", "all", "not causal"),
        ("num_kv_shared_layers", 3, "layer 1 shares keys, but no earlier layer"),
        ("per_layer_config", {"1": {"sliding_window": 8}}, "its own sliding_window"),
        ("rope_parameters", {"full_attention": {"rope_type": "yarn"}}, "rope scaling is not supported"),
    ],
)
def test_what_the_forward_lacks_is_refused_by_name(edge, key, value, cause):
    with refused(cause):
        load(edited(edge.parent, {key: value}))

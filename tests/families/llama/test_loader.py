import pytest
import torch

from lanewise.core.state.kinds import Pages, Ring
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32, Q4_0
from tests.families.llama.models import tiny_llama
from tests.support.files import edited, load, refused, tensors_of

VECTOR = TensorInfo(F32, (256,))


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), gguf=True)


def test_a_gguf_and_its_safetensors_load_the_same_bits(gguf_path):
    from_gguf, from_hf = tensors_of(load(gguf_path)), tensors_of(load(gguf_path.parent))
    assert len(from_gguf) > 12
    torch.testing.assert_close(from_gguf, from_hf, rtol=0, atol=0)


def test_weights_stay_quantised_and_neighbours_share_a_launch(tmp_path):
    qkv = load(tiny_llama(tmp_path, gguf=True, quant="Q4_0")).blocks[0].attn_qkv
    assert ([part.format for part in qkv.parts], qkv.sizes) == ([Q4_0], (256, 128, 128))


def test_a_tied_head_is_the_embedding_itself(tmp_path):
    for path in (tiny_llama(tmp_path, gguf=True, tie_word_embeddings=True), tmp_path):
        model = load(path)
        assert model.output is model.embedding


def test_a_sliding_window_makes_the_cache_a_ring(tmp_path):
    for path in (tiny_llama(tmp_path, gguf=True, window=24), tmp_path):
        (cache,) = load(path).state
        assert (type(cache), cache.layers, cache.width, cache.window) == (Ring, (0, 1), 256, 24)


@pytest.mark.parametrize("window", [None, 4096])
def test_a_window_that_never_slides_leaves_the_cache_in_pages(tmp_path, window):
    checkpoint = edited(tiny_llama(tmp_path, window=24))
    checkpoint.metadata["sliding_window"] = window
    assert isinstance(load(checkpoint).state[0], Pages)


def test_frequencies_that_old_checkpoints_saved_are_ignored(gguf_path):
    load(edited(gguf_path.parent, tensors={"model.layers.0.self_attn.rotary_emb.inv_freq": VECTOR}))


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"llama.expert_count": 8}, {}, "mixture of experts is not supported"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "rope scaling is not supported .*yarn"),
        ({"llama.rope.dimension_count": 32}, {}, "rope on part of a head"),
        ({"llama.attention.value_length": 32}, {}, "value size other than the key size"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 query heads cannot share 3 key heads"),
        ({"llama.block_count": 2**30}, {}, "claims 1,073,741,824 layers"),
        ({"llama.feed_forward_length": 64}, {}, r"ffn_gate.weight has the shape \[192, 128\]"),
        ({"llama.embedding_length": None}, {}, "llama.embedding_length is missing"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight is missing"),
        ({}, {"blk.0.attn_norm.bias": VECTOR}, "blk.0.attn_norm.bias cannot be used"),
        ({}, {"blk.0.attn_sinks.weight": VECTOR}, "blk.0.attn_sinks.weight cannot be used"),
    ],
)
def test_an_unsupported_gguf_is_refused_by_its_cause(gguf_path, settings, tensors, cause):
    with refused(cause):
        load(edited(gguf_path, settings, tensors))


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"attention_bias": True}, {}, "q_proj.bias is missing"),
        ({}, {"model.layers.0.mlp.up_proj.bias": VECTOR}, "up_proj.bias cannot be used"),
        ({"hidden_act": "gelu"}, {}, "activation is not supported .*gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, "rope scaling is not supported .*longrope"),
        ({}, {"lm_head.weight": None}, "lm_head.weight is missing"),
    ],
)
def test_unsupported_safetensors_are_refused_by_their_cause(gguf_path, settings, tensors, cause):
    with refused(cause):
        load(edited(gguf_path.parent, settings, tensors))

from dataclasses import replace
from math import prod

import pytest
import torch

from lanewise.core.family import open_synthetic
from lanewise.core.weights.synthetic import synthesize
from lanewise.families.qwen3.shapes import QWEN3_0_6B, blueprint
from tests.families.qwen3.models import tiny_qwen3
from tests.support.files import edited, load, refused, tensors_of


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return tiny_qwen3(tmp_path_factory.mktemp("qwen3"), gguf=True, head_dim=128)


def test_a_gguf_and_its_safetensors_load_the_same_bits(gguf_path):
    from_gguf, from_hf = tensors_of(load(gguf_path)), tensors_of(load(gguf_path.parent))
    assert len(from_gguf) > 16
    torch.testing.assert_close(from_gguf, from_hf, rtol=0, atol=0)


def test_a_config_without_a_head_size_has_that_of_transformers(gguf_path):
    assert load(edited(gguf_path.parent, {"head_dim": None})).head_size == 128


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"qwen3.attention.sliding_window": 64}, {}, "a sliding window is not supported"),
        ({"qwen3.rope.scaling.type": "yarn"}, {}, "rope scaling is not supported .*yarn"),
        ({"qwen3.rope.dimension_count": 32}, {}, "rope on part of a head"),
        ({}, {"blk.1.attn_k_norm.weight": None}, "blk.1.attn_k_norm.weight is missing"),
    ],
)
def test_an_unsupported_gguf_is_refused_by_its_cause(gguf_path, settings, tensors, cause):
    with refused(cause):
        load(edited(gguf_path, settings, tensors))


def test_safetensors_with_a_sliding_window_are_refused(gguf_path):
    with refused("a sliding window is not supported"):
        load(edited(gguf_path.parent, {"use_sliding_window": True}))


def test_the_synthetic_model_has_the_published_size():
    tensors = open_synthetic("qwen3-0.6b", torch.device("cpu")).tensors.values()
    assert sum(prod(info.shape) for info in tensors) == 596_049_920


def test_a_synthetic_model_loads():
    model = load(synthesize("small", blueprint(replace(QWEN3_0_6B, vocab=64, layers=1)), torch.device("cpu")))
    assert (model.vocab, model.head_size, model.output) == (64, 128, model.embedding)
    assert torch.equal(model.blocks[0].attention.q_norm, torch.ones(128))

import copy

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.settings import Settings
from tests.support.files import refused

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_theta": 100_000, "rope_scaling": None},
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3, "factor": 32.0}},
    ],
    ids=["default", "base", "linear", "llama3", "rope_parameters"],
)
def test_frequencies_have_the_bits_that_transformers_gives_them(fields):
    config = LlamaConfig(head_dim=128, max_position_embeddings=131_072, **copy.deepcopy(fields))
    frequencies = Rotary.from_hf(Settings("toy", fields), 128).frequencies()
    assert torch.equal(frequencies, LlamaRotaryEmbedding(config).inv_freq)


@pytest.mark.parametrize(
    ("keys", "stretch"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, 4),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, 1),
        ({"rope.scale_linear": 2.0}, 2),
        ({"rope.scaling.factor": 0.0}, 1),
    ],
)
def test_a_gguf_gives_its_linear_scaling_in_the_old_way_or_the_new(keys, stretch):
    assert Rotary.from_gguf(Settings("toy", keys), 64) == Rotary(64, 10_000, stretch)


def test_other_scalings_are_refused_by_name():
    with refused("rope scaling is not supported .*yarn"):
        Rotary.from_gguf(Settings("toy", {"rope.scaling.type": "yarn"}), 64)
    with refused("rope scaling is not supported .*dynamic"):
        Rotary.from_hf(Settings("toy", {"rope_scaling": {"type": "dynamic"}}), 64)

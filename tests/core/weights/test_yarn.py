import pytest
import torch
from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding

from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.yarn import Yarn

PUBLISHED = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 64.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize("changes", [{}, {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.25}, {"factor": 1.0}])
def test_frequencies_and_magnitude_are_those_of_transformers(changes):
    rope = PUBLISHED | changes
    expected = Qwen3RotaryEmbedding(Qwen3Config(head_dim=128, max_position_embeddings=262_144, rope_parameters=rope))
    yarn = Yarn.from_hf(Settings("toy", rope))
    torch.testing.assert_close(yarn.frequencies(Rotary(128, 1e7)), expected.inv_freq, rtol=1e-6, atol=0)
    assert yarn.magnitude == pytest.approx(expected.attention_scaling)

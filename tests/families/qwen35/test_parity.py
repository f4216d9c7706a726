import numpy as np
import pytest
import torch

from tests.support.models import FIXTURES, random_tokens, reference_logits, tiny_qwen35
from tests.support.parity import assert_logits_match

TOKENS = random_tokens(150)
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "real_heads": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


@pytest.mark.skipif(not FIXTURES.exists(), reason="the fixtures are not beside this checkout")
@pytest.mark.parametrize("name", ["tiny-qwen35-bf16", "tiny-qwen35-q4_k_m"])
def test_a_file_from_llama_cpp_gives_its_recorded_logits(name):
    folder = FIXTURES / "qwen35"
    with np.load(folder / f"{name}.expected.npz") as expected:
        assert_logits_match(folder / f"{name}.gguf", expected["tokens"].tolist(), torch.from_numpy(expected["logits"]))


@pytest.mark.parametrize("gguf", [False, True], ids=["safetensors", "gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_model_matches_transformers(tmp_path, variant, gguf):
    path = tiny_qwen35(tmp_path, gguf=gguf, **VARIANTS[variant])
    assert_logits_match(path, TOKENS, reference_logits(path, TOKENS))


def test_a_quantised_gguf_matches_transformers_on_its_decoded_weights(tmp_path):
    path = tiny_qwen35(tmp_path, gguf=True, quant="Q8_0")
    assert_logits_match(path, TOKENS, reference_logits(path, TOKENS))

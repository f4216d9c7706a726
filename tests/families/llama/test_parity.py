import pytest
from tokenizers import Tokenizer

from tests.support.models import random_tokens, reference_logits, smollm2, tiny_llama
from tests.support.parity import assert_logits_match

TOKENS = random_tokens(150)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "window": {"window": 24},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
}


def test_the_real_smollm2_matches_transformers():
    text = "<|im_start|>user\nWhat is 12 times 34?<|im_end|>\n<|im_start|>assistant\n12 times 34 is 408, or 四百零八."
    tokens = Tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(text).ids
    assert_logits_match(smollm2(), tokens, reference_logits(smollm2(), tokens))


@pytest.mark.parametrize("gguf", [False, True], ids=["safetensors", "gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_model_matches_transformers(tmp_path, variant, gguf):
    path = tiny_llama(tmp_path, gguf=gguf, **VARIANTS[variant])
    assert_logits_match(path, TOKENS, reference_logits(path, TOKENS))


@pytest.mark.parametrize("quant", ["F32", "F16", "Q8_0", "Q4_0"])
def test_a_gguf_of_any_type_matches_transformers_on_its_decoded_weights(tmp_path, quant):
    path = tiny_llama(tmp_path, gguf=True, quant=quant)
    assert_logits_match(path, TOKENS, reference_logits(path, TOKENS))

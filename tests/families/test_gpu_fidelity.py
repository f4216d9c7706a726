"""On a GPU, logits are at least as close to transformers in float32 as transformers is in bfloat16."""

import numpy as np
import pytest
import torch

from lanewise import Engine
from tests.support.models import FIXTURES, random_tokens, reference_logits, smollm2, tiny_llama, tiny_qwen35

pytestmark = pytest.mark.gpu

REAL_HEADS = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MODELS = {
    "llama": tiny_llama,
    "llama-ring": lambda folder: tiny_llama(folder, window=50, head_dim=128),
    "llama-q4_0": lambda folder: tiny_llama(folder, gguf=True, quant="Q4_0"),
    "qwen35": tiny_qwen35,
    "qwen35-real-heads": lambda folder: tiny_qwen35(folder, **REAL_HEADS),
    "qwen35-real-heads-q8_0": lambda folder: tiny_qwen35(folder, gguf=True, quant="Q8_0", **REAL_HEADS),
    "smollm2": lambda folder: smollm2(),
}


def logits_of(path, tokens):
    with Engine(str(path), device="cuda", context=1024, parallel=1) as engine:
        return engine.logits(tokens)


def rms(error):
    return float(error.square().mean().sqrt())


@pytest.mark.parametrize("name", MODELS)
def test_the_error_is_no_larger_than_that_of_transformers_in_bf16(name, tmp_path):
    path, tokens = MODELS[name](tmp_path), random_tokens(400)
    exact = reference_logits(path, tokens, device="cuda")
    ours, theirs = logits_of(path, tokens) - exact, reference_logits(path, tokens, torch.bfloat16, "cuda") - exact
    print(
        f"{name}: rms {rms(ours):.4f} against {rms(theirs):.4f}, most {ours.abs().max():.3f}, {theirs.abs().max():.3f}"
    )
    assert rms(ours) <= rms(theirs)
    assert ours.abs().max() <= theirs.abs().max()


@pytest.mark.skipif(not FIXTURES.exists(), reason="no fixtures beside the checkout")
@pytest.mark.parametrize("name", ["tiny-qwen35-bf16", "tiny-qwen35-q4_k_m"])
def test_the_fixtures_error_is_no_larger_than_with_bf16_activations(name):
    expected = np.load(FIXTURES / "qwen35" / f"{name}.expected.npz")
    ours = logits_of(FIXTURES / "qwen35" / f"{name}.gguf", expected["tokens"].tolist()) - torch.tensor(
        expected["logits"]
    )
    print(f"{name}: rms {rms(ours):.4f}, most {ours.abs().max():.3f}")
    assert rms(ours) <= 0.016  # llama.cpp's on the first of them

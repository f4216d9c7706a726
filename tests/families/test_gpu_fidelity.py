"""On a GPU, logits are at least as close to transformers in float32 as transformers is in bfloat16."""

import numpy as np
import pytest
import torch

from lanewise import Engine
from tests.support.models import FIXTURES, reference_logits
from tests.support.suite import cases
from tests.support.ties import decisive_tokens

pytestmark = pytest.mark.gpu

FLIPS_AN_EXPERT = "0.107: weights decoded to float16 tip a near tie of experts at token 78. llama.cpp has 0.42 there"


def logits_of(path, tokens):
    with Engine(str(path), device="cuda", context=1024, parallel=1) as engine:
        return engine.logits(tokens)


def rms(error):
    return float(error.square().mean().sqrt())


@pytest.mark.parametrize("make", cases(lambda models: {**models.makers(models.gpu_variants), **models.real}))
def test_the_error_is_no_larger_than_that_of_transformers_in_bf16(make, tmp_path):
    path = make(tmp_path)
    tokens = decisive_tokens(path, 400, "cuda")
    exact = reference_logits(path, tokens, device="cuda")
    ours, theirs = logits_of(path, tokens) - exact, reference_logits(path, tokens, torch.bfloat16, "cuda") - exact
    print(f"rms {rms(ours):.4f} against {rms(theirs):.4f}, most {ours.abs().max():.3f}, {theirs.abs().max():.3f}")
    assert rms(ours) <= rms(theirs)
    assert ours.abs().max() <= theirs.abs().max()


@pytest.mark.family("qwen35")
@pytest.mark.skipif(not FIXTURES.exists(), reason="no fixtures beside the checkout")
@pytest.mark.parametrize(
    ("architecture", "quant", "bound"),
    [
        ("qwen35", "bf16", 0.016),
        ("qwen35", "q4_k_m", 0.016),
        ("qwen35moe", "bf16", 0.085),
        pytest.param("qwen35moe", "q4_k_m", 0.085, marks=pytest.mark.xfail(reason=FLIPS_AN_EXPERT)),
    ],
)
def test_the_fixtures_error_is_no_larger_than_with_bf16_activations(architecture, bound, quant):
    name = f"tiny-{architecture}-{quant}"
    expected = np.load(FIXTURES / "qwen35" / f"{name}.expected.npz")
    ours = logits_of(FIXTURES / "qwen35" / f"{name}.gguf", expected["tokens"].tolist()) - torch.tensor(
        expected["logits"]
    )
    print(f"{name}: rms {rms(ours):.4f}, most {ours.abs().max():.3f}")
    assert rms(ours) <= bound  # llama.cpp's on the BF16 file

import numpy as np
import pytest
import torch

from lanewise import Engine
from lanewise.core.weights.source import open_checkpoint
from tests.support.models import FIXTURES, random_tokens, reference_logits
from tests.support.parity import assert_logits_match


@pytest.fixture(params=["tiny-laguna", "tiny-laguna-kquant"])
def recorded(request):
    """A file, some tokens and their logits."""
    if not (folder := FIXTURES / "laguna").exists():
        pytest.skip("the fixtures are not beside this checkout")
    with np.load(folder / f"{request.param}.expected.npz") as expected:
        return folder / f"{request.param}.gguf", expected["tokens"].tolist(), torch.from_numpy(expected["logits"])


def test_a_file_of_either_dialect_gives_its_recorded_logits(recorded):
    assert_logits_match(*recorded)


@pytest.mark.gpu
def test_on_a_gpu_its_error_is_no_larger_than_with_bf16_activations(recorded):
    path, tokens, expected = recorded
    with Engine(str(path), device="cuda", context=256, parallel=1) as engine:
        assert (engine.logits(tokens) - expected).abs().max() <= 0.1


def test_safetensors_under_their_published_names_match_transformers(tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    published, tokens = tmp_path / "published", random_tokens(60)
    model = AutoModelForCausalLM.from_pretrained(tiny.parent)
    model._weight_conversions = None  # it would save the names that it loaded
    model.save_pretrained(published)
    names = "experts.7.up_proj.weight", "experts.e_score_correction_bias", "shared_expert.up_proj.weight"
    assert {f"model.layers.1.mlp.{name}" for name in names} <= open_checkpoint(str(published)).tensors.keys()
    assert_logits_match(published, tokens, reference_logits(tiny, tokens))

import numpy as np
import pytest
import torch

from lanewise.core.weights.source import open_checkpoint
from tests.families.laguna.models import tiny_laguna
from tests.support.models import FIXTURES, random_tokens, reference_logits
from tests.support.parity import assert_logits_match


@pytest.mark.skipif(not FIXTURES.exists(), reason="the fixtures are not beside this checkout")
@pytest.mark.parametrize("name", ["tiny-laguna", "tiny-laguna-kquant"])
def test_a_file_of_either_dialect_gives_its_recorded_logits(name):
    folder = FIXTURES / "laguna"
    with np.load(folder / f"{name}.expected.npz") as expected:
        assert_logits_match(folder / f"{name}.gguf", expected["tokens"].tolist(), torch.from_numpy(expected["logits"]))


def test_safetensors_under_their_published_names_match_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    published, tokens = tmp_path / "published", random_tokens(60)
    model = AutoModelForCausalLM.from_pretrained(tiny_laguna(tmp_path / "tiny"))
    model._weight_conversions = None  # it would save the names that it loaded
    model.save_pretrained(published)
    names = "experts.7.up_proj.weight", "experts.e_score_correction_bias", "shared_expert.up_proj.weight"
    assert {f"model.layers.1.mlp.{name}" for name in names} <= open_checkpoint(str(published)).tensors.keys()
    assert_logits_match(published, tokens, reference_logits(tmp_path / "tiny", tokens))

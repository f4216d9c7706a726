"""Every family's tiny models give transformers' logits on the CPU, from either container."""

from functools import partial

import pytest

from tests.support.models import random_tokens, reference_logits
from tests.support.parity import assert_logits_match
from tests.support.suite import cases, models_of

TOKENS = random_tokens(150)


def test_a_family_hands_the_suite_its_models(family):
    assert models_of(family), f"tests/families/{family.name}/models.py must define MODELS: see docs/adding-a-family.md"


def in_each_container(models):
    containers = {"safetensors": False, "gguf": True} if models.safetensors else {"gguf": True}
    makers = models.makers(models.variants, models.state_variants).items()
    return {f"{name}-{kind}": partial(make, gguf=gguf) for name, make in makers for kind, gguf in containers.items()}


@pytest.mark.parametrize("make", cases(in_each_container))
def test_a_tiny_model_matches_transformers(tmp_path, make):
    path = make(tmp_path)
    assert_logits_match(path, TOKENS, reference_logits(path, TOKENS))


@pytest.mark.parametrize("quant", ["F32", "F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("make", cases(lambda models: models.makers()))
def test_a_gguf_of_another_type_matches_transformers_on_its_decoded_weights(tmp_path, make, quant):
    path = make(tmp_path, gguf=True, quant=quant)
    assert_logits_match(path, TOKENS, reference_logits(path, TOKENS))

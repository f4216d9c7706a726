"""Every family loads quantised safetensors, and holds exactly the weights of their float32 twins."""

from functools import partial

import pytest
import torch

from lanewise import Engine
from lanewise.core.model import matrices_of
from lanewise.core.weights.formats import FLOAT_TYPES
from tests.support.files import assert_same_values, load
from tests.support.models import random_tokens, unstack_experts
from tests.support.parity import TOLERANCE
from tests.support.quantisers import BLOCK_FP8, GPTQ, MIXED, quantised_twins
from tests.support.suite import cases

SCHEMES = {"fp8": BLOCK_FP8, "modelopt": MIXED, "gptq": GPTQ}


def in_safetensors(models):
    makers = models.makers(models.state_variants) if models.safetensors else {}
    return {name: partial(make, gguf=False) for name, make in makers.items()}


def twins(make, folder):
    unstack_experts(source := make(folder / "source"))
    return [quantised_twins(source, folder / name, scheme) for name, scheme in SCHEMES.items()]


@pytest.mark.parametrize("make", cases(in_safetensors))
def test_quantised_safetensors_hold_the_weights_of_their_twin(tmp_path, make):
    for pair in twins(make, tmp_path):
        quantised, plain = map(load, pair)
        formats = [part.format for matrix in matrices_of(quantised) for part in matrix.parts]
        assert sum(form not in FLOAT_TYPES for form in formats) > len(formats) // 3
        assert_same_values(quantised, plain, rtol=2**-22)  # a family's own factor rounds with a global scale


@pytest.mark.parametrize("make", cases(in_safetensors))
def test_quantised_safetensors_give_the_logits_of_their_twin(tmp_path, pytestconfig, device, make):
    if device == "cpu" and not pytestconfig.getoption("--sweep"):
        pytest.skip("compiles products in several more formats")

    def logits_of(folder):
        with Engine(str(folder), device=device, context=256, parallel=1, no_drafts=True) as engine:
            return torch.cat([engine.logits(random_tokens(40, seed)) for seed in range(5)])

    for pair in twins(make, tmp_path):
        errors = torch.sub(*map(logits_of, pair)).abs().amax(1)
        if device == "cpu":
            assert errors.max() < TOLERANCE
        else:  # weights round to float16 in either twin, which may change a row's experts, and so its later rows
            assert errors.median() < 0.05

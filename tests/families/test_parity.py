"""Every family's tiny models give the logits of an independent implementation, on the CPU, from either container."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.ops import Ops
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.rotary import Rotary
from tests.families.llama.models import tiny_llama
from tests.support.models import random_tokens, reference_logits
from tests.support.parity import TOLERANCE, assert_logits_match, logits_of
from tests.support.suite import cases, models_of, stored_logits

TOKENS = random_tokens(150)


def expected_of(models, path):
    assert models.reference, "MODELS must name a reference: see docs/adding-a-family.md"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ops, "__init__", lambda *_: pytest.fail("a reference must not run Lanewise"))
        return models.reference(path, TOKENS)


def test_a_family_hands_the_suite_its_models_and_a_reference(family):
    models = models_of(family)
    assert models, f"tests/families/{family.name}/models.py must define MODELS: see docs/adding-a-family.md"
    assert models.reference, "MODELS must name a reference, such as reference_logits, which runs transformers"


def in_each_form(models):
    """Each model in each container, and the tiny one in further types."""
    containers = {"safetensors": False, "gguf": True} if models.safetensors else {"gguf": True}
    makers = models.makers(models.variants, models.state_variants).items()
    forms = {f"{name}-{kind}": partial(make, gguf=gguf) for name, make in makers for kind, gguf in containers.items()}
    forms |= {f"tiny-{quant}": partial(models.tiny, gguf=True, quant=quant) for quant in ("F32", "F16", "Q8_0", "Q4_0")}
    return {name: (models, name, make) for name, make in forms.items()}


@pytest.mark.parametrize("case", cases(in_each_form))
def test_a_tiny_model_matches_its_reference(tmp_path, case):
    models, name, make = case
    path = make(tmp_path / name)
    assert_logits_match(path, TOKENS, expected_of(models, path))


def wrong_rope(patch):
    frequencies = Rotary.frequencies
    patch.setattr(Rotary, "frequencies", lambda self: frequencies(self) * 1.01)


def dropped_norm(patch):
    patch.setattr(CpuOps, "norm", lambda self, x, weight, eps: self.operand(x))


def swapped_gate_and_up(patch):
    """As the weights load, since a family may have an activation of its own."""
    stored, other = Weights.stored, {"gate": "up", "up": "gate"}

    def swapped(name):
        return re.sub(r"(?<=ffn_)(gate|up)(?=(_exps|_shexp)?\.weight)", lambda found: other[found[1]], name)

    patch.setattr(Weights, "stored", lambda self, name: stored(self, swapped(name)))


@pytest.mark.parametrize("plant", [wrong_rope, dropped_norm, swapped_gate_and_up])
def test_the_reference_catches_a_planted_fault(family, tmp_path, monkeypatch, plant):
    models = models_of(family)
    path = models.tiny(tmp_path / "tiny-gguf", gguf=True)
    expected = expected_of(models, path)
    plant(monkeypatch)
    moved = float((logits_of(path, TOKENS) - expected).abs().max())
    assert moved > TOLERANCE, f"the fault moves a logit by only {moved:.1g}: give the tiny model settings nearer to 1"


def test_the_tiny_models_have_every_kind_of_layer_that_the_architecture_has(family, tmp_path):
    """With two layers, a forward could be wrong in every fourth, and still match."""
    from transformers import CONFIG_MAPPING

    models, configs = models_of(family), []
    for name, make in models.makers(models.variants, models.state_variants).items():
        make(tmp_path / name)
        configs += [json.loads(file.read_text()) for file in (tmp_path / name).glob("config.json")]
    assert configs or models.reference is not reference_logits
    for model_type in {config["model_type"] for config in configs} & set(CONFIG_MAPPING):
        kind = CONFIG_MAPPING[model_type]
        usual, read = kind().to_dict(), [kind(**own).to_dict() for own in configs if own["model_type"] == model_type]
        for key, values in usual.items():
            if isinstance(values, list) and len(values) == usual["num_hidden_layers"] and not is_sizes(values):
                tried = {value for config in read for value in (config.get(key) or [])[: config["num_hidden_layers"]]}
                assert tried >= set(values), f"no tiny model has a layer whose {key} is in {set(values) - tried}"


def is_sizes(values):
    """A tiny model has other sizes than a published one."""
    return all(isinstance(value, int) and value > 1 for value in values)


@pytest.mark.parametrize("gguf", [False, True])
def test_stored_logits_serve_as_a_reference(tmp_path, gguf):
    path = tiny_llama(tmp_path / "tiny", gguf=gguf)
    save_file({"tokens": torch.tensor(TOKENS), "tiny": reference_logits(path, TOKENS)}, tmp_path / "logits")
    assert_logits_match(path, TOKENS, stored_logits(tmp_path / "logits")(path, TOKENS))

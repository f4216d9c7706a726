"""gpt-oss as OpenAI publishes it: experts in MXFP4, with their blocks and scales apart."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lanewise import Engine, ModelError
from lanewise.core.weights.source import open_checkpoint
from tests.families.gpt_oss.models import tiny_gpt_oss
from tests.support.models import random_tokens, reference_logits
from tests.support.parity import assert_logits_match

TOKENS = random_tokens(60)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, its tensors, and the logits of the experts as transformers unpacks them."""
    folder, generator = tiny_gpt_oss(tmp_path_factory.mktemp("gpt-oss")), torch.Generator().manual_seed(0)
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    unpacked, packed = load_file(file), {}
    for name, values in unpacked.items():
        if values.ndim < 3:
            packed[name] = values.clone()
            continue
        experts, inputs, outputs = values.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales).detach().contiguous()
    save_file({name: values.clone() for name, values in unpacked.items()}, file)
    expected = reference_logits(folder, TOKENS)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return folder, packed, expected


def test_experts_in_mxfp4_stay_so_and_match_transformers(published):
    folder, tensors, expected = published
    save_file(tensors, folder / "model.safetensors")
    assert open_checkpoint(str(folder)).info("model.layers.0.mlp.experts.down_proj").format.name == "MXFP4"
    assert_logits_match(folder, TOKENS, expected)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("down_proj_scales", lambda values: values[:, :-1], "down_proj_scales must have a scale for each 32"),
        ("gate_up_proj_scales", lambda values: values.float(), "gate_up_proj_scales must be"),
        ("gate_up_proj_bias", lambda values: values[0], "gate_up_proj_bias has the shape"),
    ],
)
def test_experts_that_do_not_fit_are_refused_by_name(published, name, change, cause):
    folder, tensors, _ = published
    name = f"model.layers.1.mlp.experts.{name}"
    save_file(tensors | {name: change(tensors[name]).contiguous()}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        Engine(str(folder), device="cpu")

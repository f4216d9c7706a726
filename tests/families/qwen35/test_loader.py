import json
from collections import Counter
from math import prod

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lanewise.core.family import open_synthetic
from lanewise.core.state.kinds import Pages, Slot, Trail
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32
from lanewise.core.weights.synthetic import synthesize
from lanewise.families.qwen35.forward import DeltaMixer
from lanewise.families.qwen35.shapes import blueprint
from tests.families.qwen35.models import tiny_qwen35
from tests.support.convert import finish
from tests.support.files import assert_same_values, edited, load, refused, tensors_of, write_safetensors
from tests.support.quantisers import GPTQ, quantised_twins

VECTOR = TensorInfo(F32, (6,))


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("qwen35"), gguf=True)


def assert_same_bits(first, second):
    assert len(tensors_of(first)) > 40
    torch.testing.assert_close(tensors_of(first), tensors_of(second), rtol=0, atol=0)


def test_a_gguf_and_its_safetensors_load_the_same_bits(gguf_path):
    assert_same_bits(load(gguf_path), load(gguf_path.parent))


@pytest.mark.parametrize(
    ("wrapper", "decoder", "tower"),
    [
        ("", "model.language_model.", "model."),
        ("", "model.language_model.", "model.language_model."),
        ("", "model.language_model.language_model.language_model.", "model.language_model."),
        ("_orig_mod.module.", "model.", ""),
    ],
)
def test_a_multimodal_checkpoint_or_its_fine_tune_loads_as_the_text_model(gguf_path, tmp_path, wrapper, decoder, tower):
    folder = gguf_path.parent
    text = load_file(folder / "model.safetensors")
    nested = {wrapper + name.replace("model.", decoder): values for name, values in text.items()}
    others = {f"{wrapper}{tower}visual.blocks.0.attn.qkv.bias": torch.ones(3), "mtp.fc.weight": torch.ones(2, 4)}
    text_config = json.loads((folder / "config.json").read_text())
    write_safetensors(tmp_path, nested, others, model_type="qwen3_5", text_config=text_config)
    assert_same_bits(load(tmp_path), load(folder))


def test_projections_that_the_converter_has_paired_load_as_separate_ones(gguf_path, tmp_path):
    source, writer = gguf.GGUFReader(gguf_path), gguf.GGUFWriter(tmp_path / "paired.gguf", "qwen35")
    for key, field in source.fields.items():
        if key.startswith("qwen35."):
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in source.tensors}
    for pair, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        (first, kind), (second, _) = (tensors.pop(f"blk.1.{part}.weight") for part in parts)
        tensors[f"blk.1.{pair}.weight"] = np.concatenate([first, second]), kind
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    assert_same_bits(load(tmp_path / "paired.gguf"), load(gguf_path))


def test_heads_that_end_inside_a_block_are_regrouped_rightly(tmp_path):
    source = tiny_qwen35(tmp_path / "source", linear_num_value_heads=4)  # one group of 128 columns holds four heads
    assert_same_values(*map(load, quantised_twins(source, tmp_path, GPTQ)))


def test_the_state_is_declared_for_the_layers_that_have_it(gguf_path):
    model = load(gguf_path)
    assert model.state == (model.cache, model.conv_inputs, model.steps, model.recurrence)
    delta = (0, 1, 2)
    expected = Pages((3,), 256, head_size=64), Trail(delta, 320, reach=3), Trail(delta, 336), Slot(delta, 6 * 32 * 32)
    assert repr(model.state) == repr(expected)


def test_small_tensors_are_contiguous_float32(gguf_path):
    vectors = [tensor for path, tensor in tensors_of(load(gguf_path.parent)).items() if ".parts." not in path]
    assert {(tensor.dtype, tensor.is_contiguous()) for tensor in vectors} == {(torch.float32, True)}


def test_the_list_of_recurrent_layers_wins_over_the_interval(tmp_path):
    path = tiny_qwen35(tmp_path, gguf=True, layer_types=["full_attention", "linear_attention"] * 2)
    for model in (load(edited(path, {"qwen35.full_attention_interval": 4})), load(tmp_path)):
        assert [isinstance(block.mixer, DeltaMixer) for block in model.blocks] == [False, True, False, True]


def test_without_that_list_every_fourth_block_is_attention(gguf_path):
    assert load(edited(gguf_path, {"qwen35.attention.recurrent_layers": None})).cache.layers == (3,)


def test_the_mtp_block_is_skipped(gguf_path):
    settings = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1, "qwen35.attention.recurrent_layers": None}
    assert_same_bits(load(edited(gguf_path, settings, {"blk.4.nextn.enorm.weight": VECTOR})), load(gguf_path))


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"qwen35.attention.head_count_kv": [0, 1, 0, 2]}, {}, "head_count_kv must be a list of 4, each 0 or 2"),
        ({"qwen35.expert_count": 8}, {}, "mixture of experts"),
        ({"qwen35.rope.scaling.type": "yarn"}, {}, "rope scaling is not supported .*yarn"),
        ({"qwen35.ssm.state_size": 48}, {}, "heads of 48 are not supported"),
        ({"qwen35.ssm.group_count": 4}, {}, "6 value heads cannot share 4 key heads"),
        ({"qwen35.attention.recurrent_layers": [True]}, {}, "recurrent_layers must be a list of 4"),
        ({}, {"blk.4.nextn.enorm.weight": VECTOR}, "blk.4.nextn.enorm.weight cannot be used"),
    ],
)
def test_an_unsupported_gguf_is_refused_by_its_cause(gguf_path, settings, tensors, cause):
    with refused(cause):
        load(edited(gguf_path, settings, tensors))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"attn_output_gate": False}, "attention without its gate"),
        ({"linear_value_head_dim": 64}, "value size other than the key size"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types must be"),
    ],
)
def test_unsupported_safetensors_are_refused_by_their_cause(gguf_path, settings, cause):
    with refused(cause):
        load(edited(gguf_path.parent, settings))


@pytest.mark.parametrize(
    ("name", "parameters", "formats"),
    [
        ("qwen35-27b", 26_895_998_464, {"F32": 353, "Q4_K": 433, "Q6_K": 65}),
        ("qwen35-0.8b", 752_393_024, {"F32": 133, "BF16": 187}),
        ("qwen35-35b-a3b", 34_660_610_688, {"F32": 301, "Q4_K": 371, "Q6_K": 61}),
    ],
)
def test_a_synthetic_model_has_the_published_size(name, parameters, formats):
    tensors = open_synthetic(name, torch.device("cpu")).tensors.values()
    assert sum(prod(info.shape) for info in tensors) == parameters
    assert Counter(info.format.name for info in tensors) == formats


def test_a_synthetic_model_loads():
    small = blueprint(
        layers=4, width=256, ffn_width=256, heads=2, kv_heads=1, value_heads=16, tied=True, quantised=True
    )
    model = load(synthesize("small", small, torch.device("cpu")))
    assert (model.vocab, model.cache.layers, model.head_size) == (248_320, (3,), 256)
    assert torch.equal(model.blocks[0].mixer.delta.a, torch.full((16,), -0.1))

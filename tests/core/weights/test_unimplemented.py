"""A setting that would change the arithmetic is implemented or refused, in every family, and others are ignored."""

from dataclasses import replace

import pytest
import torch

from lanewise.core.drafters.models import DrafterSettings
from lanewise.core.errors import ModelError
from lanewise.core.family import families, family_of
from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.unimplemented import refuse_unimplemented
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.files import edited, load, refused, same_model, write_gguf, write_safetensors
from tests.support.suite import models_of

GGUF = {  # a key that begins with a dot is the architecture's
    "prism.hadamard.version": 1,
    "acme.weights.rotation": "givens",
    ".attention.scale": 0.01,
    ".attention.causal": False,
    ".attention.clamp_kqv": 8.0,
    ".attention.max_alibi_bias": 8.0,
    ".attn_logit_softcapping": 50.0,
    ".final_logit_softcapping": 30.0,
    ".logit_scale": 0.25,
    ".residual_scale": 0.22,
    ".hidden_activation": "gelu",
    ".rope.scaling.attn_factor": 3.0,
    ".rope.scaling.yarn_log_multiplier": 0.1,
    ".use_parallel_residual": True,
    ".acme_output_multiplier": 2.0,
}
HF = {
    "attention_multiplier": 0.01,
    "query_pre_attn_scalar": 7,
    "embedding_multiplier": 12,
    "logits_scaling": 8,
    "attn_logit_softcapping": 50,
    "clip_qkv": 8,
    "swiglu_limit": 6,
    "attention_chunk_size": 64,
    "rope_interleaved": True,
    "is_causal": False,
    "no_rope_layers": [1, 0],
    "quantization_config": {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
}
HARMLESS_GGUF = {
    "general.description": "rotated, with hadamard",
    "quantize.imatrix.chunks_count": 80,
    "split.count": 0,
    "acme.build.scale": 3,
    "prism.hadamard.enabled": False,
    ".acme_note": "x",
    ".attention.causal": True,
    ".attention.scale": 0.0,
    ".logit_scale": 1.0,
    ".final_logit_softcapping": 0.0,
    ".rope.scaling.finetuned": True,
    ".rope.mrope_interleaved": True,
    ".vision.attention.scale": 0.5,
}
HARMLESS_HF = {
    "transformers_version": "4.54.0",
    "pretraining_tp": 2,
    "max_window_layers": 28,
    "unsloth_fixed": True,
    "rope_interleaved": False,
    "router_aux_loss_coef": 0.001,
    "init_scale": 0.02,
    "clip_qkv": None,
    "output_gate_type": "swish",
    "vision_config": {"hidden_act": "gelu", "rotate": True},
    "quantization_config": {"transform_config": {}},
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
}


def in_gguf(path, keys):
    own = open_checkpoint(str(path)).architecture
    return edited(path, {own + key if key.startswith(".") else key: value for key, value in keys.items()})


def in_config(folder, keys):
    text = open_checkpoint(str(folder)).metadata.get("text_config")
    return edited(folder, {"text_config": text | keys} if text else keys)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    made = {}

    def make(name):
        family = next(family for family in families() if family.name == name)
        if name not in made:
            made[name] = models_of(family).tiny(tmp_path_factory.mktemp(name), gguf=True)
        return made[name]

    return make


@pytest.mark.parametrize("family", families(), ids=lambda family: family.name)
def test_every_family_obeys_a_setting_or_refuses_it_by_the_key(tiny, family):
    path = tiny(family.name)
    changed = [(path, in_gguf(path, {key: value}), key) for key, value in GGUF.items()]
    if family.model_types:
        changed += [(path.parent, in_config(path.parent, {key: value}), key) for key, value in HF.items()]
    plain = {source: load(source) for source, *_ in changed}
    for source, checkpoint, key in changed:
        try:
            outcome = "ignored" if same_model(load(checkpoint), plain[source]) else key
        except ModelError as refusal:
            outcome = str(refusal)
        assert key in outcome


@pytest.mark.parametrize("family", families(), ids=lambda family: family.name)
def test_harmless_keys_change_nothing(tiny, family):
    path = tiny(family.name)
    given = {key.removeprefix(own.architecture) for own in [open_checkpoint(str(path))] for key in own.metadata}
    pairs = [(path, in_gguf(path, {key: value for key, value in HARMLESS_GGUF.items() if key not in given}))]
    pairs += [(path.parent, in_config(path.parent, HARMLESS_HF))] if family.model_types else []
    for plain, padded in pairs:
        assert same_model(load(padded), load(plain))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {".embedding_scale": 12.0}),
        ("llama", {".attention.sliding_window_pattern": 4}),
        ("qwen3", {".swiglu_clamp": [0.0, 7.0]}),
        ("smollm3", {".attention.sliding_window": 16}),
        ("qwen35", {".attention.sliding_window": 16}),
        ("qwen35", {".ssm.v_head_reordered": False}),
        ("laguna", {".rope.scaling.yarn_attn_factor": 3.0}),
        ("deepseek4", {".expert_group_count": 8}),
    ],
)
def test_what_one_family_implements_another_refuses(tiny, name, keys):
    with refused(next(iter(keys))):
        load(in_gguf(tiny(name), keys))


def test_the_usual_scale_of_attention_may_be_stated(tiny):
    assert load(in_gguf(tiny("llama"), {".attention.scale": 0.125})).head_size == 64


def test_ollamas_spellings_of_yarn_are_read(tiny):
    def loaded(keys):
        cleared = {".rope.scaling.yarn_beta_fast": None, ".rope.scaling.yarn_beta_slow": None}
        return load(in_gguf(tiny("laguna"), cleared | keys)).blocks[0].attention.frequencies

    theirs = loaded({".rope.scaling.beta_fast": 4.0, ".rope.scaling.beta_slow": 2.0, ".rope.scaling.attn_factor": 1.0})
    assert torch.equal(theirs, loaded({".rope.scaling.yarn_beta_fast": 4.0, ".rope.scaling.yarn_beta_slow": 2.0}))
    assert not torch.equal(theirs, loaded({}))


def test_a_key_that_a_loader_has_read_is_the_loaders_to_judge(tmp_path):
    checkpoint = replace(open_checkpoint(str(write_gguf(tmp_path / "a.gguf"))), metadata={"toy.logit_scale": 0.5})
    with refused("toy.logit_scale is 0.5"):
        refuse_unimplemented(checkpoint, own_settings=True)
    assert checkpoint.settings.number("logit_scale") == 0.5
    refuse_unimplemented(checkpoint, own_settings=True)


@pytest.mark.parametrize(
    "keys", [{"partial_rotary_factor": 0.5}, {"attention_value_scale": 0.7}, {"hadamard_block_size": 1024}]
)
def test_a_drafter_is_held_to_the_same_rules(tmp_path, keys):
    target = open_checkpoint(str(tiny_qwen35(tmp_path / "target")))
    drafter = edited(tiny_dflash(tmp_path / "drafter"), keys)
    with refused(f"{next(iter(keys))} is"):
        family_of(target).load_drafter(drafter, load(target), DrafterSettings())


def test_an_adapter_is_refused_as_one(tmp_path):
    with refused("is an adapter, not a model"):
        open_checkpoint(str(write_gguf(tmp_path / "a.gguf", add=lambda writer: writer.add_type("adapter"))))
    folder = write_safetensors(tmp_path / "b", {"a": torch.ones(1)})
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    with refused("is an adapter, not a model"):
        open_checkpoint(str(folder))

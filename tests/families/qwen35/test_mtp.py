from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file

from lanewise.core.family import open_synthetic
from lanewise.core.lanes.window import Window
from lanewise.core.model import matrices_of
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import BF16, Q4_0, Q4_K, Q8_0
from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.synthetic import Blueprint, synthesize
from lanewise.families.qwen35.config import Config
from tests.families.qwen35.drafter_reference import final_states, mtp_states, weights_in
from tests.families.qwen35.drafters import rewrite_gguf, rounded, tiny_qwen35_mtp
from tests.families.qwen35.models import MOE, tiny_qwen35
from tests.support.convert import finish
from tests.support.files import NO_KERNELS, HoldingOps, assert_same_values, edited, refused
from tests.support.kernels import randn
from tests.support.models import random_tokens, unstack_experts
from tests.support.networks import Pair, Stage, assert_close

RESIDUALS, TOKENS = 30 * randn(70, 128), random_tokens(70)
EH_PROJ = "blk.4.nextn.eh_proj.weight"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_qwen35_mtp(tmp_path_factory.mktemp("mtp"), gguf=True)


@pytest.fixture(scope="module")
def headless_path(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("headless"), gguf=True)


@pytest.fixture(scope="module")
def moe_path(tmp_path_factory):
    return tiny_qwen35_mtp(tmp_path_factory.mktemp("moe"), gguf=True, **MOE)


def head_alone(path, changes=None):
    """What an mtp-*.gguf holds."""
    blocks = [name for name in open_checkpoint(str(path)).tensors if name.startswith("blk.")]
    return edited(path, tensors={name: None for name in blocks if not name.startswith("blk.4.")} | (changes or {}))


def step(head, stage, allocation, features, tokens, outputs):
    results = head.step(stage.padded(features), stage.lay_out(Window(allocation, tokens, outputs=outputs)), stage.pools)
    stage.commit()
    return results


def assert_follows(head, weights, **config):
    """Over a prompt in two chunks, and then for two guesses that feed on the head's own states."""
    stage, tokens = Stage(head.ops, head.state), [*TOKENS, 11, 12]
    allocation, features = stage.allocation(), head.features(RESIDUALS.to(head.ops.device))
    step(head, stage, allocation, features[:40], tokens[:40], outputs=1)
    steps = [step(head, stage, allocation, features[40:], tokens[40:70], outputs=20)]
    states = final_states(weights, RESIDUALS)
    for end in (71, 72):
        steps.append(step(head, stage, allocation, head.fed_back(steps[-1][1][-1:]), tokens[end - 1 : end], outputs=1))
        states = torch.cat([states, mtp_states(weights, states, tokens[: end - 1], **config)[-1:]])
    expected = mtp_states(weights, states, tokens, **config)[50:] @ weights["lm_head"].T
    assert_close(head.ops, torch.cat([logits for logits, _ in steps]), expected)


@pytest.mark.parametrize("gguf", [True, False], ids=["gguf", "safetensors"])
def test_a_built_in_head_follows_the_reference(path, ops, gguf):
    head = Pair(path if gguf else path.parent, ops).built_in()
    assert (head.taps, head.feature_width) == ((3,), 128)
    assert_follows(head, weights_in(path.parent))


@pytest.mark.parametrize("form", ["gguf", "safetensors", "experts one by one"])
def test_the_head_of_a_mixture_follows_the_reference(moe_path, tmp_path, ops, form):
    source = moe_path if form == "gguf" else moe_path.parent
    if form == "experts one by one":
        unstack_experts(source := tiny_qwen35_mtp(tmp_path, **MOE))
    assert_follows(Pair(source, ops).built_in(), weights_in(moe_path.parent), **MOE)


def test_a_head_in_a_file_of_its_own_serves_a_model_without_one(path, headless_path, ops):
    assert_follows(Pair(headless_path, ops).drafter(head_alone(path)), weights_in(path.parent))


def test_a_head_without_its_last_norm_takes_the_targets(path, ops):
    pair, weights = Pair(path, ops), weights_in(path.parent)
    head = pair.drafter(head_alone(path, {"blk.4.nextn.shared_head_norm.weight": None}))
    assert_follows(head, weights | {"mtp.norm": weights["model.norm"]})


def as_ollama_writes(source, path, experts_apart):
    """The head has transformers' values, so its norms lack the 1."""
    reader, own = gguf.GGUFReader(source), load_file(source.parent / "model.safetensors")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    keys = {key.removeprefix(f"{writer.arch}."): field.contents() for key, field in reader.fields.items()}
    keys = {key: value for key, value in keys.items() if f"{writer.arch}.{key}" in reader.fields}
    del keys["nextn_predict_layers"], keys["attention.recurrent_layers"]
    keys |= {"block_count": 4, "attention.head_count_kv": [0, 0, 0, 2], "ssm.v_head_reordered": True}
    for key, value in (keys | {"rope.mrope_interleaved": True, "vision.block_count": 1}).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        name = tensor.name.replace("ssm_dt.bias", "ssm_dt").replace("blk.4.", "mtp.layers.0.")
        if name.startswith("mtp.") and "_exps" in name and experts_apart:
            parts = name.split("_")[1:-1]
            for n, expert in enumerate(tensor.data.reshape(len(tensor.data), len(parts), -1, tensor.data.shape[2])):
                for part, rows in zip(parts, expert, strict=True):
                    name = f"mtp.layers.0.mlp.experts.{n}.{part}_proj.weight"
                    writer.add_tensor(name, rows, raw_dtype=tensor.tensor_type)
        elif ".nextn." not in name:
            lacks_one = name.startswith("mtp.") and name.endswith("norm.weight")
            writer.add_tensor(name, tensor.data - 1 if lacks_one else tensor.data, raw_dtype=tensor.tensor_type)
    for name in ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"):
        writer.add_tensor(f"{name}.weight", own[f"{name}.weight"].float().numpy())
    for name in ("v.blk.0.attn_q.bias", "mm.0.weight"):
        writer.add_tensor(name, torch.ones(3).numpy())
    finish(writer)
    return path


@pytest.mark.parametrize("form", ["dense", "stacked experts", "experts one by one"])
def test_ollamas_blob_holds_the_same_model_and_head(path, moe_path, tmp_path, monkeypatch, form):
    monkeypatch.setattr("lanewise.families.qwen35.loader.kernels_for", lambda ops: NO_KERNELS)
    source, ops = path if form == "dense" else moe_path, HoldingOps(torch.device("cpu"))
    pairs = Pair(as_ollama_writes(source, tmp_path / "sha256-0a", form == "experts one by one"), ops), Pair(source, ops)
    assert_same_values(*((pair.target, pair.built_in()) for pair in pairs))


def test_a_model_without_a_head_has_no_built_in_drafter(headless_path, ops):
    assert Pair(headless_path, ops).built_in() is None
    assert Pair(headless_path.parent, ops).built_in() is None


def test_a_whole_model_given_as_the_drafter_is_not_taken_for_its_head(path, ops):
    assert Pair(path, ops).drafter(path) is None


def test_a_heads_own_tables_replace_the_targets(tmp_path, ops):
    embedding, output = randn(384, 128, seed=1).bfloat16(), (randn(384, 128, seed=2) / 6).bfloat16()
    tables = {"blk.4.nextn.embed_tokens.weight": embedding, "blk.4.nextn.shared_head_head.weight": output}
    head = Pair(rewrite_gguf(tiny_qwen35_mtp(tmp_path, gguf=True), tables), ops).built_in()
    assert_follows(head, weights_in(tmp_path) | {"model.embed_tokens": embedding.double(), "lm_head": output.double()})


@pytest.mark.parametrize(("bits", "form"), [(8, Q8_0), (4, Q4_0)])
def test_bits_quantise_its_own_matrices_and_not_the_targets(path, ops, bits, form):
    pair, weights = Pair(path, ops), weights_in(path.parent)
    head, borrowed = pair.built_in(bits=bits), (pair.target.embedding, pair.target.output)
    for matrix in matrices_of(head):
        assert [part.format for part in matrix.parts] == [BF16 if matrix in borrowed else form]
    own = {name: values for name, values in weights.items() if name.startswith("mtp.")}
    assert_follows(head, weights | rounded(own, form.name))


def test_bits_quantise_a_heads_experts_and_not_its_router(moe_path, ops):
    head, weights = Pair(moe_path, ops).built_in(bits=4), weights_in(moe_path.parent)
    ffn = head.body.blocks[0].ffn
    assert [matrix.parts[0].format for matrix in (ffn.logits, ffn.gate_up, ffn.down)] == [BF16, Q4_0, Q4_0]
    own = {name: values for name, values in weights.items() if name.startswith("mtp.") and not name.endswith("gate")}
    assert_follows(head, weights | rounded(own, "Q4_0"), **MOE)


def test_a_dense_head_is_refused_by_a_mixture(path, moe_path, ops):
    with refused("blk.4.ffn_gate_inp.weight is missing"):
        Pair(moe_path, ops).drafter(head_alone(path))


@pytest.mark.parametrize("form", [Q8_0, Q4_K], ids=["between-blocks", "inside-a-block"])
def test_a_quantised_projection_splits_into_its_two_halves(path, ops, form):
    tensors = head_alone(path, {EH_PROJ: TensorInfo(form, (128, 256))}).tensors
    checkpoint = synthesize("head", Blueprint("qwen35", {}, tensors), torch.device("cpu"))
    head, rows = Pair(path, ops).drafter(checkpoint), torch.arange(128, dtype=torch.int32, device=ops.device)
    joined = torch.cat([ops.embed(half, rows) for half in (head.e_proj, head.h_proj)], 1)
    torch.testing.assert_close(joined.cpu(), checkpoint.floats(EH_PROJ, 128, 256), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({EH_PROJ: None, "blk.64.nextn.eh_proj.weight": TensorInfo(BF16, (128, 256))}, "a target of 64 layers, not 4"),
        ({EH_PROJ: TensorInfo(BF16, (64, 128))}, "a target of width 64, not 128"),
        ({"token_embd.weight": TensorInfo(BF16, (500, 128))}, "a target of 500 tokens, not 384"),
        ({"blk.4.attn_q.weight": TensorInfo(BF16, (256, 128))}, "blk.4.attn_q.weight has the shape"),
        ({"blk.4.nextn.hnorm.weight": None}, "blk.4.nextn.hnorm.weight is missing"),
    ],
)
def test_a_head_for_another_target_is_refused_by_name(path, ops, changes, cause):
    with refused(f"^stranger: .*{cause}"):
        Pair(path, ops).drafter(replace(head_alone(path, changes), name="stranger"))


def test_the_synthetic_model_with_a_head_is_the_27b_and_one_more_block():
    plain, whole = (open_synthetic(name, torch.device("cpu")) for name in ("qwen35-27b", "qwen35-27b-mtp"))
    assert Config.from_gguf(whole) == Config.from_gguf(plain)
    assert plain.tensors.items() <= whole.tensors.items()
    assert len(whole.tensors) == 866

"""The forms that a mixture's files take, what its settings must hold, and a synthetic one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import BF16, F32
from lanewise.core.weights.routed import Routed
from lanewise.core.weights.synthetic import synthesize
from lanewise.families.qwen35.shapes import SYNTHETIC
from tests.families.qwen35.models import MOE, tiny_qwen35
from tests.support.files import edited, load, refused, tensors_of, write_safetensors
from tests.support.models import random_tokens, reference_logits, unstack_experts
from tests.support.networks import Pair, tapped
from tests.support.parity import assert_logits_match

SHARED_GATE = "blk.0.ffn_gate_inp_shexp.weight"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("moe"), gguf=True, **MOE)


def assert_same_bits(first, second):
    first, second = tensors_of(load(first)), tensors_of(load(second))
    assert any(".ffn.gate_up." in name for name in first)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_gguf_with_gates_and_ups_fused_loads_the_same_bits(path, tmp_path):
    fused = edited(tiny_qwen35(tmp_path, gguf=True, writing={"fused": True}, **MOE))
    assert "blk.0.ffn_gate_up_exps.weight" in fused.tensors
    assert_same_bits(fused, path)


def test_a_multimodal_checkpoint_with_experts_one_by_one_loads_the_same_bits(path, tmp_path):
    text = load_file(path.parent / "model.safetensors")
    nested = {name.replace("model.", "model.language_model."): values for name, values in text.items()}
    text_config = json.loads((path.parent / "config.json").read_text())
    unstack_experts(write_safetensors(tmp_path, nested, model_type="qwen3_5_moe", text_config=text_config))
    assert "model.language_model.layers.3.mlp.experts.11.up_proj.weight" in edited(tmp_path).tensors
    assert_same_bits(tmp_path, path.parent)


def test_the_shared_gate_may_be_a_vector(path):
    assert edited(path).info(SHARED_GATE).shape == (1, 128)
    assert_same_bits(edited(path, tensors={SHARED_GATE: TensorInfo(F32, (128,))}), path)


def test_projections_that_are_stacked_may_differ_in_type(tmp_path):
    quants = {"up_proj.weight": "Q4_0", "shared_expert_gate.weight": "BF16"}
    path, tokens = tiny_qwen35(tmp_path, gguf=True, quant="Q8_0", writing={"quants": quants}, **MOE), random_tokens(40)
    ffn = load(path).blocks[0].ffn
    assert [len(matrix.parts) for matrix in (ffn.logits, ffn.gate_up, ffn.shared.gate_up)] == [2, 2, 2]
    assert_logits_match(path, tokens, reference_logits(path, tokens))


def test_a_synthetic_mixture_spreads_its_rows_over_the_experts(monkeypatch):
    small = SYNTHETIC["qwen35-35b-a3b"](layers=4, width=128, routed=Routed(256, 8, 32), tied=True, quantised=False)
    ops, routes = CpuOps(), []
    monkeypatch.setattr(ops, "route", lambda *given: routes.append(CpuOps.route(ops, *given)) or routes[-1])
    tapped(Pair(synthesize("small", small, ops.device), ops).target, random_tokens(64), [3])
    even = 256 * (1 - (1 - 8 / 256) ** 32)
    assert [len(layer.experts[32:64].unique()) > 0.85 * even for layer in routes] == [True] * 4


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"expert_count": None}, {}, "qwen35moe.expert_count is missing"),
        ({"expert_used_count": 13}, {}, "a token cannot use 13 of 12 experts"),
        ({"expert_count": 16}, {}, r"ffn_gate_inp.weight has the shape \[12, 128\], but should have \[16, 128\]"),
        ({}, {"blk.2.ffn_up_exps.weight": None}, "blk.2.ffn_up_exps.weight is missing"),
        ({}, {SHARED_GATE: None}, "ffn_gate_inp_shexp.weight is missing"),
        ({}, {"blk.0.ffn_up.weight": TensorInfo(BF16, (96, 128))}, "blk.0.ffn_up.weight cannot be used"),
    ],
)
def test_a_faulty_mixture_is_refused_by_its_cause(path, settings, tensors, cause):
    with refused(cause):
        load(edited(path, {f"qwen35moe.{key}": value for key, value in settings.items()}, tensors))

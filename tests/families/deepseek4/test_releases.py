"""DeepSeek's own safetensors and pulsar's merged file, against plain GGUFs of the same values."""

import json
import re

import gguf
import pytest
import torch
from safetensors.torch import load_file

from lanewise.core.weights.formats import FP8_32, MXFP4
from lanewise.core.weights.source import open_checkpoint
from tests.families.deepseek4.files import BLOCK, NOISE, STAGES, TAPS, random_dspark, read, write_dspark
from tests.families.deepseek4.models import quantised, write
from tests.support import pulsar
from tests.support.files import (
    HoldingOps,
    assert_same_values,
    edited,
    load,
    refused,
    write_safetensors,
)
from tests.support.networks import Pair
from tests.support.quantisers import BLOCK_FP8, Scheme, fp4, fp8, quantised_twins

FP8_ROLES = re.compile(r"attn_(q_a|q_b|kv|output_.)\.weight|_shexp|^output\.weight|main_proj")
PRUNING = {"reap.enabled": True, "reap.layout": "ds4-compact-v1", "reap.layer.keep_count": [6, 4, 6]}


def with_drafter(source):
    pair = Pair(source, HoldingOps(torch.device("cpu")))
    return pair.target, pair.built_in()


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setattr("lanewise.families.deepseek4.loader.kernels_for", lambda ops: None)


def test_deepseeks_fp8_and_fp4_hold_the_values_of_their_twin(tiny, tmp_path):
    def as_released(module, values):
        if ".experts." in module:
            return fp4(module, values)
        return fp8(module, values, (128, 128), "scale", torch.float8_e8m0fnu)

    released, plain = map(load, quantised_twins(tiny.parent, tmp_path, Scheme(BLOCK_FP8.config, as_released)))
    block = released.blocks[0]
    assert (block.attention.output_b.parts[0].format, block.mixture.down.parts[0].format) == (FP8_32, MXFP4)
    assert_same_values(released, plain)


def test_the_safetensors_bring_their_dspark_and_the_previews_mtp_head_is_skipped(tiny, tmp_path):
    """Each stage is a copy of the target's first block, whose names in both containers are already proved."""
    own, drafter = load_file(tiny.parent / "model.safetensors"), random_dspark(tiny)
    first = {name[6:]: tensor for name, tensor in read(tiny)[1].items() if name.startswith("blk.0.")}
    drafter |= {name: first[name[6:]] for name in drafter if name.startswith("blk.") and name[6:] in first}
    block = {name[9:]: values for name, values in own.items() if name.startswith("layers.0.") and "tid2" not in name}
    block["ffn.gate.bias"] = torch.zeros(6)
    stages = {f"mtp.{stage}.{name}": values.clone() for stage in range(STAGES) for name, values in block.items()}
    names = {
        "fc.weight": "mtp.0.main_proj.weight",
        "enc.output_norm.weight": "mtp.0.main_norm.weight",
        "output_norm.weight": "mtp.1.norm.weight",
        **{f"output_hc_{part}.weight": f"mtp.1.hc_head_{part}" for part in ("fn", "base", "scale")},
        **{f"markov_w{n}.weight": f"mtp.1.markov_head.markov_w{n}.weight" for n in (1, 2)},
        "conf_proj.weight": "mtp.1.confidence_head.proj.weight",
    }
    rest = {theirs: torch.tensor(gguf.dequantize(*drafter[ours])) for ours, theirs in names.items()}
    config = json.loads((tiny.parent / "config.json").read_text())
    keys = {"dspark_block_size": BLOCK, "dspark_noise_token_id": NOISE, "dspark_target_layer_ids": TAPS}

    _, got = with_drafter(write_safetensors(tmp_path / "whole", own, stages | rest, **config | keys))
    expected = Pair(tiny, got.ops).drafter(write_dspark(tmp_path / "dspark.gguf", "llama.cpp", drafter, tiny))
    assert (got.taps, got.block_size, got.mask_token) == (tuple(TAPS), BLOCK, NOISE)
    assert_same_values(got, expected)
    assert with_drafter(write_safetensors(tmp_path / "preview", own, stages, **config))[1] is None


def test_pulsars_merged_and_pruned_release_holds_the_values_of_a_plain_file(tiny, tmp_path):
    keys, tensors = read(write_dspark(tmp_path / "merged.gguf", "merged", random_dspark(tiny), tiny))
    router, bias = tensors["blk.1.ffn_gate_inp.weight"], tensors["blk.1.exp_probs_b.bias"]
    router[0][4:], bias[0][4:] = 0, -1e30
    private, plain = {}, {}
    for name in [name for name in tensors if "_exps" in name or FP8_ROLES.search(name)]:
        values = torch.tensor(gguf.dequantize(*tensors.pop(name)))[: 4 if re.match("blk.1.*_exps", name) else None]
        kind = (39 if "down" in name else 40) if "_exps" in name else 38 if "attn_kv" in name else 41
        private[name], exact = pulsar.small_floats(values, kind)
        plain[name] = quantised(exact, "F32")
    plain_path = write(tmp_path / "plain.gguf", "deepseek4", keys, tensors | plain)
    stand_ins = {name: (data, None) for name, data in pulsar.stand_ins(private).items()}
    path = pulsar.described(write(tmp_path / "v3.gguf", "deepseek4", keys | PRUNING, tensors | stand_ins), private)

    (target, drafter), expected = with_drafter(path), with_drafter(plain_path)
    assert [block.mixture.down.count for block in target.blocks] == [6, 4, 6]
    assert open_checkpoint(str(path)).info("dspark.0.ffn_up_exps.weight").format == MXFP4
    assert_same_values((target, drafter), expected)


@pytest.mark.parametrize(
    ("changes", "cause"), [({}, "keep_count does not give"), ({"reap.layout": "v2"}, "this layout of pruned experts")]
)
def test_pruning_keys_must_agree_with_the_tensors(tiny, changes, cause):
    with refused(cause):
        load(edited(tiny, PRUNING | changes))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"scoring_func": "sigmoid"}, "this score of experts"),
        ({"topk_method": "group_limited_greedy"}, "this choice of experts"),
        ({"rope_scaling": {"type": "linear"}}, "this rope scaling"),
        ({"index_head_dim": 96}, "this size of the indexer's heads"),
        ({"index_head_dim": 64}, "layers.1.attn.indexer.* has the shape"),
        ({"compress_ratios": [0, 4]}, "compress_ratios must give each of 3 layers"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tiny, settings, cause):
    with refused(cause):
        load(edited(tiny.parent, settings))

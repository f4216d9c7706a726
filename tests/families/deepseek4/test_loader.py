from dataclasses import replace

import gguf
import pytest
import torch

from lanewise.core.family import open_synthetic
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32, ROCMFP2, ROCMFP3, ROCMFP4
from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.synthetic import synthesize
from lanewise.families.deepseek4 import shapes
from lanewise.families.deepseek4.config import Config
from tests.families.deepseek4.files import read
from tests.families.deepseek4.models import quantised, write
from tests.support.convert import finish
from tests.support.files import edited, load, refused, tensors_of
from tests.support.networks import Pair, tapped


def same_weights(one, other):
    one, other = tensors_of(one), tensors_of(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def test_the_keys_and_tensors_that_some_converters_add_change_nothing(tiny):
    keys = {"nextn_predict_layers": 1, "vocab_size": 384, "embedding_length_out": 256, "swiglu_clamp_exp": 1.5}
    spare = dict.fromkeys(("blk.1.exp_probs_b_vl.bias", "blk.0.exp_probs_b.bias"), TensorInfo(F32, (6,)))
    model = load(edited(tiny, {f"deepseek4.{key}": value for key, value in keys.items()}, spare))
    assert model.config == load(tiny).config
    assert same_weights(model, load(tiny))


def test_each_layer_has_its_own_limits(tiny):
    model = load(edited(tiny, {"deepseek4.swiglu_clamp_exp": [1, 2, 3, 9], "deepseek4.swiglu_clamp_shexp": [4, 5, 6]}))
    assert [(block.mixture.limit, block.mixture.shared_limit) for block in model.blocks] == [(1, 4), (2, 5), (3, 6)]


def test_shards_whose_first_holds_no_tensor_load_as_the_whole_file_does(tiny, tmp_path):
    keys, tensors = read(tiny)
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "deepseek4", split_max_tensors=40, small_first_shard=True)
    for key, field in gguf.GGUFReader(tiny).fields.items():
        if key in keys:
            writer.add_key_value(key, keys[key], field.types[0])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    first, *others = sorted(tmp_path.iterdir())
    assert len(others) > 1
    assert same_weights(load(first), load(tiny))


def test_a_model_runs_in_luceboxs_types_even_where_they_change_from_layer_to_layer(tiny, ops):
    blueprint = shapes.blueprint(load(tiny).config)
    forms = {"blk.0.ffn_gate_exps": ROCMFP2, "blk.1.ffn_down_exps": ROCMFP3, "blk.1.attn_kv": ROCMFP4}
    tensors = {
        name: replace(info, format=forms.get(name.removesuffix(".weight"), F32))
        if name.endswith(("exps.weight", "attn_kv.weight"))
        else info
        for name, info in blueprint.tensors.items()
    }
    checkpoint = synthesize("lucebox", replace(blueprint, tensors=tensors), torch.device("cpu"))
    model = Pair(checkpoint, ops).target
    assert [part.format for part in model.blocks[0].mixture.gate_up.parts] == [ROCMFP2, F32]
    assert tapped(model, range(9), [2]).isfinite().all()


@pytest.mark.parametrize("padded", [False, True], ids=["cut", "padded"])
def test_a_pruned_layer_is_one_that_never_chooses_its_last_experts(tiny, tmp_path, ops, padded):
    keys, whole = read(tiny)
    router, bias = "blk.1.ffn_gate_inp.weight", "blk.1.exp_probs_b.bias"
    whole[router][0][4:], whole[bias][0][4:] = 0, -1e30
    cut = [f"blk.1.ffn_{part}_exps.weight" for part in ("gate", "up", "down")] + [router, bias] * (not padded)
    pruned = whole | {name: (whole[name][0][:4], whole[name][1]) for name in cut}
    paths = [write(tmp_path / f"{n}.gguf", "deepseek4", keys, tensors) for n, tensors in enumerate((whole, pruned))]
    models = [Pair(path, ops).target for path in paths]
    assert [block.mixture.down.count for block in models[1].blocks] == [6, 4, 6]
    assert torch.equal(*(tapped(model, range(30), [2]) for model in models))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("attention.key_length", 192, "this head size"),
        ("attention.head_count_kv", 2, "more than one key head"),
        ("attention.output_group_count", 3, "4 heads do not make 3 groups"),
        ("attention.indexer.top_k", 5000, "keeps 5000 blocks"),
        ("attention.compress_ratios", [0, 4], "each of 3 layers"),
        ("attention.compress_ratios", [0, 4, 64], "0, 4 or 128"),
        ("attention.compress_ratios", [0, 128, 128], "blk.1.indexer.* cannot be used"),
        ("block_count", 2**30, "each of 1073741824 layers"),
        ("hyper_connection.count", 2, "residual lanes"),
        ("expert_gating_func", 2, "this score of experts"),
        ("expert_used_count", 7, "cannot use 7 of 6"),
        ("swiglu_clamp_exp", 300.0, "swiglu_clamp_exp must be at most 256"),
        ("swiglu_clamp_exp", [1.0], "1 values for 3 layers"),
        ("swiglu_clamp_exp", [1.0, "x", 1.0], "swiglu_clamp_exp must be a positive number"),
        ("hash_layer_count", 2, "blk.1.ffn_gate_tid2eid.weight is missing"),
        ("rope.dimension_count", 256, "256"),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(tiny, key, value, cause):
    with refused(cause):
        load(edited(tiny, {f"deepseek4.{key}": value}))


def test_tables_and_routers_must_not_name_experts_that_are_missing(tiny, tmp_path):
    for layer, cause in enumerate(["tid2eid.weight names an expert", "routes to more than its 4 experts"]):
        keys, tensors = read(tiny)
        cut = {
            name: (data[:4], kind)
            for name, (data, kind) in tensors.items()
            if f"{layer}.ffn" in name and "exps" in name
        }
        with refused(cause):
            load(write(tmp_path / f"{layer}.gguf", "deepseek4", keys, tensors | cut))


@pytest.mark.parametrize(("type_id", "owner"), [(105, "Lucebox"), (106, "Lucebox")])
def test_a_type_whose_layout_is_not_published_is_refused_by_name(tmp_path, type_id, owner):
    path = write(tmp_path / "private.gguf", "deepseek4", {}, {"odd": quantised(torch.zeros(256), "F32")})
    data = bytearray(path.read_bytes())
    data[data.index(b"odd") + 3 + 4 + 8] = type_id
    path.write_bytes(data)
    with refused(f"odd has the unsupported type {type_id} .{owner}'s"):
        open_checkpoint(str(path))


def test_the_next_release_is_another_architecture(tiny):
    with refused("the architecture deepseek41 is not supported"):
        load(replace(open_checkpoint(str(tiny)), architecture="deepseek41"))


@pytest.mark.parametrize(("name", "experts", "gib"), [("flash-half", 128, 44.5), ("flash", 256, 86.3)])
def test_the_synthetic_models_have_the_published_shapes(name, experts, gib):
    checkpoint = open_synthetic(f"deepseek4-{name}", torch.device("cpu"))
    config = Config.read(checkpoint)
    assert replace(config, yarn=replace(config.yarn, magnitude=1.0)) == shapes.flash(experts)
    assert sum(not tensor.startswith("dspark") for tensor in checkpoint.tensors) == 1328
    assert checkpoint.nbytes / 2**30 == pytest.approx(gib, abs=0.1)

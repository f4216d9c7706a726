"""What the flags for steering mean, what they refuse, and that they name a prefix on disk."""

import math
from dataclasses import replace

import pytest
import torch

from lanewise import Engine, LanewiseError, SetupError
from lanewise.core.model import Model
from lanewise.core.model.plain import PlainDecoder
from lanewise.core.options import Options
from lanewise.core.startup.steering import steering_for
from lanewise.core.startup.steering_options import SteeringOptions, unsteered, with_absolute_paths
from lanewise.core.weights.source import open_checkpoint
from tests.families.deepseek4.models import tiny_deepseek4
from tests.families.qwen3.models import tiny_qwen3
from tests.support.files import load
from tests.support.models import random_tokens
from tests.support.parity import TOLERANCE
from tests.support.steering import adding, hooked_logits, unit_vectors, write_control_vector, write_directions

A, B, ROWS = unit_vectors(4, 128, 0), unit_vectors(4, 128, 1), unit_vectors(3, 64, 2)
PROMPT = random_tokens(300)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_qwen3(tmp_path_factory.mktemp("qwen3"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return load(tiny_deepseek4(tmp_path_factory.mktemp("deepseek4")))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_control_vector("a.gguf", {n: A[n] for n in (1, 2, 3)})
    write_control_vector("b.gguf", {n: B[n] for n in (3, 2)})
    write_directions(tmp_path / "rows.f32", ROWS)


@pytest.fixture
def start(target, device):
    return lambda **options: Engine(target, **{"device": device, "context": 320, "no_drafts": True} | options)


def edits(model, **options):
    return steering_for(model, "acme", SteeringOptions.of(Options("model", **options)))


def test_files_add_up_within_the_range_on_every_stage(start, target):
    options = {"control_vector": ["a.gguf"], "control_vector_scaled": {"b.gguf": -2, "a.gguf": 0.5}}
    with start(**options, control_vector_layer_range=(1, 2), device="cpu", target_gpus="cpu,cpu") as engine:
        got = torch.as_tensor(engine.logits(PROMPT[:20]))
    expected = hooked_logits(target, PROMPT[:20], [(1, adding(1.5 * A[1])), (2, adding(1.5 * A[2] - 2 * B[2]))])
    torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCE)


def test_a_prefix_on_disk_serves_only_the_same_vectors_and_scales(start):
    def ask(**options):
        with start(kv_cache_dir="prefixes", parallel=1, **options) as engine:
            reply = engine.generate(PROMPT, max_tokens=2)
        return bool(reply.cached_tokens), reply.logprobs

    (_, plain), (resumed, steered) = ask(), ask(control_vector="a.gguf")
    assert not resumed
    assert steered != plain
    assert ask(control_vector_scaled="a.gguf:1") == (True, steered)
    assert ask(control_vector_scaled="a.gguf:0") == (True, plain)
    write_control_vector("a.gguf", {1: A[1], 2: A[2], 3: B[3]})
    assert not ask(control_vector="a.gguf")[0]


def test_each_scale_and_place_has_a_fingerprint_of_its_own(deepseek):
    write_control_vector("add.gguf", {1: ROWS[1]})
    write_control_vector("project.gguf", {1: ROWS[1]}, mode="project")
    choices = [{"control_vector_scaled": f"{name}.gguf:{scale}"} for name in ("add", "project") for scale in (1, 2)]
    choices += [{"dir_steering_file": "rows.f32", f"dir_steering_{at}": n} for at in ("attn", "ffn") for n in (1, 2)]
    assert len({edits(deepseek, **options)[1].fingerprint() for options in choices}) == 8


def test_new_weights_are_steered_as_the_old_were(start, target):
    name = "model.layers.2.mlp.down_proj.weight"
    weights = open_checkpoint(str(target)).floats(name, 128, 192)
    with start(control_vector="a.gguf", parallel=1) as engine:
        before = torch.as_tensor(engine.logits(PROMPT[:9]))
        engine.update_weights({name: weights})
        assert torch.equal(torch.as_tensor(engine.logits(PROMPT[:9])), before)


@pytest.mark.parametrize(
    ("scales", "attention", "ffn"),
    [({}, [], [1]), ({"dir_steering_attn": -2}, [-2], []), ({"dir_steering_ffn": 3}, [], [3])],
)
def test_a_scale_that_is_not_given_is_zero_unless_both_are_missing(deepseek, scales, attention, ffn):
    own = edits(deepseek, dir_steering_file="rows.f32", **scales)[0]
    assert [[scale for _, scale in edit.directions] for edit in (own.attention, own.ffn)] == [attention, ffn]


@pytest.mark.parametrize(("ends", "layers"), [("-1 -1", [1, 2, 3]), ("2,0", [2, 3]), ("0,1", [1]), ("3,99", [3])])
def test_a_range_includes_its_ends_and_may_be_open(target, ends, layers):
    assert sorted(edits(load(target), control_vector="a.gguf", control_vector_layer_range=ends)) == layers


def test_paths_survive_a_change_of_folder_and_a_reference_is_not_steered(tmp_path):
    plain = Options("model")
    options = replace(plain, control_vector='"a,b",c', control_vector_scaled="d:e:-0.5", dir_steering_file="f")
    moved = SteeringOptions.of(with_absolute_paths(options))
    assert moved.control_vectors == ((tmp_path / "a,b", None), (tmp_path / "c", None), (tmp_path / "d:e", -0.5))
    assert (moved.directions, unsteered(options), with_absolute_paths(plain)) == (tmp_path / "f", plain, plain)


def refusal_of(model, **options):
    with pytest.raises(LanewiseError) as caught:
        edits(model, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dir_steering_ffn": 1}, "--dir-steering-ffn needs a --dir-steering-file"),
        ({"dir_steering_file": "rows.f32", "dir_steering_attn": -101}, "attn must be from -100 to 100"),
        ({"dir_steering_file": "rows.f32", "dir_steering_ffn": math.nan}, "ffn must be from -100 to 100"),
        ({"dir_steering_file": "a.gguf"}, "a control vector goes to --control-vector"),
        ({"dir_steering_file": "none"}, "none: no such file"),
        ({"dir_steering_file": ""}, "must name a file"),
        ({"control_vector": "rows.f32"}, "not a GGUF file"),
        ({"control_vector": "a.gguf"}, "direction.1 is F32 [128], but should be F32 [64]"),
        ({"control_vector": "a.gguf,"}, "must name files"),
        ({"control_vector_scaled": "a.gguf"}, "takes FILE:SCALE"),
        ({"control_vector_scaled": "a.gguf:inf"}, "takes FILE:SCALE"),
        ({"control_vector_layer_range": "1,2"}, "needs a --control-vector"),
        ({"control_vector": "a.gguf", "control_vector_layer_range": "2"}, "takes a first and a last layer"),
        ({"control_vector": "a.gguf", "control_vector_layer_range": "2,1"}, "ends before it starts"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(deepseek, options, cause):
    assert cause in refusal_of(deepseek, **options)


@pytest.mark.parametrize(
    ("vectors", "glp", "cause"),
    [
        ({}, {}, "it has no tensors"),
        ({0: ROWS[0]}, {}, "start at layer 1"),
        ({1: ROWS[1], 3: ROWS[2]}, {}, "direction.3, but the model's last layer is 2"),
        ({7: ROWS[1]}, {}, "leaves out all its layers"),
        ({1: ROWS[1], "direction.01": ROWS[2]}, {}, "two directions for layer 1"),
        ({"token_embd.weight": ROWS}, {}, "not a control vector"),
        ({1: ROWS[1].half()}, {}, "is F16 [64]"),
        ({1: ROWS}, {}, "is F32 [3, 64]"),
        ({1: ROWS[1] / 0}, {}, "not finite"),
        ({1: ROWS[1] * 1e30}, {"alpha_default": 1e30}, "too large for float32"),
        ({1: ROWS[1]}, {"alpha_default": "much"}, "must be a finite number"),
        ({1: ROWS[1]}, {"mode": "clamp"}, "glp.mode is 'clamp'"),
        ({1: ROWS[1]}, {"rank": 2}, "glp.rank is 2"),
        ({1: ROWS[1]}, {"spec_version": 2}, "glp.spec_version is 2"),
        ({1: ROWS[1]}, {"hook_point": "ffn_out"}, "glp.hook_point is 'ffn_out'"),
    ],
)
def test_a_control_vector_that_does_not_fit_is_refused(deepseek, vectors, glp, cause):
    write_control_vector("c.gguf", vectors, **glp)
    assert cause in refusal_of(deepseek, control_vector="c.gguf", control_vector_layer_range="1,5")


def test_a_damaged_file_is_refused(deepseek, tmp_path):
    whole = write_control_vector(tmp_path / "c.gguf", {1: ROWS[1]}).read_bytes()
    for size in range(4, len(whole), 29):
        (tmp_path / "cut").write_bytes(whole[:size])
        assert "cut short" in refusal_of(deepseek, control_vector="cut")
    for rows, cause in [(ROWS[:2], "512 bytes, but should have 768"), (ROWS / 0, "not finite")]:
        write_directions(tmp_path / "wrong", rows)
        assert cause in refusal_of(deepseek, dir_steering_file="wrong")


def test_a_family_that_declares_nothing_refuses_by_name(target):
    class Outside(Model):
        layer, head = PlainDecoder.layer, PlainDecoder.head

    plain = load(target)
    outside = Outside(plain.ops, plain.embedding, plain.output, plain.blocks, plain.state, plain.max_context)
    assert edits(outside) == {}
    assert "--control-vector does not apply to the acme family" in refusal_of(outside, control_vector="a.gguf")


def test_a_start_refuses_before_it_reads_any_weights(start, monkeypatch):
    monkeypatch.setattr("lanewise.core.startup.loading.loading", lambda *_: pytest.fail("it began to load"))
    with pytest.raises(SetupError, match="--dir-steering-file does not apply to the qwen3 family"):
        start(dir_steering_file="rows.f32")


def test_parts_that_are_not_what_a_layer_passes_on_are_refused(start, monkeypatch):
    monkeypatch.setattr(PlainDecoder, "residual_parts", (True, False))
    with pytest.raises(SetupError, match="PlainDecoder cannot be steered"):
        start(control_vector="a.gguf")

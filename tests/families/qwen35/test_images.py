"""Qwen3.5's pixels, positions and tower are transformers', from safetensors and from an mmproj."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lanewise import Engine, LanewiseError
from lanewise.cluster.replica import _card
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.families.qwen35.images import Processor
from tests.families.qwen35.models import MOE, PIXELS, seeing_qwen35, tiny_qwen35, write_mmproj
from tests.support import hub
from tests.support.images import asking, noise, reference_logprobs, seeing_reference
from tests.support.launches import assert_launches_are_registered
from tests.support.parity import TOLERANCE

IMAGES = [noise(333, 150), noise(200, 420, seed=1)]
QUESTION = asking("Look:", IMAGES[0], "and", IMAGES[1], "What?")
SMALL = {"context": 512, "parallel": 1, "no_drafts": True}


def their_processor(**changes):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil(**PIXELS | changes)


def reply_of(target, device="cpu", **options):
    with Engine(target, device=device, **SMALL | options) as engine:
        return engine.generate(QUESTION, max_tokens=12, ignore_eos=True)


def sees(target, report=lambda line: None, **options):
    return assemble(Options(str(target), device="cpu", **SMALL | options), report).summary.images is not None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_qwen35(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def ggufs(folder, tmp_path_factory):
    """A folder with a model and its tower in two types, as repositories have them."""
    model = tiny_qwen35(tmp_path_factory.mktemp("text"), gguf=True)
    own = tmp_path_factory.mktemp("ggufs")
    shutil.copy(model, own / "model-BF16.gguf")
    write_mmproj(folder, own / "mmproj-F16.gguf")
    (own / "mmproj-F32.gguf").write_bytes(b"never read")
    return own


@pytest.mark.parametrize(("least", "most"), [(1 << 16, 1 << 24), (1 << 16, 1 << 17), (1 << 12, 1 << 12)])
def test_sizes_are_transformers_and_within_the_planned_tokens(least, most):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    ours, sides = Processor(32, least, most), [1, 15, 16, 48, 150, 200, 333, 400, 720, 1080, 1920, 5000, 12_000]
    for size in ((height, width) for height in sides for width in sides if max(height / width, width / height) <= 200):
        assert ours.size(*size) == smart_resize(*size, 32, least, most)
        assert 0 < ours.tokens(*ours.size(*size)) <= ours.most_tokens


def test_the_pixels_are_transformers():
    (pixels,), _ = Processor(32, 1 << 16, 1 << 24).fit(IMAGES[0])
    patches = their_processor(do_rescale=False, do_normalize=False)([IMAGES[0]], return_tensors="np")["pixel_values"]
    expected = patches.reshape(6, 12, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0].transpose(0, 2, 5, 1, 3, 6, 4)
    assert np.array_equal(pixels, expected.reshape(192, 384, 3))


@pytest.mark.parametrize("changes", [{}, MOE], ids=["dense", "moe"])
def test_a_reply_to_two_images_has_the_logprobs_of_transformers(tmp_path, device, changes):
    reply, model = reply_of(seeing_qwen35(tmp_path, **changes), device), seeing_reference(tmp_path)
    slots = torch.tensor([reply.prompt_token_ids + reply.token_ids]) == model.config.image_token_id
    slots[:, len(reply.prompt_token_ids) :] = False
    inputs = their_processor()(IMAGES, return_tensors="pt")
    expected = reference_logprobs(model, reply, **inputs, mm_token_type_ids=slots.int())
    errors = (torch.tensor(reply.logprobs) - expected).abs()
    assert errors.max() < TOLERANCE if device == "cpu" else errors.median() < 0.02  # float16 may change an expert


def test_an_mmproj_gives_the_reply_of_its_safetensors(folder, ggufs):
    assert reply_of(folder, mmproj=ggufs / "mmproj-F16.gguf").logprobs == reply_of(folder).logprobs


def test_a_tower_leaves_the_logits_of_text_alone(folder):
    def logits(**options):
        with Engine(folder, device="cpu", **SMALL | options) as engine:
            return engine.logits(range(500, 540))  # an image's own tokens among them

    assert torch.equal(logits(), logits(no_mmproj=True))


def test_a_folder_brings_its_tower_and_a_lone_file_none(ggufs):
    assert sees(ggufs)
    assert not sees(ggufs, no_mmproj=True)
    assert not sees(ggufs / "model-BF16.gguf")
    assert sees(ggufs / "model-BF16.gguf", mmproj=str(ggufs / "mmproj-F16.gguf"))


def test_replicas_whose_folders_bring_other_towers_are_told_apart(folder, ggufs, tmp_path):
    other = shutil.copytree(ggufs, tmp_path / "other")
    write_mmproj(folder, other / "mmproj-F16.gguf", image_min_pixels=4096)
    for no_mmproj, kinds in [(False, 2), (True, 1)]:
        assert len({_card(Options(str(own), no_mmproj=no_mmproj)).fingerprint for own in (ggufs, other)}) == kinds


def test_a_hub_name_brings_its_tower_and_then_needs_no_network(ggufs, tmp_path):
    shutil.copytree(ggufs, tmp_path / "remote" / "acme" / "seer")
    with hub.serving(tmp_path) as server:
        assert not sees("acme/seer:BF16", no_mmproj=True)
        assert server.downloads == ["model-BF16.gguf"]
        assert sees("acme/seer:BF16")
        assert server.downloads == ["model-BF16.gguf", "mmproj-F16.gguf"]
        requests = server.requests
        assert sees("acme/seer:BF16")
        assert server.requests == requests


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"projection_dim": 256}, "for a model of width 256, not 128"),
        ({"projector": "gemma3"}, "its projector is gemma3"),
        ({"deepstack": [False, True]}, "deepstack layers is not supported"),
        ({"block_count": 1, "deepstack": [False]}, "v.blk.1.* cannot be used"),
        ({"attention.head_count": 5}, "5 heads in a width of 96"),
    ],
)
def test_a_wrong_mmproj_is_refused_by_name(folder, tmp_path, settings, cause):
    with pytest.raises(LanewiseError, match=cause):
        sees(folder, mmproj=str(write_mmproj(folder, tmp_path / "mmproj.gguf", **settings)))


def test_flags_for_images_are_refused_where_they_cannot_be_obeyed(ggufs):
    model, mmproj = str(ggufs / "model-BF16.gguf"), str(ggufs / "mmproj-F16.gguf")
    for target, options, cause in [
        (mmproj, {}, "give it as --mmproj"),
        (model, {"mmproj": model}, "this file is not an mmproj"),
        (model, {"image_max_tokens": 9}, "found no tower"),
        (model, {"mmproj": mmproj, "no_mmproj": True}, "--no-mmproj turns those off"),
    ]:
        with pytest.raises(LanewiseError, match=cause):
            sees(target, **options)


def test_a_tower_that_nobody_asked_for_and_that_cannot_run_leaves_a_text_model(folder, tmp_path):
    config, lines = shutil.copytree(folder, tmp_path / "model") / "config.json", []
    settings = json.loads(config.read_text())
    settings["vision_config"]["deepstack_visual_indexes"] = [1]
    config.write_text(json.dumps(settings))
    assert not sees(config.parent, lines.append)
    assert any("Taking text only" in line and "deepstack" in line for line in lines)


def test_updated_weights_reach_the_tower_and_drop_its_old_rows(folder, tmp_path):
    file, name = (
        shutil.copytree(folder, tmp_path / "model") / "model.safetensors",
        "model.visual.merger.linear_fc2.bias",
    )
    tensors = {key: values.clone() for key, values in load_file(file).items()}
    tensors[name] += 1
    with Engine(folder, device="cpu", **SMALL) as engine:
        before = engine.generate(QUESTION, max_tokens=12, ignore_eos=True)
        engine.update_weights({name: tensors[name]})
        after = engine.generate(QUESTION, max_tokens=12, ignore_eos=True)
    save_file(tensors, file)
    assert before.logprobs != after.logprobs == reply_of(file.parent).logprobs


def test_a_tower_launches_only_registered_kernels(folder):
    assert_launches_are_registered("qwen35", folder)

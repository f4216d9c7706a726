"""Whatever is done to a drafter, a tower or a control vector, the model replies or the file is refused in one line."""

import json
import random
from dataclasses import replace

import pytest

from lanewise import Engine
from lanewise.core.startup import loading, tower
from lanewise.core.weights.source import open_checkpoint, open_mmproj
from lanewise.core.weights.vectors import read_control_vector
from tests.families.deepseek4.files import random_dspark, write_dspark
from tests.families.deepseek4.models import tiny_deepseek4
from tests.families.idefics3.models import tiny_idefics3
from tests.families.laguna import drafters as laguna
from tests.families.laguna.models import tiny_laguna
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import seeing_qwen35, tiny_qwen35, write_mmproj
from tests.support.dflash2 import tiny_dflash2
from tests.support.images import asking, noise
from tests.support.mutation import CASES, SIZES, assert_works_or_refuses, mutated, odd_byte, rewrite
from tests.support.steering import unit_vectors, write_control_vector

SMALL = {"device": "cpu", "parallel": 1, "no_prefix_cache": True}
DRAFTERS = {
    "dflash": (tiny_qwen35, lambda folder, _: tiny_dflash(folder)),
    "dflash2": (tiny_qwen35, lambda folder, _: tiny_dflash2(folder)),
    "dflash2-gguf": (tiny_qwen35, lambda folder, _: tiny_dflash2(folder, as_gguf=True)),
    "laguna": (tiny_laguna, lambda folder, _: laguna.tiny_dflash(folder, "safetensors")),
    "laguna-gguf": (tiny_laguna, lambda folder, _: laguna.tiny_dflash(folder, "poolside")),
    "dspark": (tiny_deepseek4, lambda folder, own: write_dspark(folder / "a.gguf", "ds4", random_dspark(own), own)),
}


def changes(sound, rng, count):
    """Damaged settings, each as what differs from the sound ones. None stands for a key that is dropped."""
    for _ in range(count):
        odd = mutated(dict(sound), rng, SIZES)
        yield {key: odd.get(key) for key in (*sound, *odd) if odd.get(key) != sound.get(key)}


def changed(sound, change):
    return {key: value for key, value in {**sound, **change}.items() if value is not None}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_drafter_with_odd_settings_changes_no_reply(kind, tmp_path, tmp_path_factory, monkeypatch, caplog):
    def reply(**options):
        with Engine(target, context=24, budget=4, **SMALL, **options) as engine:
            return engine.generate([1, 2, 3], max_tokens=4).logprobs

    def attempt(change):
        odd = replace(sound, metadata=changed(sound.metadata, change))
        monkeypatch.setattr(loading, "open_checkpoint", lambda name: odd if name == drafter else open_checkpoint(name))
        caplog.clear()
        assert reply(drafter=drafter) == plain
        assert [record.exc_info for record in caplog.records if record.levelname == "ERROR"] == []

    make_target, make_drafter = DRAFTERS[kind]
    target = make_target(tmp_path_factory.mktemp("target"))
    sound, plain = open_checkpoint(drafter := str(make_drafter(tmp_path, target))), reply(no_drafts=True)
    assert_works_or_refuses(attempt, [{}, *changes(sound.metadata, random.Random(0), CASES // 40)])


def see(target, **options):
    with Engine(target, context=256, no_drafts=True, image_max_tokens=16, **SMALL, **options) as engine:
        assert engine.generate(asking(noise(70, 50), "What?"), max_tokens=1).token_ids


@pytest.mark.parametrize("make", [seeing_qwen35, lambda folder: tiny_idefics3(folder, chat=True)], ids=range(2))
@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json"])
def test_a_tower_with_odd_settings(make, name, tmp_path):
    def attempt(change):
        own = changed(settings, change)
        file.write_text(json.dumps(own if settings is sound else sound | {"vision_config": own}))
        see(tmp_path)

    sound = json.loads((file := make(tmp_path) / name).read_text())
    settings = sound.get("vision_config", sound)
    assert_works_or_refuses(attempt, [{}, *changes(settings, random.Random(0), CASES // 40)])


def test_an_mmproj_with_odd_settings(tmp_path, monkeypatch):
    def attempt(change):
        monkeypatch.setattr(tower, "open_mmproj", lambda _: replace(sound, metadata=changed(sound.metadata, change)))
        see(folder, mmproj=file)

    file = write_mmproj(folder := seeing_qwen35(tmp_path / "model"), tmp_path / "mmproj.gguf")
    sound = open_mmproj(str(file))
    assert_works_or_refuses(attempt, [{}, *changes(sound.metadata, random.Random(0), CASES // 40)])


def test_a_control_vector_with_odd_bytes(tmp_path):
    def attempt(data):
        rewrite(file, data)
        assert all(own.shape == (4,) and own.isfinite().all() for own in read_control_vector(file, 4).vectors.values())

    vectors, rng = dict(enumerate(unit_vectors(2, 4, 0), 1)), random.Random(0)
    file = write_control_vector(tmp_path / "a.gguf", vectors, mode="project", rank=1, alpha_default=0.5)
    sound = file.read_bytes()
    assert_works_or_refuses(attempt, (odd_byte(sound, rng)[: rng.choice([None] * 9 + [n])] for n in range(CASES)))

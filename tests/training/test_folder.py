"""A training folder is never anyone else's, and always holds a whole checkpoint."""

import json
import random
from itertools import count
from threading import Event

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lanewise.core.drafters.training import folder as folders
from lanewise.core.drafters.training.folder import DrafterFolder, locked
from lanewise.core.drafters.training.trainer import Trainer
from lanewise.core.errors import GenerationError, ModelError, SetupError
from tests.support.mutation import CASES, assert_works_or_refuses, mutated, scrambled
from tests.support.training import config_of, contents, cycling_target, run

TICKS = 12


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return cycling_target(tmp_path_factory.mktemp("models") / "cycle")


@pytest.fixture(autouse=True)
def _no_closing_measure(monkeypatch):
    monkeypatch.setattr("lanewise.training.run._measure", lambda *_: [])


@pytest.fixture
def out(target, tmp_path):
    run(target, tmp_path / "out", TICKS)
    return tmp_path / "out"


def likeness(one, other):
    first, second = (load_file(each / "model.safetensors")["fc.weight"].flatten().float() for each in (one, other))
    return torch.cosine_similarity(first, second, 0)


def test_format_1_is_the_published_layout_with_a_section_and_a_history(out):
    config = config_of(out)
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]
    assert (config["architectures"], config["block_size"]) == (["DFlashDraftModel"], 8)
    assert sorted(config["dflash_config"]) == ["mask_token_id", "target_layer_ids"]
    assert config["lanewise_training"] == {"format": 1, "target": "cycle", "from": None}
    with safe_open(out / "model.safetensors", "pt") as file:
        assert {"fc.weight", "hidden_norm.weight", "norm.weight", "layers.0.self_attn.q_norm.weight"} < {*file.keys()}
        assert [*json.loads(file.metadata()["lanewise_training"])] == ["format", "steps", "reply_tokens", "seconds"]


def test_a_run_keeps_to_its_time(target, tmp_path):
    ticks = count()
    history = run(target, tmp_path / "out", 60, clock=lambda: float(next(ticks))).history
    assert 30 <= history.seconds < next(ticks) <= 60


def test_a_stopped_run_leaves_its_steps_and_a_second_starts_from_its_weights(target, tmp_path, monkeypatch):
    stop, step, seen = Event(), Trainer.step, []

    def stopping(self, batch, progress):
        seen.append(self.weights())
        step(self, batch, progress)
        if self.steps == 3:
            stop.set()

    monkeypatch.setattr(Trainer, "step", stopping)
    outcome = run(target, out := tmp_path / "out", 1000, stop=stop)
    assert (outcome.history.steps, outcome.rows) == (3, None)
    saved = load_file(out / "model.safetensors")["fc.weight"]
    stop.clear()
    assert run(target, out, 1000, stop=stop).history.steps == 6
    assert torch.equal(seen[3]["fc.weight"], saved)
    assert not torch.equal(seen[0]["fc.weight"], saved)


def test_a_write_that_fails_leaves_the_last_checkpoint(target, out, monkeypatch):
    def fill_the_disk(tensors, file, header):
        file.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = contents(out)
    monkeypatch.setattr(folders, "save_file", fill_the_disk)
    with pytest.raises(SetupError, match="cannot be written: No space left"):
        run(target, out, TICKS)
    assert contents(out) == before


def test_weights_that_diverged_are_not_saved(target, out, monkeypatch):
    before = contents(out)
    monkeypatch.setattr(Trainer, "weights", lambda self: {"fc.weight": torch.tensor([torch.nan])})
    with pytest.raises(GenerationError, match=r"diverged.*last good checkpoint"):
        run(target, out, TICKS)
    assert contents(out) == before


def test_what_a_kill_left_half_written_is_cleared(target, out):
    (out / ".lanewise-partial").mkdir()
    (out / ".lanewise-partial" / "model.safetensors").write_bytes(b"half")
    run(target, out, TICKS, lines=(lines := []))
    assert any(line.startswith("Going on from") for line in lines)
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]


def test_a_folder_that_is_not_this_trainings_is_left_as_it_is(target, out, tmp_path):
    def refused(folder, cause, model=target, **more):
        before = contents(folder)
        with pytest.raises(SetupError, match=cause):
            run(model, folder, TICKS, **more)
        assert contents(folder) == before

    (notes := tmp_path / "notes").mkdir()
    (notes / "todo.txt").write_text("mine")
    refused(notes, "did not write")
    refused(target, "did not write")
    refused(notes / "todo.txt", "is a file")
    refused(out, "holds a drafter for cycle, not other", cycling_target(tmp_path / "other"))
    refused(out, "did not start from other", origin=tmp_path / "other")
    with locked(out):
        refused(out, "in use")
    (out / "model.safetensors").write_bytes(b"damaged")
    refused(out, "damaged")
    (out / "config.json").write_text(json.dumps({"lanewise_training": {"format": 2}}))
    refused(out, "a later release")


def test_from_adapts_a_copy_of_a_dflash_and_refuses_anything_else(target, out, tmp_path):
    weights = load_file(out / "model.safetensors")
    save_file(weights | {"fc.weight": -weights["fc.weight"]}, out / "model.safetensors")  # unlike any new drafter's
    before = contents(out)
    run(target, tmp_path / "adapted", TICKS, origin=out)
    assert contents(out) == before
    assert config_of(tmp_path / "adapted")["lanewise_training"]["from"] == "out"
    assert 0.99 < likeness(out, tmp_path / "adapted") < 1
    with pytest.raises(ModelError, match="only a plain DFlash"):
        run(target, tmp_path / "wrong", TICKS, origin=target)
    assert not (tmp_path / "wrong").exists()


def test_a_damaged_folder_is_taken_up_or_refused_and_is_not_changed(out):
    def attempt(texts):
        (out / "config.json").write_text(texts[0], errors="surrogatepass")
        save_file({"a": torch.ones(1)}, out / "model.safetensors", {"lanewise_training": ascii(texts[1])[1:-1]})
        before = contents(out)
        with locked(out) as descriptor:
            try:
                assert DrafterFolder(out, descriptor, "cycle", None).history.steps >= 0
            finally:
                assert contents(out) == before

    def damaged(value):
        return rng.choice([json.dumps(value), json.dumps(mutated(value, rng)), scrambled(json.dumps(value), rng)])

    rng, config = random.Random(0), {"lanewise_training": config_of(out)["lanewise_training"]}
    history = {"format": 1, "steps": 3, "reply_tokens": 9, "seconds": 1.5}
    nested = [("[" * 100_000, json.dumps(history)), (json.dumps(config), "[" * 100_000)]
    assert_works_or_refuses(attempt, [*nested, *((damaged(config), damaged(history)) for _ in range(CASES // 2))])

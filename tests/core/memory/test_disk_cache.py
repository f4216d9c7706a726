"""Prefixes on disk. Whatever is wrong with a file, it is a miss and never a wrong reply."""

import errno
import os
import random
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lanewise import Engine, SetupError
from lanewise.core.memory import file_store
from lanewise.core.memory.pool import StatePool
from lanewise.core.startup import identity
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens
from tests.support.mutation import CASES, odd_byte, odd_safetensors, rewrite

PROMPT = random_tokens(600)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def start(device):
    def start(target, folder, **options):
        return Engine(target, device=device, context=1024, kv_cache_dir=folder, **{"no_drafts": True} | options)

    return start


@pytest.fixture(scope="module")
def ask(start):
    """The cached tokens of a reply from a new start, once that reply is known to be the fresh one."""

    def ask(target, folder, prompt=PROMPT, **options):
        with start(target, folder, **options) as engine:
            reply, fresh = (engine.generate(prompt, max_tokens=3, cache=cache) for cache in (True, False))
        assert (reply.token_ids, reply.logprobs) == (fresh.token_ids, fresh.logprobs)
        return reply.cached_tokens

    return ask


@pytest.fixture(scope="module")
def written(tmp_path_factory, target, ask):
    folder = tmp_path_factory.mktemp("prefixes")
    assert ask(target, folder) == 0
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "prefixes")


def files(folder):
    return sorted(folder.glob("*.safetensors"))


def test_files_are_versioned_private_safetensors_that_longer_prefixes_share(target, folder, ask):
    before = {path: path.stat().st_ino for path in files(folder)}
    assert [path.name.rsplit("-", 1)[0] for path in before] == ["block-256", "block-512", "end-599", "end-602"]
    assert ask(target, folder, PROMPT + random_tokens(200, 1)) == 599
    assert {path: path.stat().st_ino for path in before} == before
    assert len(files(folder)) == 7
    for path in files(folder):
        with safe_open(path, "pt") as file:
            assert (file.metadata()["format"], file.metadata()["version"]) == ("lanewise-prefix", "1")
        assert os.name != "posix" or path.stat().st_mode & 0o077 == 0


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def change_the_version(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata | {"version": "2"})


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("block-256", flip_a_bit),
        ("end-599", flip_a_bit),
        ("end-599", change_the_version),
        ("block-512", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("block-512", lambda path: path.write_bytes(b"")),
        ("block-512", lambda path: shutil.copy(files(path.parent)[0], path)),
        ("block-512", lambda path: path.unlink()),
    ],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(target, folder, ask, part, damage):
    damage(*folder.glob(f"{part}-*"))
    assert [ask(target, folder) for _ in range(2)] == [0, 599]


def test_a_file_with_any_damage_is_read_as_it_was_written_or_is_a_miss(tmp_path):
    name, rng = f"end-3-{'a' * 40}.safetensors", random.Random(0)
    tensors = {
        "pages.0": torch.arange(12.0).view(1, 3, 4),
        "snapshot": torch.ones(8).byte(),
        "behind": torch.tensor([2]),
    }
    store = file_store.FileStore(tmp_path, 1 << 20)
    store.put(name, tensors, ())
    sound, misses = (tmp_path / name).read_bytes(), 0
    for _ in range(CASES):
        rewrite(tmp_path / name, rng.choice([odd_byte, odd_safetensors])(sound, rng))
        misses += (read := store.get(name)) is None
        torch.testing.assert_close(read or tensors, tensors, rtol=0, atol=0)
    assert misses > CASES / 2


def test_a_model_with_pages_alone_resumes_from_the_last_sound_block(tmp_path, ask):
    target, folder = tiny_llama(tmp_path / "model"), tmp_path / "prefixes"
    ask(target, folder)
    assert ask(target, folder, PROMPT[:560] + random_tokens(9, 1)) == 512
    flip_a_bit(*folder.glob("block-512-*"))
    assert ask(target, folder) == 256


def test_one_changed_weight_is_a_miss_and_a_moved_model_is_not(target, folder, ask, tmp_path):
    moved = shutil.copytree(target, tmp_path / "moved")
    assert ask(moved, folder) == 599
    flip_a_bit(moved / "model.safetensors")
    assert ask(moved, folder) == 0


def test_a_changed_setting_is_a_miss(folder, ask, tmp_path):
    assert ask(tiny_qwen35(tmp_path / "other", rms_norm_eps=1e-3), folder) == 0


@pytest.mark.parametrize("name", ["build_name", "hardware", "source_hash"])
def test_another_build_or_device_is_a_miss(target, folder, ask, monkeypatch, ops, name):
    if name == "hardware":
        monkeypatch.setattr(type(ops), name, "another")
    else:
        monkeypatch.setattr(identity, name, lambda _: "another")
    assert ask(target, folder) == 0


def test_a_drafters_state_is_kept_too_and_apart_from_the_targets(target, ask, tmp_path):
    folder, drafter = tmp_path / "prefixes", tiny_dflash(tmp_path / "drafter")
    drafted = {"no_drafts": False, "drafter": drafter}
    assert [ask(target, folder, **drafted) for _ in range(2)] == [0, 599]
    assert ask(target, folder, no_drafts=False) == 599
    assert ask(target, folder, **drafted, drafter_bits=8) == 0


def test_the_folder_stays_under_its_budget_by_losing_the_oldest_and_nobody_elses_files(target, start, ask, tmp_path):
    (tmp_path / "notes.safetensors").write_bytes(bytes(2**21))
    prompts = [random_tokens(300, seed) for seed in range(12)]
    for some in (prompts[:6], prompts[6:-1], prompts[-1:]):
        with start(target, tmp_path, kv_cache_budget=2) as engine:
            for prompt in some:
                engine.generate(prompt, max_tokens=1)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 2**22
    assert (tmp_path / "notes.safetensors").stat().st_size == 2**21
    assert [ask(target, tmp_path, prompts[index], kv_cache_budget=2) for index in (-1, 0)] == [299, 0]


def test_a_full_disk_costs_a_warning_and_no_reply(target, ask, tmp_path, monkeypatch, caplog):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_store, "save_file", fail)
    assert ask(target, tmp_path) == 0
    assert caplog.text.count("No space left") == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_prefix_that_finds_no_memory_to_pass_through_is_computed_instead(target, folder, ask, monkeypatch):
    before = files(folder)
    for method in ("read", "write"):
        monkeypatch.setattr(StatePool, method, lambda *_: bytearray(1 << 60))
    assert ask(target, folder, PROMPT + random_tokens(200, 1)) == 0
    assert files(folder) == before


def test_a_write_that_was_cut_off_is_cleared_away(target, folder, ask):
    (leftover := folder / "lanewise-drafts" / files(folder)[0].name).write_bytes(b"half")
    assert ask(target, folder) == 599
    assert not leftover.exists()


def test_a_folder_that_is_deleted_under_a_running_engine_is_filled_again(target, folder, start, ask):
    with start(target, folder) as engine:
        assert engine.generate(PROMPT, max_tokens=1).cached_tokens == 599
        shutil.rmtree(folder.rename(folder.with_name("gone")))  # at once, since a file may be on its way
        engine.generate([*PROMPT, 1, 2], max_tokens=1)
    assert ask(target, folder, [*PROMPT, 1, 2]) == 601


def test_a_folder_that_cannot_be_used_is_refused_by_name(target, start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--kv-cache-dir .*file cannot be used"):
        start(target, tmp_path / "file")
    with pytest.raises(SetupError, match="--no-prefix-cache"):
        start(target, tmp_path, no_prefix_cache=True)

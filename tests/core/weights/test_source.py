import random
import shutil
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from lanewise.core.weights.source import open_checkpoint
from tests.support.files import refused, write_gguf, write_safetensors
from tests.support.mutation import CASES, assert_works_or_refuses, scrambled

ONE, TWO = {"a": torch.ones(2)}, {"b": torch.ones(2)}
ARRAYS = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}


class FakeHub:
    """Serves the folder `remote` as org/repo, into a cache with the real one's layout."""

    def __init__(self, root):
        self.remote, self.cache = root / "remote", root / "cache"
        self.remote.mkdir()
        self.asked, self.downloaded, self.failure = 0, [], None

    def model_info(self, repo, timeout):
        self.asked += 1
        if self.failure:
            raise self.failure
        files = [path.relative_to(self.remote).as_posix() for path in self.remote.rglob("*") if path.is_file()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def hf_hub_download(self, repo, file):
        root = self.cache / "models--org--repo"
        target = root / "snapshots" / "c0ffee" / file
        for folder in (target.parent, root / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text("c0ffee")
        if not target.exists():
            self.downloaded.append(file)
            shutil.copy(self.remote / file, target)
        return str(target)


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, tmp_path, monkeypatch):
    hub = FakeHub(tmp_path_factory.mktemp("hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.chdir(tmp_path)
    return hub


@pytest.fixture
def sharded_repo(hub):
    write_safetensors(hub.remote, ONE, TWO)
    for file in ("tokenizer.json", "README.md", "consolidated.safetensors", "pytorch_model.bin"):
        (hub.remote / file).write_text("{}")


@pytest.fixture
def gguf_repo(hub):
    for file in ("toy-Q4_K_M.gguf", "toy-F16.gguf", "toy-BF16.gguf", "mmproj-F16.gguf"):
        write_gguf(hub.remote / file, ARRAYS)
    write_gguf(hub.remote / "Q8_0" / "toy-Q8_0.gguf", ARRAYS, split_max_tensors=1)


def test_a_path_may_have_spaces_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_gguf(tmp_path / "my models" / "toy v1.5.gguf")
    assert open_checkpoint("~/my models/toy v1.5.gguf").name == "toy v1.5"


def test_the_current_folder_goes_by_its_name(tmp_path):
    write_safetensors(tmp_path, ONE)
    assert open_checkpoint(".").name == tmp_path.name


def test_a_folder_with_one_gguf_model_opens_it(tmp_path):
    write_gguf(tmp_path / "toy.gguf", ARRAYS, split_max_tensors=1)
    write_gguf(tmp_path / "mmproj-toy.gguf")
    assert open_checkpoint(str(tmp_path)).tensors.keys() == {"a", "b"}


def test_a_folder_with_no_model_or_several_is_refused(tmp_path):
    with refused("holds no GGUF or safetensors"):
        open_checkpoint(str(tmp_path))
    write_gguf(tmp_path / "a.gguf")
    write_gguf(tmp_path / "b.gguf")
    with refused("several models, so name one: a.gguf, b.gguf"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    "name",
    ["toy", "toy.gguf", "./a/b", "~/a", "a/toy.gguf", "a/b/c", "models/toy", "models/a/toy.gguf", "a b/c", "a\nb"],
)
def test_a_mistyped_path_is_missing_and_the_hub_is_not_asked(hub, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "models").mkdir()
    with refused("no such file or folder$"):
        open_checkpoint(name)
    assert not hub.asked


@pytest.mark.usefixtures("sharded_repo")
def test_only_the_files_that_a_model_needs_are_downloaded(hub):
    checkpoint = open_checkpoint("org/repo")
    assert (checkpoint.name, checkpoint.tensors.keys()) == ("org/repo", {"a", "b"})
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert hub.downloaded == ["config.json", "tokenizer.json", "model.safetensors.index.json", *shards]


@pytest.mark.usefixtures("sharded_repo")
def test_a_snapshot_opened_by_its_path_goes_by_its_repository():
    assert open_checkpoint(str(open_checkpoint("org/repo").folder)).name == "org/repo"


@pytest.mark.usefixtures("sharded_repo", "gguf_repo")
@pytest.mark.parametrize("name", ["org/repo", "org/repo:Q8_0", "org/repo/toy-F16.gguf"])
def test_a_cached_model_opens_without_the_network(hub, name):
    open_checkpoint(name)
    hub.asked = 0
    assert open_checkpoint(name).name == name
    assert not hub.asked


@pytest.mark.usefixtures("sharded_repo")
@pytest.mark.parametrize("lost", ["model-00002-of-00002.safetensors", "tokenizer.json"])
def test_an_unfinished_download_is_finished(hub, lost):
    (open_checkpoint("org/repo").folder / lost).unlink()
    hub.downloaded.clear()
    open_checkpoint("org/repo")
    assert hub.downloaded == [lost]


def test_cached_weights_without_a_tokenizer_open_offline(hub):
    write_safetensors(hub.remote, ONE)
    open_checkpoint("org/repo")
    hub.failure = ConnectionError()
    assert open_checkpoint("org/repo").tensors.keys() == {"a"}


@pytest.mark.usefixtures("gguf_repo")
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("org/repo:q4_k_m", ["toy-Q4_K_M.gguf"]),
        ("org/repo", ["toy-Q4_K_M.gguf"]),
        ("org/repo:F16", ["toy-F16.gguf"]),
        ("org/repo/toy-BF16.gguf", ["toy-BF16.gguf"]),
        ("org/repo:Q8_0", ["Q8_0/toy-Q8_0-00001-of-00002.gguf", "Q8_0/toy-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_type_or_a_file_picks_one_gguf(hub, name, files):
    assert open_checkpoint(name).tensors.keys() == {"a", "b"}
    assert hub.downloaded == files


@pytest.mark.usefixtures("gguf_repo")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/repo:Q4_K", "name one of .* toy-F16.gguf, toy-Q4_K_M.gguf"),
        ("org/repo/other.gguf", "has no file other.gguf"),
    ],
)
def test_a_name_that_picks_no_single_gguf_is_refused(hub, name, cause):
    with refused(cause):
        open_checkpoint(name)
    assert not hub.downloaded


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (RepositoryNotFoundError("404", response=mock.Mock()), "no such file or folder, and no such repository"),
        (GatedRepoError("403", response=mock.Mock()), "gated"),
        (ConnectionError("no route\nand more"), "no such file or folder, and it could not be downloaded: no route$"),
    ],
    ids=["unknown", "gated", "offline"],
)
def test_a_failure_of_the_hub_is_one_line(hub, failure, cause):
    hub.failure = failure
    with refused(cause):
        open_checkpoint("org/repo")


def test_any_name_opens_a_model_or_is_refused(gguf_repo, tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "own"))
    rng, sound = random.Random(0), ["org/repo", "org/repo:Q8_0", "org/repo/Q8_0/toy-Q8_0-00001-of-00002.gguf", "~/a"]
    names = [*sound, "~\0/a", *(scrambled(rng.choice(sound), rng, [*":.~-", "a" * 300, ".gguf"]) for _ in range(CASES))]
    assert_works_or_refuses(open_checkpoint, (name for name in names if not name.startswith("/")))

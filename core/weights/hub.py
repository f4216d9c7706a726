"""Models on the Hugging Face hub. One that is already in the cache is opened without touching the network."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lanewise.core.errors import ModelError
from lanewise.core.options import cache_folder
from lanewise.core.weights.gguf_file import (
    companion_kind,
    gguf_models,
    mmproj_among,
    model_name,
    shard_names,
    without_companions,
)
from lanewise.core.weights.safetensors_file import (
    CONFIG,
    IMAGE_CONFIG,
    INDEX,
    PROCESSOR_CONFIG,
    QUANT_CONFIG,
    WEIGHTS,
    indexed_shards,
)
from lanewise.core.weights.settings import refusal

TIMEOUT_S = 15

_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|/(?P<file>(?:\w[^/]*/)*\w[^/]*\.gguf))?", re.A)
_USUAL_TYPE = "Q4_K_M"  # what a repository of several GGUFs stands for, as in llama.cpp
_TOKENIZER = "tokenizer.json"
_SMALL_FILES = (
    CONFIG,
    QUANT_CONFIG,
    IMAGE_CONFIG,
    PROCESSOR_CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOKENIZER,
)


@dataclass(frozen=True)
class HubName:
    """`org/repo`, `org/repo:Q4_K_M` or `org/repo/file.gguf`."""

    text: str
    repo: str
    tag: str | None
    file: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        parts = _NAME.fullmatch(text)
        return parts and cls(text, parts["repo"], parts["tag"], parts["file"])


@dataclass(frozen=True)
class Files:
    """A repository's files, on the hub or in a snapshot of the cache, and those of them that a model needs."""

    name: HubName  # with its `file`, if the model is a GGUF
    listed: Collection[str]
    get: Callable[[str], Path]

    @classmethod
    def of(cls, name: HubName, listed: Collection[str], get: Callable[[str], Path]) -> "Files":
        if not name.file and (name.tag or CONFIG not in listed or not (WEIGHTS in listed or INDEX in listed)):
            name = replace(name, file=_choose_gguf(name, gguf_models(listed)))
        return cls(name, listed, get)

    def small(self) -> list[str]:
        """The config, tokenizer and index of a safetensors model."""
        wanted = () if self.name.file else (*_SMALL_FILES, *[INDEX] * (WEIGHTS not in self.listed))
        return [file for file in wanted if file in self.listed]

    def weights(self) -> list[str]:
        if self.name.file:
            wanted = shard_names(self.name.file)
        else:
            wanted = [WEIGHTS] if WEIGHTS in self.listed else indexed_shards(self.get(INDEX))
        if missing := [file for file in wanted if file not in self.listed]:
            raise refusal(self.name.text, f"the repository has no file {missing[0]}")
        return wanted

    def gather(self) -> Path:
        """Get them all, and return the model's folder or first GGUF file."""
        for file in self.small():  # first, so that whole weights imply a whole model
            self.get(file)
        first, *_ = map(self.get, self.weights())
        return first if self.name.file else first.parent


def fetch(name: HubName) -> Path:
    """The model's folder or first GGUF file in the hub's cache, downloaded if need be."""
    found = look_up(name)
    if isinstance(found, Path):
        return found
    with hub_errors(name):
        return found.gather()


def look_up(name: HubName) -> Path | Files:
    """The model in the cache, or else what is to be downloaded."""
    with suppress(OSError, ValueError):
        if not name.file and (chosen := _cached(replace(name, file=_choice_note(name).read_text("utf-8")))):
            return chosen[0]
    cached = _cached(name)
    if certain := [path for path in cached if _is_certain(name, path)]:
        return certain[0]
    try:
        remote = _listed(name)
    except ModelError:
        if usable := [path for path in cached if companion_kind(path.as_posix()) in name.repo.lower()]:
            return usable[0]  # weights without a tokenizer still work on token ids
        raise
    if remote.name.file is None:
        return remote
    if mmproj := mmproj_among(remote.listed):
        _write_note(_mmproj_note(name), mmproj)
    if not name.file and not _is_certain(name, Path(remote.name.file)):
        _write_note(_choice_note(name), remote.name.file)
    return next(iter(_cached(remote.name)), remote)


def listed_mmproj(name: HubName) -> str | None:
    """The hub name of the vision tower that a repository had when it was last listed, or has in the cache."""
    with suppress(OSError, ValueError):
        return f"{name.repo}/{_mmproj_note(name).read_text('utf-8')}"
    cached = (mmproj_among(os.listdir(snapshot)) for snapshot in _snapshots(name) if snapshot.is_dir())
    return next((f"{name.repo}/{file}" for file in cached if file), None)


@contextmanager
def hub_errors(name: HubName) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    try:
        yield
    except ModelError:
        raise
    except GatedRepoError as error:
        raise refusal(name.text, "the repository is gated; accept its terms and run `hf auth login`") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise refusal(name.text, "no such file or folder, and no such repository on the hub") from error
    except Exception as error:  # the hub's transports share no base class
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
        raise refusal(name.text, f"no such file or folder, and it could not be downloaded: {detail}") from error


def _listed(name: HubName) -> Files:
    import huggingface_hub as hub

    with hub_errors(name):
        listing = hub.model_info(name.repo, timeout=TIMEOUT_S).siblings or []
    return Files.of(
        name, {entry.rfilename for entry in listing}, lambda file: Path(hub.hf_hub_download(name.repo, file))
    )


def _cached(name: HubName) -> list[Path]:
    """The model in each snapshot that holds all of its weights."""
    found = []
    for snapshot in _snapshots(name):
        with suppress(OSError, ModelError):
            listed = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
            found.append(Files.of(name, listed, snapshot.joinpath).gather())
    return found


def _snapshots(name: HubName) -> list[Path]:
    """That of `main`, then older ones, but not those of other branches: any download moves `main` to a new one."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}")
    with suppress(OSError, ValueError):
        refs = {path: path.read_text().strip() for path in (root / "refs").rglob("*") if path.is_file()}
        snapshots = sorted((root / "snapshots").iterdir(), key=os.path.getmtime, reverse=True)
        main = [path for path in snapshots if path.name == refs.get(root / "refs" / "main")]
        return main + [path for path in snapshots if path.name not in refs.values()]
    return []


def _is_certain(name: HubName, model: Path) -> bool:
    """Whether the hub could have nothing that fits the name better. The cache holds only part of a repository."""
    if model.suffix != ".gguf":
        return (model / _TOKENIZER).exists()
    return bool(name.file) or not (companion_kind(model.as_posix()) or _is_variant(name, model.name))


def _choice_note(name: HubName) -> Path:
    """Says which file the hub's listing gave for a name that the cache alone cannot settle."""
    return cache_folder() / "hub" / name.repo / f"{name.tag or ''}.choice".lower()


def _mmproj_note(name: HubName) -> Path:
    return cache_folder() / "hub" / name.repo / "mmproj"


def _write_note(note: Path, file: str) -> None:
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(file, "utf-8")


def _is_variant(name: HubName, file: str) -> bool:
    """Unsloth's UD-Q4_K_M is another mix than Q4_K_M, and stands in for it only where that is missing."""
    return bool(name.tag) and _ends_in(file, f"UD-{name.tag}")


def _ends_in(file: str, tag: str) -> bool:
    return bool(re.search(rf"(^|[-_.]){re.escape(tag)}$", model_name(file), re.IGNORECASE))


def _choose_gguf(name: HubName, files: list[str]) -> str:
    if not files:
        raise refusal(name.text, f"the repository has no GGUF file{'' if name.tag else ' and no safetensors model'}")
    models = without_companions(files)
    if not name.tag and any(_ends_in(file, _USUAL_TYPE) for file in models):
        name = replace(name, tag=_USUAL_TYPE)
    matches = [file for file in models if not name.tag or _ends_in(file, name.tag)]
    matches = [file for file in matches if not _is_variant(name, file)] or matches
    if len(matches) != 1:
        how = f"{name.repo}:TYPE or {name.repo}/FILE"
        raise refusal(name.text, f"name one of the repository's models as {how}: {', '.join(matches or models)}")
    return matches[0]

"""From what a user calls a model to its checkpoint."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.gguf_file import gguf_models, mmproj_among, open_gguf, without_companions
from lanewise.core.weights.hub import HubName, fetch, listed_mmproj
from lanewise.core.weights.safetensors_file import INDEX, open_safetensors
from lanewise.core.weights.settings import refusal


def open_checkpoint(name: str) -> Checkpoint:
    """Open a GGUF file, a safetensors file, a folder or a hub name. Only headers are read."""
    return _open(name, open_path)


def open_mmproj(name: str) -> Checkpoint:
    """The same for a vision tower's GGUF."""
    return _open(name, partial(open_gguf, mmproj=True))


def mmproj_beside(target: str) -> str | None:
    """The name of the tower that a folder or a repository of GGUFs has. A lone file brings none."""
    if hub_name := hub_name_of(target):
        return listed_mmproj(hub_name)
    folder = Path(os.path.expanduser(target))
    return str(folder / file) if folder.is_dir() and (file := mmproj_among(os.listdir(folder))) else None


def _open(name: str, opener: Callable[[Path, str | None], Checkpoint]) -> Checkpoint:
    if not name:
        raise refusal("''", "a model's name cannot be empty")
    try:
        path = Path(os.path.expanduser(name))
    except ValueError:  # a user's name that the system cannot spell
        raise refusal(name, "no such file or folder") from None
    try:
        if hub_name := hub_name_of(name):
            return opener(fetch(hub_name), name)
        if not path.exists():
            raise refusal(name, "no such file or folder")
        return opener(path, None)
    except OSError as error:
        raise refusal(name, f"cannot be read: {error.strerror}") from error


def hub_name_of(text: str) -> HubName | None:
    """None for a path. `models/small` could be a repository, but not if there is a folder `models` here."""
    if (name := HubName.parse(text)) is None or os.path.exists(text):
        return None
    is_path = os.path.isdir(os.path.dirname(name.repo)) or name.repo.endswith((".gguf", ".safetensors"))
    return None if is_path and name.tag is None else name


def open_path(path: Path, name: str | None = None) -> Checkpoint:
    if not path.is_dir():
        return open_safetensors(path, name) if path.suffix == ".safetensors" else open_gguf(path, name)
    files = os.listdir(path)
    if any(file == INDEX or file.endswith(".safetensors") for file in files):
        return open_safetensors(path, name)
    match without_companions(gguf_models(files)):
        case []:
            raise refusal(path, "the folder holds no GGUF or safetensors files")
        case [model]:
            return open_gguf(path / model, name)
        case models:
            raise refusal(path, f"the folder holds several models, so name one: {', '.join(models)}")

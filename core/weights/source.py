"""From what a user calls a model to its checkpoint."""

import os
from pathlib import Path

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.gguf_file import gguf_models, open_gguf
from lanewise.core.weights.hub import HubName, fetch
from lanewise.core.weights.safetensors_file import INDEX, open_safetensors
from lanewise.core.weights.settings import refusal


def open_checkpoint(name: str) -> Checkpoint:
    """Open a GGUF file, a safetensors file, a folder or a hub name. Only headers are read."""
    if not name:
        raise refusal("''", "a model's name cannot be empty")
    path = Path(os.path.expanduser(name))
    try:
        if path.exists():
            return _open(path)
        hub_name = HubName.parse(name)
        if hub_name is None or _meant_as_path(hub_name):
            raise refusal(name, "no such file or folder")
        return _open(fetch(hub_name), name)
    except OSError as error:
        raise refusal(name, f"cannot be read: {error.strerror}") from error


def _meant_as_path(name: HubName) -> bool:
    """`models/small` could be a repository, but not if there is a folder `models` here."""
    repo = Path(name.repo)
    return name.tag is None and (repo.parent.is_dir() or repo.suffix in (".gguf", ".safetensors"))


def _open(path: Path, name: str | None = None) -> Checkpoint:
    if not path.is_dir():
        return open_safetensors(path, name) if path.suffix == ".safetensors" else open_gguf(path, name)
    files = os.listdir(path)
    if any(file == INDEX or file.endswith(".safetensors") for file in files):
        return open_safetensors(path, name)
    match gguf_models(files):
        case []:
            raise refusal(path, "the folder holds no GGUF or safetensors files")
        case [model]:
            return open_gguf(path / model, name)
        case models:
            raise refusal(path, f"the folder holds several models, so name one: {', '.join(models)}")

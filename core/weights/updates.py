"""A checkpoint with some of its tensors replaced, as a trainer has changed them."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

import torch
from torch import Tensor

from lanewise.core.errors import RequestError
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.formats import FLOAT_TYPES, I32, I64
from lanewise.core.weights.loading import HF_OUTPUT
from lanewise.core.weights.source import open_path

_FIELD = "named_tensors"
_TYPES = FLOAT_TYPES | {I32: torch.int32, I64: torch.int64}
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")  # as transformers holds what files have by expert
# Trainers' wrappers, and the modules that a file and a class of transformers may each put around a decoder.
_WRAPPERS = re.compile(r"^((_orig_mod|module|model|language_model)\.)+")
_TYPES = FLOAT_TYPES | {I32: torch.int32, I64: torch.int64}


@dataclass(frozen=True, eq=False, repr=False)
class UpdatedCheckpoint(Checkpoint):
    """Holds its new tensors on the host. The others are read from the model's files, which it does not keep open."""

    path: Path | None  # of those files
    stamps: Mapping[Path, tuple[int, int]]  # their sizes and times when the model was loaded
    updates: Mapping[str, Tensor]
    files: Checkpoint | None = None  # while any tensor is still theirs

    @classmethod
    def of(cls, loaded: Checkpoint, target: str | None) -> "UpdatedCheckpoint":
        """With no tensor replaced yet. `target` is what the user called it."""
        file = Path(os.path.expanduser(target or ""))
        path = file.absolute() if file.is_file() else loaded.folder and loaded.folder.absolute()
        described = loaded.name, loaded.dialect, loaded.architecture, loaded.metadata, dict(loaded.tensors)
        return cls(*described, loaded.folder, path, _stamps(path), {}, rank=loaded.rank)

    def updated(self, given: Mapping[str, Tensor]) -> "UpdatedCheckpoint":
        """With these tensors too, rounded to the types that the files have. All are checked before any is copied."""
        formats = {info.format for info in self.tensors.values()}
        if self.dialect != "hf" or self.path is None or not formats <= _TYPES.keys():
            raise RequestError(_FIELD, f"update_weights needs unquantised safetensors, and {self.name} is not that")
        named = dict(pair for name, tensor in self._renamed(given).items() for pair in self._unstacked(name, tensor))
        named = self._with_ties(named)
        for name, tensor in named.items():
            self._check(name, tensor)
        kept = self.tensors.keys() - named.keys() - self.updates.keys()
        if kept and _stamps(self.path) != self.stamps:
            cause = f"the files of {self.name} have changed since it was loaded"
            raise RequestError(_FIELD, f"{cause}, so {_FIELD} must hold every tensor, and it lacks {min(kept)}")
        updates = {**self.updates, **{name: self._stored(name, tensor) for name, tensor in named.items()}}
        return replace(self, updates=updates, files=open_path(self.path) if kept else None)

    def _read(self, name: str) -> Tensor:
        return self.files._read(name) if self.files and name not in self.updates else self.updates[name]

    def _renamed(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors under the prefixes that the files have. A stack of experts may be named there only in parts."""
        names = [*self.tensors, *(re.sub(r"(?<=\.experts)\..*", "", name) for name in self.tensors)]
        own = {_WRAPPERS.sub("", name): name for name in names}
        renamed = {}
        for name, tensor in given.items():
            stem = stack[1] if (stack := _STACK.fullmatch(name)) else name
            found = name if name in self.tensors else own.get(_WRAPPERS.sub("", stem), stem) + name[len(stem) :]
            if found in renamed:
                raise RequestError(_FIELD, f"{_FIELD} holds {found:.200} twice, under different prefixes")
            renamed[found] = tensor
        return renamed

    def _unstacked(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if name in self.tensors or tensor.ndim != 3 or not (stack := _STACK.fullmatch(name)):
            yield name, tensor
            return
        projections = stack[2].split("_")
        count = sum(other.startswith(f"{stack[1]}.") and other.endswith(".down_proj.weight") for other in self.tensors)
        if count != len(tensor):
            raise RequestError(_FIELD, f"{name} holds {len(tensor)} experts, and {self.name} has {count} by that name")
        for projection, experts in zip(projections, tensor.tensor_split(len(projections), 1), strict=True):
            yield from ((f"{stack[1]}.{index}.{projection}_proj.weight", own) for index, own in enumerate(experts))

    def _with_ties(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """A trainer may name a tied table once or twice, and so may a file."""
        embedding = next((name for name in self.tensors if name.endswith("embed_tokens.weight")), None)
        head = next((name for name in (*self.tensors, *named) if _WRAPPERS.sub("", name) == HF_OUTPUT), HF_OUTPUT)
        tied = head not in self.tensors or self.metadata.get("tie_word_embeddings")
        tables = [named[name] for name in (embedding, head) if name in named]
        if not (embedding and tied and tables):
            return named
        if len(tables) == 2 and head in self.tensors:
            return named
        if tables[0] is not tables[-1] and not torch.equal(tables[0], tables[-1].to(tables[0])):
            raise RequestError(_FIELD, f"{head:.200} differs from {embedding}, to which {self.name} ties it")
        others = {name: tensor for name, tensor in named.items() if name != head}
        return others | {name: tables[0] for name in (embedding, head) if name in self.tensors}

    def _check(self, name: str, tensor: Tensor) -> None:
        if (info := self.tensors.get(name)) is None:
            hint = "".join(f"; the nearest is {near}" for near in get_close_matches(name[:200], self.tensors, 1))
            raise RequestError(_FIELD, f"{self.name} has no tensor {name:.200}{hint}")
        if tensor.shape != info.shape:
            raise RequestError(_FIELD, f"{name} has the shape {list(tensor.shape)}, but should have {list(info.shape)}")
        floats = info.format in FLOAT_TYPES
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_floating_point() != floats:
            kind = "floating-point numbers" if floats else "integers"
            raise RequestError(
                _FIELD, f"{name} must be a dense tensor of {kind}, not {tensor.dtype} on {tensor.device}"
            )

    def _stored(self, name: str, tensor: Tensor) -> Tensor:
        dtype = _TYPES[self.tensors[name].format]
        return tensor.detach().to("cpu", dtype, copy=True).flatten().contiguous().view(torch.uint8)


def _stamps(path: Path | None) -> dict[Path, tuple[int, int]]:
    files = [*path.glob("*.safetensors")] if path and path.is_dir() else [path] if path else []
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()}

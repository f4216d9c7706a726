"""Checkpoints whose tensors are stretches of memory-mapped files."""

import mmap
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lanewise.core.errors import ModelError
from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo
from lanewise.core.weights.settings import refusal

_WIDEST_VALUE = 4  # bytes


class CutShortError(ModelError):
    """A file ends in its header."""


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies."""

    name: str
    info: TensorInfo
    file: "MappedFile"
    start: int

    @property
    def size(self) -> int:
        return self.info.nbytes

    @property
    def end(self) -> int:
        return self.start + self.size

    def read(self) -> Tensor:
        return self.file.read(self.start, self.size)


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not path.is_file():
                raise refusal(path, "not a regular file" if path.exists() else "no such file")
            if not path.stat().st_size:
                raise refusal(path, "the file is empty")
            with path.open("rb") as file:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise refusal(path, f"cannot be read: {error.strerror}") from error
        if self.data[:23] == b"version https://git-lfs":
            raise refusal(path, "this is a Git LFS pointer, not the model; run `git lfs pull`")

    def cut_short(self) -> CutShortError:
        cause = f"the file is cut short or damaged: it ends in its header, at byte {len(self.data):,}"
        return CutShortError(*refusal(self.path, cause).args)

    def read(self, start: int, size: int) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            data = torch.frombuffer(self.data, dtype=torch.uint8, count=size, offset=start)
        return data.clone() if start % _WIDEST_VALUE else data  # safetensors need not align their values


def index_extents(extents: Iterable[Extent]) -> dict[str, Extent]:
    """Extents by name, once each is known to lie in its file and to have its bytes and its name to itself."""
    index: dict[str, Extent] = {}
    last: dict[MappedFile, Extent] = {}
    for extent in sorted(extents, key=lambda extent: (extent.start, extent.end)):
        name, file = extent.name, extent.file
        if extent.end > len(file.data):
            where = f"it has {len(file.data):,} bytes, but the tensor {name} ends at {extent.end:,}"
            raise refusal(file.path, f"the file is cut short or damaged: {where}")
        if file in last and extent.start < last[file].end:
            raise refusal(file.path, f"the file is damaged: the tensors {last[file].name} and {name} overlap")
        if name in index:
            raise refusal(file.path, f"the tensor {name} appears twice")
        index[name] = last[file] = extent
    return index


@dataclass(frozen=True, eq=False, repr=False)
class MappedCheckpoint(Checkpoint):
    extents: Mapping[str, Extent]

    def _read(self, name: str) -> Tensor:
        return self.extents[name].read()

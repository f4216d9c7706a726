"""A model's settings and tensors, wherever they come from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lanewise.core.errors import ModelError
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.cuts import Cut, Rank
from lanewise.core.weights.formats import FORMATS, I32, I64, ROCMFP2, Format, Stored
from lanewise.core.weights.matrices import Matrix
from lanewise.core.weights.rocmfp import has_offsets
from lanewise.core.weights.settings import Settings, refusal

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorInfo:
    format: Format  # may be one that no back end reads; `Checkpoint.check` refuses those
    shape: Shape  # in torch's order

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)


@dataclass(frozen=True)
class Share:
    """The part of a model that one device holds. Other layers and tables keep only their shapes.

    The small tensors outside the layers are in every share.
    """

    layers: range = range(0)
    embedding: bool = False
    head: bool = False
    tables: MutableMapping[str, Matrix] = field(default_factory=dict)  # that are on the device already, by name


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(ABC):
    name: str  # what clients and messages call the model
    dialect: Literal["gguf", "hf"]  # whose names the keys and tensors have
    architecture: str  # general.architecture, or the config's model_type; empty without a config
    metadata: Mapping[str, Any]  # a GGUF's keys, or config.json
    tensors: Mapping[str, TensorInfo]
    folder: Path | None  # where a safetensors model keeps its tokenizer and templates
    share: Share | None = field(default=None, kw_only=True)  # what loaders are to read, if not all
    rank: Rank | None = field(default=None, kw_only=True)  # whose part of each tensor, under tensor parallelism
    asked: set[str] = field(default_factory=set, kw_only=True)  # the settings that loaders have read

    @property
    def nbytes(self) -> int:
        """The stored size of all tensors."""
        return sum(info.nbytes for info in self.tensors.values())

    @property
    def settings(self) -> Settings:
        """The architecture's own settings. A GGUF's are asked for without their prefix."""
        return Settings(self.name, self.metadata, f"{self.architecture}." if self.dialect == "gguf" else "", self.asked)

    def held(self, units: int) -> int:
        """How many of so many heads, or other units of a `Cut`, a loader is to read."""
        return len(Cut(units).held(units, self.rank)) if self.rank else units

    def info(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise self.error(f"the tensor {name} is missing")
        return self.tensors[name]

    def check(self, name: str, *shape: int) -> TensorInfo:
        """Refuse a tensor that is missing, in an unsupported format, or of another shape. Axes of 1 do not count."""
        info = self.info(name)
        if info.format not in FORMATS:
            supported = ", ".join(form.name for form in FORMATS if form.ggml_id >= 0)
            raise self.error(f"the tensor {name} has the unsupported type {info.format.name} (supported: {supported})")
        if [size for size in info.shape if size != 1] != [size for size in shape if size != 1]:
            raise self.error(f"the tensor {name} has the shape {list(info.shape)}, but should have {list(shape)}")
        if shape[-1] % info.format.block:
            raise self.error(f"the tensor {name} has rows that are not whole {info.format.name} blocks")
        return info

    def matrix(self, name: str, *shape: int) -> Stored:
        """A tensor as it is stored, with all axes but the last as rows. Raises what `check` raises."""
        info = self.check(name, *shape)
        data = self._read(name).view(prod(shape[:-1]), -1)
        if info.format == ROCMFP2 and has_offsets(data):
            raise self.error(f"the tensor {name} has the affine form of {ROCMFP2.name}, which is not supported")
        return Stored(info.format, data, self._scale(name))

    def floats(self, name: str, *shape: int) -> Tensor:
        """A tensor's values, as float32 in memory of their own."""
        return decode(self.matrix(name, *shape)).view(shape).clone()

    def ids(self, name: str, *shape: int) -> Tensor:
        """A table of int32, in memory of its own. Wider ids that do not fit become the nearest that does."""
        if (info := self.info(name)) == TensorInfo(I64, shape):
            return self._read(name).clone().view(torch.int64).view(shape).clamp(-(2**31), 2**31 - 1).int()
        if info != TensorInfo(I32, shape):
            found = f"{info.format.name} {list(info.shape)}"
            raise self.error(f"the tensor {name} is {found}, but should be I32 {list(shape)}")
        return self._read(name).view(torch.int32).view(shape).clone()

    def fingerprint(self) -> str:
        """A hash of all settings and of every byte of the weights."""

        def digest(name: str) -> str:
            scale = torch.as_tensor(self._scale(name), dtype=torch.float64).tolist()
            return f"{hashlib.sha256(self._read(name).cpu().flatten().numpy().data).hexdigest()} {scale}"

        known = {*FORMATS, I32, I64}
        names = sorted(name for name, info in self.tensors.items() if info.format in known and info.nbytes)
        with ThreadPoolExecutor(4) as threads:
            tensors = [
                (name, self.tensors[name].format.name, self.tensors[name].shape, found)
                for name, found in zip(names, threads.map(digest, names), strict=True)
            ]
        return hashlib.sha256(ascii((self.dialect, self.metadata, tensors)).encode()).hexdigest()

    def error(self, cause: str) -> ModelError:
        return refusal(self.name, cause)

    def _scale(self, name: str) -> float | Tensor:
        """What multiplies all of a tensor's weights, or each expert's."""
        return 1.0

    @abstractmethod
    def _read(self, name: str) -> Tensor:
        """A tensor's bytes: contiguous uint8."""

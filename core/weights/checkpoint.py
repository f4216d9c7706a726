"""A model's settings and tensors, wherever they come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lanewise.core.weights.formats import Format, Stored


@dataclass(frozen=True)
class TensorInfo:
    format: Format
    shape: tuple[int, ...]  # in torch's order


class Checkpoint(ABC):
    name: str  # what clients and messages call the model
    dialect: Literal["gguf", "hf"]  # whose names the keys and tensors have
    architecture: str  # general.architecture, or the config's model_type
    metadata: Mapping[str, Any]  # a GGUF's keys, or config.json
    tensors: Mapping[str, TensorInfo]
    folder: Path | None  # where a safetensors model keeps its tokenizer and templates

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The stored size of all tensors."""

    @abstractmethod
    def matrix(self, name: str, *shape: int) -> Stored:
        """A tensor as it is stored. Raises a `ModelError` if it is missing or has another shape."""

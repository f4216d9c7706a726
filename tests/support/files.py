"""Small model files, changes to them, and loading them without a back end's kernels."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

from lanewise.core.errors import ModelError
from lanewise.core.family import family_of
from lanewise.core.kernels.ops import Ops
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.matrices import Matrix, Packed
from lanewise.core.weights.source import open_checkpoint
from tests.support.convert import finish


class HoldingOps(Ops):
    """Keeps weights as they are stored, and computes nothing."""

    cache_type = torch.float32

    def _pack(self, stored, experts=1):
        return Packed(stored.format, stored.rows, stored.columns, (stored.data,))


HoldingOps.__abstractmethods__ = frozenset()
NO_KERNELS = SimpleNamespace(lag=lambda delta: 0)  # all that a loader asks of them


def load(source: Path | Checkpoint, device: str = "cpu") -> Any:
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(str(source))
    family = family_of(checkpoint)
    with mock.patch(f"{family.load.__module__}.kernels_for", return_value=NO_KERNELS, create=True):
        return family.load(checkpoint, HoldingOps(torch.device(device)))


def tensors_of(value: Any, path: str = "", kinds: Any = torch.Tensor) -> dict[str, Any]:
    """Every tensor in a loaded model, or every value of other kinds, by the path to it."""
    if isinstance(value, kinds):
        return {path: value}
    children = vars(value).items() if dataclasses.is_dataclass(value) else ()
    if isinstance(value, tuple):
        children = enumerate(value)
    return {key: own for name, child in children for key, own in tensors_of(child, f"{path}.{name}", kinds).items()}


def same_model(one: Any, other: Any) -> bool:
    """Whether two loaded models have the same tensors and constants."""
    ours, theirs = (tensors_of(model, kinds=torch.Tensor | float | int | str) for model in (one, other))
    return ours.keys() == theirs.keys() and all(
        torch.equal(own, theirs[key]) if isinstance(own, torch.Tensor) else own == theirs[key]
        for key, own in ours.items()
    )


def values_of(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    """The same from `HoldingOps`, but each matrix is decoded and joined, to [experts, rows, columns]."""
    if isinstance(value, Matrix):
        return {path: torch.cat([_decoded(part, getattr(value, "count", 1)) for part in value.parts], 1)}
    if isinstance(value, torch.Tensor):
        return {path: value}
    children = vars(value).items() if dataclasses.is_dataclass(value) else ()
    if isinstance(value, tuple | list):
        children = enumerate(value)
    return {key: tensor for name, child in children for key, tensor in values_of(child, f"{path}.{name}").items()}


def assert_same_values(one: Any, other: Any, rtol: float = 0) -> None:
    """Of two loaded models, whatever their formats."""
    values = values_of(one)
    assert len(values) > 10
    torch.testing.assert_close(values, values_of(other), rtol=rtol, atol=0)


def _decoded(part: Packed, count: int) -> torch.Tensor:
    scale = part.scale if part.expert_scales is None else part.scale * part.expert_scales
    return decode(Stored(part.format, part.tensors[0], scale)).view(count, -1, part.columns)[:, : part.rows]


def edited(path: Path, settings: Mapping[str, Any] = {}, tensors: Mapping[str, Any] = {}) -> Checkpoint:
    """A checkpoint whose header has these entries set, or removed where they are None."""
    checkpoint = open_checkpoint(str(path))

    def merged(old, new):
        return {key: value for key, value in {**old, **new}.items() if key not in new or value is not None}

    return dataclasses.replace(
        checkpoint, metadata=merged(checkpoint.metadata, settings), tensors=merged(checkpoint.tensors, tensors)
    )


@contextmanager
def refused(cause: str) -> Iterator[None]:
    """Expects a `ModelError` of one line that matches `cause`."""
    with pytest.raises(ModelError, match=cause) as caught:
        yield
    assert str(caught.value).isprintable()


def write_gguf(
    path: Path,
    tensors: Mapping[str, np.ndarray] = {},
    add: Callable[[gguf.GGUFWriter], object] = lambda writer: None,
    **options: Any,
) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "toy", **options)
    add(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


def write_safetensors(folder: Path, *shards: Mapping[str, torch.Tensor], **config: Any) -> Path:
    """One file, or several and their index."""
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "toy"} | config))
    if len(shards) == 1:
        save_file(dict(shards[0]), folder / "model.safetensors")
        return folder
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(dict(shard), folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder

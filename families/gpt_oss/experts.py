"""The experts as safetensors hold them: gates and ups by turns, and in a float type with inputs before outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo
from lanewise.core.weights.formats import FLOAT_TYPES


class _Part(NamedTuple):
    """Some outputs of each expert in a tensor of the file."""

    source: str
    outputs: slice
    transposed: bool


@dataclass(frozen=True, eq=False, repr=False)
class _Unfused(Checkpoint):
    file: Checkpoint
    parts: Mapping[str, _Part]

    def _read(self, name: str) -> Tensor:
        if (part := self.parts.get(name)) is None:
            return self.file._read(name)
        info = self.file.tensors[part.source]
        values = self.file._read(part.source).view(FLOAT_TYPES.get(info.format, torch.uint8)).view(*info.shape[:-1], -1)
        return (values.mT if part.transposed else values)[:, part.outputs].contiguous().view(torch.uint8)

    def _scale(self, name: str) -> float | Tensor:
        return self.file._scale(self.parts[name].source if name in self.parts else name)


def unfused(checkpoint: Checkpoint) -> Checkpoint:
    """The same checkpoint with a stack [experts, outputs, ...] for each projection, and for its biases."""
    tensors, parts = dict(checkpoint.tensors), {}
    for name in checkpoint.tensors:
        if name.endswith(("experts.gate_up_proj", "experts.gate_up_proj_bias", "experts.down_proj")):
            info = checkpoint.info(name)
            if len(info.shape) != 3 - name.endswith("bias") or not info.nbytes:
                raise checkpoint.error(f"the tensor {name} has the shape {list(info.shape)}, and so is no stack")
            del tensors[name]
            transposed = len(info.shape) == 3 and info.format in FLOAT_TYPES
            count, outputs, *inputs = (info.shape[0], *info.shape[:0:-1]) if transposed else info.shape
            owns = [name.replace("gate_up", half) for half in ("gate", "up")] if "gate_up" in name else [name]
            for first, own in enumerate(owns):
                parts[own] = _Part(name, slice(first, None, len(owns)), transposed)
                tensors[own] = TensorInfo(info.format, (count, len(range(outputs)[parts[own].outputs]), *inputs))
    shared: dict[str, Any] = {field.name: getattr(checkpoint, field.name) for field in fields(Checkpoint)}
    shared["tensors"] = tensors
    return _Unfused(**shared, file=checkpoint, parts=parts)

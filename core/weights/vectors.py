"""The files that steering reads: llama.cpp's control vectors, and the directions of ds4 and pulsar."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lanewise.core.weights.formats import F32
from lanewise.core.weights.gguf_header import read_header
from lanewise.core.weights.mapped import Extent, MappedFile, index_extents
from lanewise.core.weights.settings import Settings, refusal

_DIRECTION = re.compile(r"direction\.([0-9]{1,9})")


@dataclass(frozen=True, eq=False)
class ControlVector:
    vectors: Mapping[int, Tensor]  # float32 [width], by the layer that each follows
    scale: float  # unless the user gives one
    projects: bool  # its vectors are directions to take out of the residual, and are not added


def read_control_vector(path: Path, width: int) -> ControlVector:
    """A GGUF with a tensor `direction.N` for some layers. The keys under `glp.` are TensorFold's."""
    metadata, extents = read_header(MappedFile(path))
    glp = Settings(str(path), metadata, "glp.")
    glp.expect("spec_version", 1, feature="this version of GLP")
    glp.expect("mode", "add", "project", feature="this mode of steering")
    glp.expect("rank", 1, feature="more than one direction for a layer")
    glp.expect("hook_point", "residual_stream_post_layer", feature="steering at this point")
    scale = 1.0 if glp.get("alpha_default") is None else glp.get("alpha_default")
    if type(scale) not in (int, float) or not math.isfinite(scale):
        raise glp.error("the setting glp.alpha_default must be a finite number")

    vectors: dict[int, Tensor] = {}
    for extent in index_extents(extents).values():
        if (layer := _layer_of(extent)) in vectors:
            raise refusal(path, f"it has two directions for layer {layer}")
        vectors[layer] = _vector(extent, width)
    if not vectors:
        raise refusal(path, "not a control vector: it has no tensors")
    return ControlVector(vectors, float(scale), glp.get("mode") == "project")


def read_directions(path: Path, layers: int, width: int) -> Tensor:
    """Float32 [layers, width]. The file has no header, so its size is all that can be checked."""
    file, size = MappedFile(path), F32.row_bytes(layers * width)
    if file.data[:4] == b"GGUF":
        raise refusal(path, "this is a GGUF, not a table of directions; a control vector goes to --control-vector")
    if len(file.data) != size:
        wanted = f"{size:,}: a row of {width} float32 values for each of the model's {layers} layers"
        raise refusal(path, f"it has {len(file.data):,} bytes, but should have {wanted}")
    return _finite(file.read(0, size), path, "it").view(layers, width)


def _layer_of(extent: Extent) -> int:
    if not (named := _DIRECTION.fullmatch(extent.name)):
        raise refusal(extent.file.path, f"not a control vector: its tensor {extent.name} is not named direction.N")
    if not int(named[1]):
        raise refusal(extent.file.path, f"it has a tensor {extent.name}, but control vectors start at layer 1")
    return int(named[1])


def _vector(extent: Extent, width: int) -> Tensor:
    info, path, subject = extent.info, extent.file.path, f"the tensor {extent.name}"
    if (info.format, info.rows, info.columns) != (F32, 1, width):
        found = f"{info.format.name} {list(info.shape)}"
        raise refusal(path, f"{subject} is {found}, but should be F32 [{width}], the model's width")
    return _finite(extent.read(), path, subject)


def _finite(data: Tensor, path: Path, subject: str) -> Tensor:
    values = data.view(torch.float32).clone()
    if not values.isfinite().all():
        raise refusal(path, f"{subject} holds a value that is not finite")
    return values

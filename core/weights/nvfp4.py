"""NVFP4 matrices, which a file spreads over several tensors and a checkpoint shows as one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo
from lanewise.core.weights.formats import F32, NVFP4, NVFP4_MODELOPT
from lanewise.core.weights.mapped import MappedCheckpoint
from lanewise.core.weights.settings import Settings

_BLOCK = np.dtype([("scale", np.uint8), ("codes", np.uint64)])
_INPUT_SCALE = "input_scale"  # for 4-bit activations, where ours keep their 16
_CACHE_SCALES = (".k_scale", ".v_scale")  # for an 8-bit cache, likewise


@dataclass(frozen=True, eq=False, repr=False)
class _Gathered(MappedCheckpoint):
    global_scales: Mapping[str, str]  # by matrix, the tensor that holds its scale
    block_scales: Mapping[str, str]  # the same, where they lie apart from the codes

    def _read(self, name: str) -> Tensor:
        data = super()._read(name)
        if name not in self.block_scales:
            return data
        blocks = np.empty(len(data) // _BLOCK["codes"].itemsize, _BLOCK)
        blocks["scale"], blocks["codes"] = super()._read(self.block_scales[name]).numpy(), data.numpy().view(np.uint64)
        return torch.from_numpy(blocks.view(np.uint8))

    def _scale(self, name: str) -> float:
        if name not in self.global_scales:
            return 1.0
        scale = super()._read(self.global_scales[name]).view(torch.float32)
        if not scale.isfinite():
            raise self.error(f"the tensor {self.global_scales[name]} is not a finite scale")
        return float(scale)


def is_modelopt(quantization: Settings) -> bool:
    return (quantization.get("quant_method"), quantization.get("quant_algo")) == ("modelopt", "NVFP4")


def gather_modelopt(checkpoint: MappedCheckpoint) -> Checkpoint:
    """Exports differ in what they quantise, so every matrix of bytes is taken for one, whatever the config lists."""
    tensors = {name: info for name, info in checkpoint.tensors.items() if not name.endswith(_CACHE_SCALES)}
    global_scales, block_scales = {}, {}
    for name, info in checkpoint.tensors.items():
        if info.format.name != "U8" or not name.endswith(".weight"):
            continue
        if len(info.shape) != 2 or 2 * info.columns % NVFP4_MODELOPT.block:
            raise checkpoint.error(f"the tensor {name} is not a matrix of whole NVFP4 blocks")
        groups = info.rows, 2 * info.columns // NVFP4_MODELOPT.block
        block_scales[name], global_scales[name] = f"{name}_scale", f"{name}_scale_2"
        found = checkpoint.info(block_scales[name])
        if (found.format.name, found.shape) != ("F8_E4M3", groups):
            raise checkpoint.error(f"the tensor {block_scales[name]} must be F8_E4M3 of the shape {list(groups)}")
        if not _is_scalar(checkpoint.info(global_scales[name])):
            raise checkpoint.error(f"the tensor {global_scales[name]} must be a single F32")
        tensors[name] = TensorInfo(NVFP4_MODELOPT, (info.rows, 2 * info.columns))
    return _gathered(checkpoint, tensors, global_scales, block_scales)


def gather_gguf(checkpoint: MappedCheckpoint) -> Checkpoint:
    """Blocks hold their own scales. A matrix may have a global one beside it, and has none if it was quantised anew."""
    tensors = checkpoint.tensors
    beside = {name: _beside(name, "scale") for name, info in tensors.items() if info.format == NVFP4}
    global_scales = {name: own for name, own in beside.items() if own in tensors and _is_scalar(tensors[own])}
    return _gathered(checkpoint, tensors, global_scales, {}) if global_scales else checkpoint


def _gathered(
    checkpoint: MappedCheckpoint,
    tensors: Mapping[str, TensorInfo],
    global_scales: Mapping[str, str],
    block_scales: Mapping[str, str],
) -> Checkpoint:
    hidden = {*global_scales.values(), *block_scales.values(), *(_beside(name, _INPUT_SCALE) for name in global_scales)}
    shown = replace(checkpoint, tensors={name: info for name, info in tensors.items() if name not in hidden})
    return _Gathered(**vars(shown), global_scales=global_scales, block_scales=block_scales)


def _beside(name: str, ending: str) -> str:
    return f"{name.removesuffix('.weight')}.{ending}"


def _is_scalar(info: TensorInfo) -> bool:
    return info.format == F32 and info.rows * info.columns == 1

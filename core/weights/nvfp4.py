"""NVFP4 matrices, as ModelOpt, compressed-tensors and llama.cpp write them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import NVFP4, NVFP4_MODELOPT
from lanewise.core.weights.gathered import Parts, Recipe

_BLOCK = np.dtype([("scale", np.uint8), ("codes", np.uint64)])


def from_modelopt(parts: Parts) -> Recipe:
    parts.single(scale := parts.beside(".weight_scale_2"))
    return _apart(parts, lambda: float(parts.scales(scale)))


def from_compressed_tensors(parts: Parts) -> Recipe:
    """Its global scale divides."""
    parts.single(divisor := parts.beside(".weight_global_scale"))

    def scale() -> float:
        if not (reciprocal := parts.scales(divisor).float().reciprocal()).isfinite():
            raise parts.error(divisor, "holds a scale that cannot be divided by")
        return float(reciprocal)

    return _apart(parts, scale)


def from_gguf(parts: Parts) -> Recipe | None:
    """Blocks hold their own scales. Beside them may lie a global one, or one for each expert of a stack."""
    if parts.info.format != NVFP4:
        return None
    shape, name = parts.info.shape, parts.beside(".scale")
    count = parts.require(name, ["F32"]).nbytes // 4 if parts.has(name) else 0
    if count > 1 and (len(shape) != 3 or count != shape[0]):
        raise parts.error(name, "must be a single number, or one for each expert")

    def scale() -> float | Tensor:
        return parts.scales(name).flatten().clone() if count > 1 else float(parts.scales(name)) if count else 1.0

    return Recipe(parts.info, lambda: parts.source._read(parts.name), scale)


def _apart(parts: Parts, scale: Callable[[], float]) -> Recipe:
    """Of a matrix whose blocks' scales are a tensor of their own."""
    rows, pairs = parts.matrix(parts.name, ["U8"])
    if 2 * pairs % NVFP4_MODELOPT.block:
        raise parts.error(parts.name, "is not a matrix of whole NVFP4 blocks")
    parts.require(scales := parts.beside(".weight_scale"), ["F8_E4M3"], (rows, 2 * pairs // NVFP4_MODELOPT.block))

    def blocks() -> Tensor:
        joined = np.empty((rows, pairs // _BLOCK["codes"].itemsize), _BLOCK)
        joined["scale"], joined["codes"] = parts.values(scales).numpy(), parts.values(parts.name).numpy().view("u8")
        return torch.from_numpy(joined.view(np.uint8)).flatten()

    return Recipe(TensorInfo(NVFP4_MODELOPT, (rows, 2 * pairs)), blocks, scale)

"""Quantised matrices that a file spreads over several tensors, and a checkpoint shows as one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod

import torch
from torch import Tensor

from lanewise.core.errors import ModelError
from lanewise.core.weights.checkpoint import Checkpoint, Shape, TensorInfo
from lanewise.core.weights.formats import Format
from lanewise.core.weights.mapped import MappedCheckpoint
from lanewise.core.weights.repack import powers_of_two

FLOATS = ("F32", "F16", "BF16")
E8M0 = "F8_E8M0"

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32, "I64": torch.int64}
_UNREADABLE = Format("unreadable", -1, 1, 1)
_CODES = {".qweight": ".weight", ".weight_packed": ".weight", "_blocks": ""}  # endings, in a file and as they are shown
# Scales for narrow activations and caches. Ours keep their usual types.
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".output_scale")
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")
_ANY_PARTS = (
    *(f".weight_{part}" for part in ("scale", "scale_2", "scale_inv", "global_scale", "shape", "zero_point", "g_idx")),
    *(".scale", ".scales", ".qzeros", ".g_idx", "_scale", "_scale_inv", "_scales"),
)


@dataclass(frozen=True)
class Recipe:
    """How a matrix is put together. Only its two calls read any values."""

    info: TensorInfo
    blocks: Callable[[], Tensor]
    scale: Callable[[], float | Tensor] = lambda: 1.0
    other_shapes: Collection[Shape] = ()  # that it may have instead, where headers alone cannot tell


@dataclass(frozen=True)
class Parts:
    """The tensors of one matrix, by what follows its module's name. Those that are asked for count as used."""

    source: Checkpoint
    name: str  # of the tensor with its codes
    used: set[str] = field(default_factory=set)

    @property
    def shown(self) -> str:
        ending = next((ending for ending in _CODES if self.name.endswith(ending)), "")
        return self.name.removesuffix(ending) + _CODES.get(ending, "")

    @property
    def info(self) -> TensorInfo:
        return self.source.tensors[self.name]

    def beside(self, ending: str) -> str:
        return self.shown.removesuffix(".weight") + ending

    def has(self, name: str) -> bool:
        return name in self.source.tensors

    def require(self, name: str, types: Collection[str], shape: Shape | None = None) -> TensorInfo:
        self.used.add(name)
        info = self.source.info(name)
        if info.format.name not in types or shape not in (None, info.shape) or not info.nbytes:
            wanted = " or ".join(types) + ("" if shape is None else f" of the shape {list(shape)}")
            raise self.error(name, f"must be {wanted}, not {info.format.name} {list(info.shape)}")
        return info

    def matrix(self, name: str, types: Collection[str]) -> tuple[int, int]:
        """The rows and columns of a tensor that must have two axes."""
        if len(shape := self.require(name, types).shape) != 2:
            raise self.error(name, f"must be a matrix, but has the shape {list(shape)}")
        return shape[0], shape[1]

    def single(self, name: str) -> None:
        if prod(self.require(name, FLOATS).shape) != 1:
            raise self.error(name, "must be a single number")

    def values(self, name: str) -> Tensor:
        """In their own type, or as bytes where that has 8 bits."""
        info = self.source.tensors[name]
        return self.source._read(name).view(_DTYPES.get(info.format.name, torch.uint8)).view(info.shape)

    def scales(self, name: str) -> Tensor:
        """Floats that are all finite. Bytes are read as E8M0."""
        values = self.values(name)
        scales = powers_of_two(values) if values.dtype == torch.uint8 else values
        if not scales.isfinite().all():
            raise self.error(name, "holds a scale that is not finite")
        return scales

    def error(self, name: str, fault: str) -> ModelError:
        return self.source.error(f"the tensor {name} {fault}")


Finder = Callable[[Parts], Recipe | None]  # None for a tensor that holds no codes


def gather(source: MappedCheckpoint, find: Finder) -> Checkpoint:
    """A matrix whose tensors do not fit is refused once it is asked for, since a vision tower's may never be."""
    tensors, recipes, faults, hidden = dict(source.tensors), {}, {}, set()
    for name, info in source.tensors.items():
        parts = Parts(source, name)
        try:
            if (recipe := find(parts)) is None:
                continue
            if parts.shown != name and parts.has(parts.shown):
                raise parts.error(parts.shown, f"is there twice: also as {name}")
            recipes[parts.shown], tensors[parts.shown] = recipe, recipe.info
        except ModelError as error:
            faults[parts.shown], tensors[parts.shown] = str(error), TensorInfo(_UNREADABLE, (info.nbytes,))
            parts.used.update(map(parts.beside, _ANY_PARTS))
        hidden |= {name, *parts.used, *map(parts.beside, _INPUT_SCALES)} - {parts.shown}
    if not recipes and not faults:
        return source
    shown = {name: info for name, info in tensors.items() if name not in hidden and not name.endswith(_CACHE_SCALES)}
    return _Gathered(**vars(replace(source, tensors=shown)), recipes=recipes, faults=faults)


@dataclass(frozen=True, eq=False, repr=False)
class _Gathered(MappedCheckpoint):
    recipes: Mapping[str, Recipe]
    faults: Mapping[str, str]

    def info(self, name: str) -> TensorInfo:
        if name in self.faults:
            raise ModelError(self.faults[name])
        return super().info(name)

    def check(self, name: str, *shape: int) -> TensorInfo:
        if name in self.recipes and shape in self.recipes[name].other_shapes:
            return replace(self.info(name), shape=shape)
        return super().check(name, *shape)

    def _read(self, name: str) -> Tensor:
        return self.recipes[name].blocks() if name in self.recipes else super()._read(name)

    def _scale(self, name: str) -> float | Tensor:
        return self.recipes[name].scale() if name in self.recipes else 1.0

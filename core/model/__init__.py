"""What a family's forward implements, and a range of its layers on one device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from lanewise.core.errors import SetupError
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.model.steering import UNSTEERED, Steering
from lanewise.core.state.kinds import CacheFormat, Kind, Pools
from lanewise.core.weights.matrices import Experts


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A forward in three steps, with its weights in its fields.

    All that one step leaves for the next is a tensor with a row for each token: the residual [rows, width], and beside
    it whatever else the family carries. So layers can be split between devices at any point.
    """

    # For control vectors: which parts of what a layer passes on are residuals. Each is as wide as the embedding.
    residual_parts: ClassVar[tuple[bool, ...]] = ()

    ops: Ops
    embedding: Matrix
    output: Matrix  # it shares the embedding's tensors where the two are tied
    blocks: Sequence[object]
    state: tuple[Kind, ...]
    max_context: int

    @property
    def vocab(self) -> int:
        return self.output.whole_rows

    @property
    def round_bytes(self) -> int:
        """The weights that every round reads: a row's experts, and next to nothing of an untied embedding table."""
        stacks = [matrix for matrix in matrices_of(self.blocks) if isinstance(matrix, Experts)]
        idle = sum(weight_bytes(stack) * (stack.count - stack.used) // stack.count for stack in stacks)
        return weight_bytes(self) - idle - weight_bytes((self.embedding, self.output)) + weight_bytes(self.output)

    def embed(self, layout: Layout) -> Tensor:
        return self.ops.embed(self.embedding, layout.tokens)

    @abstractmethod
    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        """What block `index` passes on, as a new tensor."""

    def residual(self, x: Tensor) -> Tensor:
        """The residual in what a block passes on. Drafters tap it."""
        return x

    @abstractmethod
    def head(self, x: Tensor) -> Tensor:
        """Logits [rows, vocab]."""


class SublayerModel(Model):
    """A forward that has each sublayer's output by itself, so that directions can be taken out of it."""

    @abstractmethod
    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools, steering: Steering = UNSTEERED) -> Tensor:
        """The same, with `steering.attention` and `steering.ffn` applied to those outputs."""


@dataclass(frozen=True, eq=False)
class Stage:
    """A range of layers on one device. Its model holds the weights of these, and of the others only the shapes."""

    model: Model
    layers: range
    cache_format: CacheFormat = field(default_factory=CacheFormat)
    steering: Mapping[int, Steering] = field(default_factory=dict)  # of those of its layers that are steered

    @classmethod
    def whole(cls, model: Model) -> "Stage":
        return cls(model, range(len(model.blocks)))

    @property
    def first(self) -> bool:
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        return self.layers.stop == len(self.model.blocks)

    @property
    def blocks(self) -> Sequence[object]:
        return self.model.blocks[self.layers.start : self.layers.stop]

    @cached_property
    def state(self) -> dict[Kind, Kind]:
        """For each kind that the model declares, the one to allocate: for these layers alone, in the chosen format."""
        owned = {kind: tuple(layer for layer in kind.layers if layer in self.layers) for kind in self.model.state}
        return {
            kind: self.cache_format.applied(kind if own == kind.layers else replace(kind, layers=own))
            for kind, own in owned.items()
        }

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        """The model's layer, with any steering."""
        model, steering = self.model, self.steering.get(index)
        if steering and isinstance(model, SublayerModel):
            x = model.layer(index, x, layout, pools, steering)
        else:
            x = model.layer(index, x, layout, pools)
        if not steering:
            return x
        if model.residual_parts and x.shape[1] != len(model.residual_parts) * model.embedding.columns:
            name = type(model).__name__
            raise SetupError(f"{name} cannot be steered: its residual_parts are not what its layers pass on")
        return steering.passed_on.apply(model.ops, x)


def _walk(value: object) -> Iterator[object]:
    """The value, and all that its fields and items hold."""
    yield value
    if isinstance(value, list | tuple):
        for item in value:
            yield from _walk(item)
    elif is_dataclass(value):
        for member in fields(value):
            yield from _walk(getattr(value, member.name))


def weight_bytes(holder: object) -> int:
    """The bytes of all tensors that something holds. One that is held twice counts once."""
    return sum({id(part): part.nbytes for part in _walk(holder) if isinstance(part, Tensor)}.values())


def matrices_of(holder: object) -> list[Matrix]:
    return list({id(part): part for part in _walk(holder) if isinstance(part, Matrix)}.values())

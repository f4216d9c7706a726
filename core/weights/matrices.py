"""Weights on a device, and the part of a back end that puts them there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from lanewise.core.weights.cuts import Gather, Shard
from lanewise.core.weights.formats import Format, Stored

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Packed:
    """Rows of one format, still quantised, in the order that a back end's kernels read."""

    format: Format
    rows: int
    columns: int
    tensors: tuple[Tensor, ...]
    scale: float = 1.0  # multiplies every weight
    expert_scales: Tensor | None = None  # float32 [experts]: a further factor for each
    shard: Shard | None = None  # if they are one rank's part

    @property
    def whole_rows(self) -> int:
        """On all ranks together. Whatever orders a sum follows these."""
        return self.shard.whole_rows if self.shard else self.rows

    def times(self, factor: float) -> "Packed":
        return replace(self, scale=self.scale * factor)

    def under(self, scales: tuple[float, ...]) -> "Packed":
        """With one global scale, or with one for each expert."""
        if len(scales) == 1:
            return self.times(scales[0])
        return replace(self, expert_scales=torch.tensor(scales, device=self.tensors[0].device))


@dataclass(frozen=True, eq=False)
class Matrix:
    """One or more projections of the same input, stacked by rows."""

    parts: tuple[Packed, ...]
    sizes: tuple[int, ...]  # the rows of each projection, to split the product by

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    @property
    def whole_rows(self) -> int:
        return sum(part.whole_rows for part in self.parts)

    @property
    def columns(self) -> int:
        return self.parts[0].columns

    @property
    def gather(self) -> Gather | None:
        """If this is a rank's part of a matrix whose product every rank needs whole."""
        return shard.gather if (shard := self.parts[0].shard) else None

    @property
    def products(self) -> int:
        """How many of them each row of a round has with such a matrix."""
        return 1

    def times(self, factor: float) -> Self:
        """The same weights, multiplied. That costs no memory and no time."""
        return self if factor == 1 else replace(self, parts=tuple(part.times(factor) for part in self.parts))


@dataclass(frozen=True, eq=False)
class Experts(Matrix):
    """A matrix for each of `count` experts. Its sizes are one expert's, and its tensors hold them all in turn."""

    count: int
    used: int  # by each row

    @property
    def products(self) -> int:
        return self.used


class Packer(Protocol):
    """What a loader needs of a back end. `Ops` documents each method."""

    device: torch.device
    cache_type: ClassVar[torch.dtype]

    def pack(self, *projections: Stored) -> Matrix: ...

    def pack_experts(self, count: int, used: int, *projections: Stored) -> Experts: ...

    def may_spill(self, weights: Matrix, traffic: float) -> None: ...

    def with_room(self, allocate: Callable[[], T]) -> T: ...

    def narrowing(self, bits: int | None) -> AbstractContextManager[None]: ...

"""How a model's tensors are dealt to the ranks of tensor parallelism: always by whole rows, so no sum is cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # rows; a GPU's kernels are compiled for whether a stride or an offset is a multiple of this


class Rank(NamedTuple):
    """One of the processes that share a model."""

    number: int
    of: int


@dataclass(frozen=True)
class Cut:
    """Deals a tensor's rows to the ranks. Each keeps its own part of a product with them.

    The rows are `runs` equal runs of `units` equal units, such as heads, and a rank takes the same units of every run.
    Where there are more ranks than units, one that is dealt none holds a spare copy, whose results are dropped.

    A tensor with a row for each head must be `padded` with zeros if it is stacked with heads. Those then keep the
    alignment that they have on one device, which the order of a GPU's sum over a head follows.
    """

    units: int = 0  # by default, as many as keep each rank's rows aligned
    runs: int = 1
    padded: bool = False

    def edges(self, rows: int, ranks: int) -> list[int]:
        """Where each rank's part of a run starts, and then where the last one ends."""
        unit = self._unit(rows)
        return [rows // self.runs // unit * rank // ranks * unit for rank in range(ranks + 1)]

    def held(self, rows: int, rank: Rank) -> range:
        """The part of each run that a rank holds."""
        first, stop = self.edges(rows, rank.of)[rank.number :][:2]
        return range(first, max(stop, first + self._unit(rows)))

    def take(self, x: Tensor, axis: int, rank: Rank) -> Tensor:
        """A rank's part along an axis. That of a single run is a view."""
        held, axis = self.held(x.shape[axis], rank), axis % x.ndim
        runs = torch.unflatten(x, axis, (self.runs, x.shape[axis] // self.runs))
        return runs.narrow(axis + 1, held.start, len(held)).flatten(axis, axis + 1)

    def _unit(self, rows: int) -> int:
        run = rows // self.runs
        return run // self.units if self.units else gcd(run, ALIGNMENT)


EVENLY = Cut()


@dataclass(frozen=True)
class Gather:
    """Deals a matrix's rows evenly, and gives every rank the whole product. An input that is cut is gathered first."""

    inputs: Cut | None = None


Cuts = Mapping[str, Cut | Gather]  # by a tensor's role; every rank holds the whole of any other
NO_CUTS: Cuts = {}


def attention_cuts(kv_heads: int) -> dict[str, Cut | Gather]:
    """A rank takes some key heads, with their values and their queries."""
    heads = Cut(kv_heads)
    return {f"attn_{part}.weight": heads for part in "qkv"} | {"attn_output.weight": Gather(heads)}


# Of dense networks, shared experts, and each routed expert.
FFN_CUTS: dict[str, Cut | Gather] = {
    f"ffn_{part}{suffix}.weight": Gather(EVENLY) if part == "down" else EVENLY
    for part in ("gate", "up", "down")
    for suffix in ("", "_shexp", "_exps")
}


@dataclass(frozen=True)
class Shard:
    """What some rows have to know of the matrix that they were cut from, so that their products have its bits."""

    whole_rows: int  # of each expert; they decide how its sums are ordered
    gather: Gather | None = None
    peak: float = 0.0  # of the whole, which a GPU scales its weights by

    @classmethod
    def of_stack(cls, shards: Sequence["Shard"]) -> "Shard | None":
        """Of projections that are packed as one."""
        rows, peaks = [shard.whole_rows for shard in shards], [shard.peak for shard in shards]
        return cls(sum(rows), shards[0].gather, max(peaks)) if shards else None

"""Gathers the ranks' parts of a round's activations. It only moves bytes, so no number of ranks can change a bit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from lanewise.core.weights.cuts import EVENLY, Cut, Rank

Step = Callable[[], object]


class Peers(Protocol):
    """The ranks of a model, as one of them sees them. All must make the same calls in the same order."""

    rank: Rank
    sharing: int  # ranks that draw on this one's memory, itself included
    recordable: bool  # a recording may hold its gathers

    def gather(self, piece: Tensor, pieces: Tensor) -> None:
        """Fill `pieces` [ranks, size] with each rank's `piece` [size]. Both are contiguous."""

    def largest(self, values: Sequence[float]) -> list[float]:
        """The largest that any rank has of each."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """Rows as a gather leaves them: one rank's columns of all rows, then the next rank's."""

    data: Tensor  # [ranks, size]; a narrower rank's piece ends early
    rows: int
    runs: int
    widths: tuple[int, ...]  # of each rank in a run

    @property
    def width(self) -> int:
        return self.runs * sum(self.widths)

    @property
    def in_order(self) -> bool:
        """Whether they lie just as the whole rows would."""
        return self.rows * self.runs == 1 and min(self.widths) == max(self.widths)

    def each(self) -> list[Tensor]:
        """Views [rows, runs, a rank's width]."""
        shapes = [(self.rows, self.runs, width) for width in self.widths]
        return [piece[: prod(shape)].view(shape) for piece, shape in zip(self.data, shapes, strict=True)]


class Exchange:
    """One rank's gathers. `run` takes each step in torch, and puts it in its place among a back end's kernels."""

    def __init__(self, peers: Peers, run: Callable[[Step], None]) -> None:
        self.peers, self.rank, self._run = peers, peers.rank, run

    def gather(self, x: Tensor, cut: Cut, width: int) -> Pieces:
        """Every rank's columns of rows that are `width` wide. This rank's are the first of x."""
        x, rows = x[:, : cut.runs * len(cut.held(width, self.rank))], len(x)
        widths = tuple(stop - first for first, stop in pairwise(cut.edges(width, self.rank.of)))
        size = rows * cut.runs * max(widths)
        sendable = x.is_contiguous() and x.numel() == size  # a gather's pieces are all of one size
        sent, received = x.view(-1) if sendable else x.new_empty(size), x.new_empty(self.rank.of, size)

        def step() -> None:
            if not sendable:
                sent[: x.numel()].view_as(x).copy_(x)
            self.peers.gather(sent, received)

        self._run(step)
        return Pieces(received, rows, cut.runs, widths)

    def join(self, pieces: Pieces) -> Tensor:
        """The whole rows."""
        if pieces.in_order:
            return pieces.data.view(pieces.rows, -1)
        each, out = pieces.each(), pieces.data.new_empty(pieces.rows, pieces.width)
        self._run(lambda: torch.cat(each, 2, out=out.view(pieces.rows, pieces.runs, -1)))
        return out

    def look_up(self, embed: Callable[[Tensor], Tensor], vocab: int, tokens: Tensor) -> Tensor:
        """The tokens' rows of a table that is cut evenly. `embed` finds rows in this rank's part."""
        held, own = EVENLY.held(vocab, self.rank), torch.zeros_like(tokens)
        self._run(lambda: torch.clamp(tokens - held.start, 0, len(held) - 1, out=own))
        found = embed(own)
        received, firsts = found.new_empty(self.rank.of, *found.shape), EVENLY.edges(vocab, self.rank.of)[:-1]

        def step() -> None:
            self.peers.gather(found.view(-1), received.flatten(1))
            for first, theirs in zip(firsts, received, strict=True):
                torch.where(tokens[:, None] >= first, theirs, found, out=found)

        self._run(step)
        return found

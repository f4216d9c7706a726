"""Gathers the ranks' parts of a round's activations. It only moves bytes, so no number of ranks can change a bit."""

from collections.abc import Callable, Sequence
from itertools import pairwise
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


class Exchange:
    """One rank's gathers. `run` takes each step in torch, and puts it in its place among a back end's kernels."""

    def __init__(self, peers: Peers, run: Callable[[Step], None]) -> None:
        self.peers, self.rank, self._run = peers, peers.rank, run

    def join(self, x: Tensor, cut: Cut, width: int) -> Tensor:
        """Whole rows [rows, width], of which x starts with this rank's columns."""
        x, rows = x[:, : cut.runs * len(cut.held(width, self.rank))], len(x)
        widths = [stop - first for first, stop in pairwise(cut.edges(width, self.rank.of))]
        size, out = rows * cut.runs * max(widths), x.new_empty(rows, width)
        sendable = x.is_contiguous() and x.numel() == size  # a gather's pieces are all of one size
        in_order = rows * cut.runs == 1 and min(widths) == max(widths)
        sent = x.view(-1) if sendable else x.new_empty(size)
        received = out.view(-1, size) if in_order else x.new_empty(self.rank.of, size)
        pieces = [
            piece[: rows * cut.runs * own].view(rows, cut.runs, own)
            for piece, own in zip(received, widths, strict=True)
        ]

        def step() -> None:
            if not sendable:
                sent[: x.numel()].view_as(x).copy_(x)
            self.peers.gather(sent, received)
            if not in_order:
                torch.cat(pieces, 2, out=out.view(rows, cut.runs, -1))

        self._run(step)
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

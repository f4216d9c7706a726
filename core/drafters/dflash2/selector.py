"""Scores each of a row's candidates after each of the row before's, so that no walk has to wait for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Matrix

_GROUP = 128


@dataclass(frozen=True, eq=False)
class Selector:
    projection: Matrix  # from a row to its query
    predecessors: Tensor  # [vocab, rank], as is the next
    successors: Tensor
    count: int  # of candidates for each token

    def scores(self, guessed: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's candidates [streams, rows, count], and their scores [streams, rows, count before, count].

        `guessed` holds the logits and queries of one block after another. Before a block's first row stands its anchor,
        in place of every candidate.
        """
        logits, queries = guessed.split_with_sizes([len(self.successors), self.projection.rows], 1)
        values, ids = (x.reshape(len(anchors), -1, self.count) for x in _highest(logits, self.count))
        before = torch.cat([anchors[:, None, None].expand(-1, 1, self.count), ids[:, :-1]], 1)
        leads = self.predecessors[before] * queries.view(*ids.shape[:2], 1, -1)
        return ids, values[:, :, None] + leads @ self.successors[ids].float().mT


def _highest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest logits lie in the groups with the highest maxima, and those are much quicker to find."""
    rows, vocab = logits.shape
    if vocab % _GROUP or vocab < count * _GROUP:
        values, ids = logits.topk(count)
        return values, ids
    groups = logits.view(rows, -1, _GROUP)
    best = groups.amax(2).topk(count, sorted=False).indices
    values, places = groups.gather(1, best[..., None].expand(-1, -1, _GROUP)).flatten(1).topk(count, sorted=False)
    return values, best.gather(1, places // _GROUP) * _GROUP + places % _GROUP

"""Scores each of a row's candidates after each of the row before's, so that no walk has to wait for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.drafters.candidates import highest
from lanewise.core.kernels.ops import Matrix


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
        values, ids = (x.reshape(len(anchors), -1, self.count) for x in highest(logits, self.count))
        before = torch.cat([anchors[:, None, None].expand(-1, 1, self.count), ids[:, :-1]], 1)
        leads = self.predecessors[before] * queries.view(*ids.shape[:2], 1, -1)
        return ids, values[:, :, None] + leads @ self.successors[ids].float().mT

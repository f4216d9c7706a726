"""Grows trees in which a guess's children are those that the selector likes best after that very guess."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lanewise.core.drafters.blocks import BlockDrafter
from lanewise.core.drafters.candidates import WIDTH, Candidates, Draw, leanings, ranked
from lanewise.core.drafters.dflash2.network import DFlash2
from lanewise.core.drafters.models import BlockNetwork
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.staging import Download
from lanewise.core.messages.request import Sampling


class SelectingDrafter(BlockDrafter):
    """Drafts with a DFlash2. Its selector reads the whole logits, after their recording has run."""

    network: DFlash2
    ranks_tokens = False

    def warm_up(self) -> None:
        """Also run the selector once, since torch loads its kernels as they are first used."""
        super().warm_up()
        network, device = self.network, self.network.ops.device
        guessed = torch.zeros(network.block_size - 1, network.output.rows + network.selector.projection.rows)
        anchors = torch.zeros(1, dtype=torch.int32, device=device)
        self._candidates(guessed.to(device), anchors, [(Sampling(0), 0)] * len(guessed))

    def _pass(self, network: BlockNetwork, skipped: range, layout: Layout) -> Tensor:
        return network.guess(layout, self._pools)

    def _candidates(self, guessed: Tensor, anchors: Tensor, draws: Sequence[Draw]) -> list[Candidates]:
        """A stream has a row of candidates for each token of its block, after each candidate for the token before."""
        ids, scores = (x.flatten(0, 1) for x in self.network.selector.scores(guessed[: len(draws)], anchors))
        count = ids.shape[1]
        found, lean = Download(ids, *scores.topk(min(WIDTH, count), sorted=False)), leanings(draws)
        tokens, best, places = found.wait()

        row = np.arange(len(draws))[:, None, None]
        columns = (
            tokens[row, places],
            best + lean(tokens)[row, places],
            (row % (self.network.block_size - 1) + 1) * count + places,
        )
        by_stream = (column.reshape(len(anchors), -1, places.shape[2]) for column in columns)
        return [ranked(*stream) for stream in zip(*by_stream, strict=True)]

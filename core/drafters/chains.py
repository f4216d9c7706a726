"""Drafts a chain for every stream in one pass, with a network that draws each draft before it guesses the next."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lanewise.core.drafters.blocks import MaskedDrafter
from lanewise.core.drafters.candidates import Candidates
from lanewise.core.drafters.models import ChainNetwork, Link
from lanewise.core.kernels.layout import Layout
from lanewise.core.lanes.drafts import Node, Prices
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.stream import Stream
from lanewise.core.state.limits import Limits


class ChainDrafter(MaskedDrafter[ChainNetwork]):
    """Drafts one chain from a block whose rows each know the guess before.

    Draws with the stream's own settings and noise, so that a network which agrees with the target is right.
    """

    branches = 1
    ranks_tokens = False

    def __init__(self, network: ChainNetwork, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        self.guesses = network.block_size
        self._sampler = Sampler(limits.streams, network.vocab, network.ops.device)
        self._chain = self._graph_runner(self._links, self._block_limits)

    @classmethod
    def kept_logits(cls, network: ChainNetwork, limits: Limits) -> int:
        """Each link has a row for every window that its round could hold. The blocks' own logits are scratch."""
        buckets = cls.block_limits(limits).recorded_of(network.ops.buckets)
        links = sum(min(rows, network.block_size) * min(rows, limits.streams) for rows in buckets)
        return links + (max(buckets) if network.ops.shares_scratch else sum(buckets))

    def _record(self) -> None:
        super()._record()
        self._chain.warm_up()

    def open(self, stream: Stream) -> None:
        super().open(stream)
        self._sampler.open(self._states[stream].allocation.slot, stream.request.sampling, stream.request.prompt)

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        _, links = self._chain.run(self._blocks(depths, outputs=1))
        tokens = torch.stack([link.tokens for link in links], 1).cpu().clamp(min=0).long().numpy()
        beliefs = torch.cat([link.confidence for link in links], 1).cpu().double().sigmoid().nan_to_num(0).numpy()
        follows = np.arange(1, self.guesses + 1)[:, None]
        return {
            stream: self._tree(stream, Candidates(own[:, None], belief[:, None], follows), depth)
            for (stream, depth), own, belief in zip(depths.items(), tokens, beliefs, strict=False)
        }

    def _links(self, layout: Layout) -> list[Link]:
        def draw(logits: Tensor, row: int) -> Tensor:
            at_row = replace(layout, outputs=layout.window_firsts, positions=layout.positions[row:])
            return self.network.ops.draw(logits, self._sampler.tables, at_row).tokens

        return self.network.chain(layout, self._pools, draw)

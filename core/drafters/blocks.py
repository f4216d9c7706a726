"""Drafts a block of tokens for every stream in one pass."""

from collections.abc import Mapping
from dataclasses import replace

from lanewise.core.drafters.candidates import candidates
from lanewise.core.drafters.follower import Follower
from lanewise.core.drafters.models import BlockNetwork
from lanewise.core.lanes.drafts import Node, Prices
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits


class BlockDrafter(Follower[BlockNetwork]):
    chained = False

    def __init__(self, network: BlockNetwork, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        pools, blocks = self.store.pools, replace(self._limits, rows=self._limits.outputs)
        self._remember = self._recorder(
            lambda layout: network.remember(self._features[: len(layout.tokens)], layout, pools)
        )
        self._guess = self._recorder(lambda layout: network.guess(layout, pools), blocks)

    @classmethod
    def own_limits(cls, network: BlockNetwork, limits: Limits) -> Limits:
        """A block has its full size even at the end of the context."""
        size = network.block_size
        rows = network.ops.padded(limits.streams * size)
        context, widest = limits.context + size, max(limits.rows, rows)
        return replace(limits, context=context, rows=widest, drafts=rows, depth=size, outputs=rows)

    def warm_up(self) -> None:
        self._remember.warm_up()
        self._guess.warm_up()

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        self.catch_up({stream: stream.seat.length for stream in depths})
        guesses = self.network.block_size - 1
        masks, parents = [self.network.mask_token] * guesses, range(guesses)
        windows = [
            Window(self._shadows[stream].seat, [stream.tokens[-1], *masks], parents, guesses) for stream in depths
        ]
        _, logits = self._guess.run(windows)
        draws = [(stream.request.sampling, stream.seat.length + depth) for stream in depths for depth in range(guesses)]
        found = candidates(logits, draws)
        return {
            stream: self._tree(stream, found[index * guesses : index * guesses + min(depth, guesses)])
            for index, (stream, depth) in enumerate(depths.items())
        }

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        for _ in self._feed(self._remember, lengths):
            pass

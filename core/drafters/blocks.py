"""Drafts a block of tokens for every stream in one pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from lanewise.core.drafters.candidates import Candidates, Draw, candidates
from lanewise.core.drafters.models import BlockNetwork, MaskedNetwork
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.lanes.drafts import Node, Prices
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import Limits

M = TypeVar("M", bound=MaskedNetwork)


class MaskedDrafter(NetworkDrafter[M]):
    """Drafts with a network that guesses a whole block in one pass."""

    guesses: int  # in a block

    def __init__(self, network: M, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        pools, self._block_limits = self._pools, self.block_limits(self._limits)
        self._remember = self._graph_runner(
            lambda layout: network.remember(self._features[: len(layout.tokens)], layout, pools)
        )

    @classmethod
    def own_limits(cls, network: M, limits: Limits) -> Limits:
        """A block has its full size even at the end of the context."""
        size = network.block_size
        rows = network.ops.padded(limits.streams * size)
        context, widest = limits.context + size, max(limits.rows, rows)
        return replace(limits, context=context, rows=widest, drafts=rows, depth=size, outputs=rows)

    @staticmethod
    def block_limits(limits: Limits) -> Limits:
        """The bounds on its rounds of blocks, from its own."""
        return replace(limits, rows=limits.outputs)

    @classmethod
    def kept_logits(cls, network: M, limits: Limits) -> int:
        """Only rounds of blocks have any."""
        return sum(cls.block_limits(limits).recorded_of(network.ops.buckets))

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        for _ in self._feed(self._remember, lengths):
            pass

    def _blocks(self, streams: Iterable[Stream], outputs: int) -> list[Window]:
        """Each stream's pending token and then masks, after all that it has committed."""
        lengths = {stream: stream.allocation.length for stream in streams}
        self.catch_up(lengths)
        masks = [self.network.mask_token] * (self.network.block_size - 1)
        parents = range(len(masks))
        return [Window(self._states[own].allocation, [own.tokens[-1], *masks], parents, outputs) for own in lengths]


class BlockDrafter(MaskedDrafter[BlockNetwork]):
    """Builds trees from a block whose rows guess on their own."""

    def __init__(self, network: BlockNetwork, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        pools, self.guesses = self._pools, network.block_size - 1
        self._guess = self._graph_runner(lambda layout: network.guess(layout, pools), self._block_limits)

    def warm_up(self) -> None:
        self._remember.warm_up()
        self._guess.warm_up()

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        guesses = self.guesses
        row_map, guessed = self._guess.run(self._blocks(depths, guesses))
        draws = [
            (stream.request.sampling, stream.allocation.length + depth) for stream in depths for depth in range(guesses)
        ]
        found = self._candidates(guessed, row_map.layout.tokens[:: guesses + 1][: len(depths)], draws)
        return {stream: self._tree(stream, own, depths[stream]) for stream, own in zip(depths, found, strict=True)}

    def _candidates(self, guessed: Tensor, anchors: Tensor, draws: Sequence[Draw]) -> list[Candidates]:
        """Each stream's. `anchors` are the tokens that their blocks start with, on the device."""
        found, guesses = candidates(guessed, draws), len(draws) // len(anchors)
        return [found[first : first + guesses] for first in range(0, len(draws), guesses)]

"""Drafts a block of tokens for every stream in one pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from lanewise.core.drafters.candidates import WIDTH, Candidates, Draw, candidates
from lanewise.core.drafters.likeliest import likeliest
from lanewise.core.drafters.models import BlockNetwork, MaskedNetwork
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.kernels.layout import Layout
from lanewise.core.lanes.batch import RowMap
from lanewise.core.lanes.drafts import Node, Prices
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import AcceptedPath
from lanewise.core.state.limits import Limits

M = TypeVar("M", bound=MaskedNetwork)


class MaskedDrafter(NetworkDrafter[M]):
    """Drafts with a network that guesses a whole block in one pass."""

    guesses: int  # in a block

    def __init__(self, network: M, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        pools, self._block_limits = self._pools, self.block_limits(self._limits)
        self._works_ahead = network.ops.has_card  # on a CPU that would hide nothing, and add the rejected rows' work
        self._remembered: tuple[RowMap, dict[Stream, Window]] | None = None  # the round under way, if all its rows were
        self._remember = self._graph_runner(
            lambda layout: network.remember(self._features[: len(layout.tokens)], layout, pools)
        )

    @classmethod
    def own_limits(cls, network: M, limits: Limits) -> Limits:
        """A block has its full size even at the end of the context. It may remember any of the target's windows."""
        size = network.block_size
        rows = network.ops.padded(limits.streams * size)
        context, widest = limits.context + size, max(limits.rows, rows)
        drafts, depth = max(limits.drafts, rows), max(limits.depth, size)
        return replace(limits, context=context, rows=widest, drafts=drafts, depth=depth, outputs=rows)

    @staticmethod
    def block_limits(limits: Limits) -> Limits:
        """The bounds on its rounds of blocks, from its own."""
        return replace(limits, rows=limits.outputs)

    @classmethod
    def kept_logits(cls, network: M, limits: Limits) -> int:
        """Only rounds of blocks have any."""
        return super().kept_logits(network, cls.block_limits(limits))

    def warm_up(self) -> None:
        with self.network.ops.recording_apart():  # it may run while the target's logits are still to be read
            self._remember.warm_up()

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        for _ in self._feed(self._remember, lengths):
            pass

    def _take_in(self, features: Tensor, windows: Mapping[Stream, Window]) -> None:
        """While all streams draft, it remembers every row right after the target, as the host waits for the draws."""
        self._remembered = None
        if not (self._works_ahead and all(map(self._has_guessed, windows))):
            super()._take_in(features, windows)
            return
        own = {
            stream: Window(self._states[stream].allocation, window.tokens, window.draft_parents)
            for stream, window in windows.items()
        }
        self._features[: len(features)] = features
        self._remembered = self._remember.run(list(own.values()))[0], own

    def _keep(self, paths: Mapping[Stream, AcceptedPath]) -> None:
        if not self._remembered:
            super()._keep(paths)
            return
        (row_map, own), self._remembered = self._remembered, None
        self.pool.commit([row_map.path(own[stream], kept.rows[-1] - kept.rows[0]) for stream, kept in paths.items()])

    def _has_guessed(self, stream: Stream) -> bool:
        """In the round under way, and so has caught up."""
        return stream in self._states and self._states[stream].guessed is not None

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
        self.guesses = network.block_size - 1
        self._guess = self._passes(self._pass, self._block_limits)

    def warm_up(self) -> None:
        super().warm_up()
        self._guess.warm_up()

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        guesses = self.guesses
        row_map, guessed = self._pass_for(self._guess, depths).run(self._blocks(depths, guesses))
        draws = [
            (stream.request.sampling, stream.allocation.length + depth) for stream in depths for depth in range(guesses)
        ]
        found = self._candidates(guessed, row_map.layout.tokens[:: guesses + 1][: len(depths)], draws)
        return {stream: self._tree(stream, own, depths[stream]) for stream, own in zip(depths, found, strict=True)}

    def _pass(self, network: BlockNetwork, skipped: range, layout: Layout) -> Tensor:
        return likeliest(network.ops, network.guess(layout, self._pools), WIDTH, skipped)

    def _candidates(self, guessed: Tensor, anchors: Tensor, draws: Sequence[Draw]) -> list[Candidates]:
        """Each stream's. `anchors` are the tokens that their blocks start with, on the device."""
        found, guesses = candidates(guessed, draws), len(draws) // len(anchors)
        return [found[first : first + guesses] for first in range(0, len(draws), guesses)]

"""Drafts a block of tokens for every stream in one pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lanewise.core.drafters.candidates import WIDTH, Candidates, Draw, candidates, downloaded
from lanewise.core.drafters.device_commit import can_commit, commit
from lanewise.core.drafters.growth import TreeSettings, grow
from lanewise.core.drafters.likeliest import likeliest
from lanewise.core.drafters.models import BlockNetwork, MaskedNetwork
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.batch import RowMap
from lanewise.core.lanes.drafts import Node, Prices
from lanewise.core.lanes.graph_runner import GraphRunner
from lanewise.core.lanes.stream import Stream
from lanewise.core.lanes.tree_rows import MOST_NODES
from lanewise.core.lanes.window import Window
from lanewise.core.memory.plan import Memory
from lanewise.core.memory.pool import AcceptedPath, Allocation
from lanewise.core.messages.request import Sampling
from lanewise.core.model import Model
from lanewise.core.state.limits import Limits

M = TypeVar("M", bound=MaskedNetwork)

_ATTENTION_ROW_BYTES = 2 << 20  # the sums of 32 heads of 128 over the segments of a context of 512K


class MaskedDrafter(NetworkDrafter[M]):
    """Drafts with a network that guesses a whole block in one pass."""

    guesses: int  # in a block

    def __init__(self, network: M, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        pools, self._block_limits = self._pools, self.block_limits(self._limits)
        self._works_ahead = network.ops.has_card  # on a CPU that would hide nothing, and add the rejected rows' work
        # The round under way, if the network has read all its rows: their map, and each stream's window in its pool.
        self._remembered: tuple[RowMap, dict[Stream, Window]] | None = None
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
    def memory(cls, network: M, target: Model, limits: Limits) -> Memory:
        """The memory that it takes. Its recordings are kept apart, so their attention has scratch of its own."""
        rows = max(cls.block_limits(cls.own_limits(network, limits)).recorded_of(network.ops.buckets))
        attention = Memory(0, min(rows * _ATTENTION_ROW_BYTES, network.ops.attention_bytes))
        return super().memory(network, target, limits) + attention

    @classmethod
    def kept_logits(cls, network: M, limits: Limits) -> int:
        """Only rounds of blocks have any."""
        return super().kept_logits(network, cls.block_limits(limits))

    def warm_up(self) -> None:
        with self.network.ops.recording_apart():  # they may run while the target's logits are still to be read
            self._record()

    def _record(self) -> None:
        self._remember.warm_up()

    def catch_up(self, lengths: Mapping[Stream, int]) -> None:
        for _ in self._feed(self._remember, lengths):
            pass

    def _take_in(self, features: Tensor, windows: Mapping[Stream, Window]) -> None:
        """Take a round's features. If all streams drafted, the network reads them as the host waits for the draws."""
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
        """Whether it guessed for this stream in the round under way, and so has caught up with it."""
        return stream in self._states and self._states[stream].guessed is not None

    def _blocks(self, streams: Iterable[Stream], outputs: int) -> list[Window]:
        """Each stream's pending token and then masks, after all that it has committed."""
        lengths = {stream: stream.allocation.length for stream in streams}
        self.catch_up(lengths)
        return [self._block(self._states[stream].allocation, stream.tokens[-1], outputs) for stream in lengths]

    def _block(self, allocation: Allocation, token: int, outputs: int) -> Window:
        masks = self.network.block_size - 1
        return Window(allocation, [token] + [self.network.mask_token] * masks, range(masks), outputs)


class _Guessed(NamedTuple):
    """A pass over some streams' blocks, which may still be under way."""

    streams: list[Stream]
    layout: Layout
    result: Tensor


class BlockDrafter(MaskedDrafter[BlockNetwork]):
    """Builds trees from a block whose rows guess on their own.

    While drafts pay on a GPU, its pass follows the target's at once, and the host emits the tokens meanwhile.
    """

    def __init__(self, network: BlockNetwork, limits: Limits, budget: int) -> None:
        super().__init__(network, limits, budget)
        self.guesses = network.block_size - 1
        self._guess = self._passes(self._pass, self._block_limits)
        self._ahead: _Guessed | None = None
        self._unread: tuple[list[Stream], Download] | None = None  # the guesses that the device grew trees from

    def warm_up(self) -> None:
        """Record, and then draft ahead once, since torch loads its kernels as they are first used."""
        super().warm_up()
        if self._works_ahead and can_commit(self.pool, 2):
            allocation, draws = self.pool.open(2), torch.zeros(2, dtype=torch.int32, device=self.network.ops.device)
            row_map = self._remember.run([Window(allocation, [0, 0], [0])])[0]
            _, found = self._guess_after(row_map, draws, self._guess.whole)
            self.pool.close(allocation)
            if self.network.ops.has_card and self._can_grow(found, 2):
                self._grow(found, [TreeSettings((Sampling(0), 0), 2, self._confidences[0].trust)])

    def stage_taps(self, taps: Mapping[int, Tensor], windows: Mapping[Stream, Window]) -> None:
        """Also read the guesses that the device grew trees from, which are to be judged like any others."""
        unread, self._unread = self._unread, None
        if unread and unread[0] == [*windows]:  # unless their round failed
            found = downloaded(unread[1], self._draws(windows))
            for stream, own in zip(windows, _by_stream(found, len(windows)), strict=True):
                self._states[stream].guessed = len(stream.tokens), own
        super().stage_taps(taps, windows)

    def draft_ahead(self, draws: Tensor) -> None:
        if not self._remembered or draws.device != self._features.device:
            return
        row_map, own = self._remembered
        if can_commit(self.pool, _longest_path(row_map)):
            self._ahead = _Guessed([*own], *self._guess_after(row_map, draws, self._pass_for(self._guess, own)))

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        guesses, ahead, self._ahead = self.guesses, self._ahead, None
        if ahead is None or not depths.keys() <= {*ahead.streams}:
            row_map, guessed = self._pass_for(self._guess, depths).run(self._blocks(depths, guesses))
            ahead = _Guessed([*depths], row_map.layout, guessed)
        streams, layout, guessed = ahead
        found = self._candidates(guessed, layout.tokens[:: guesses + 1][: len(streams)], self._draws(streams))
        return {
            stream: self._tree(stream, own, depths[stream])
            for stream, own in zip(streams, found, strict=True)
            if stream in depths
        }

    def propose_on_device(self, depths: Mapping[Stream, int]) -> Tensor | None:
        ahead = self._ahead
        if not (ahead and ahead.streams == [*depths] and self._can_grow(ahead.result, min(depths.values()))):
            return None
        settings = [
            TreeSettings((stream.request.sampling, stream.allocation.length), depth, self._confidence(stream).trust)
            for stream, depth in depths.items()
        ]
        self._ahead, self._unread = None, (ahead.streams, Download(ahead.result))
        return self._grow(ahead.result, settings)

    def _can_grow(self, found: Tensor, depth: int) -> bool:
        """Whether the device can make trees of this depth from a pass's result."""
        paths_enough = found.shape[-1] == WIDTH and min(self.guesses, depth) > 1
        return self.ranks_tokens and self.budget <= MOST_NODES and paths_enough

    def _grow(self, found: Tensor, settings: Sequence[TreeSettings]) -> Tensor:
        return grow(self.network.ops, found, self.guesses, settings, self.budget)

    def _draws(self, streams: Iterable[Stream]) -> list[Draw]:
        depths = range(self.guesses)
        return [(stream.request.sampling, stream.allocation.length + depth) for stream in streams for depth in depths]

    def _record(self) -> None:
        self._guess.warm_up()  # first, so that catching up cannot overwrite guesses that are still to be read
        super()._record()

    def _take_in(self, features: Tensor, windows: Mapping[Stream, Window]) -> None:
        self._ahead = None
        super()._take_in(features, windows)

    def _keep(self, paths: Mapping[Stream, AcceptedPath]) -> None:
        """Commit the accepted paths. After `draft_ahead` the device has moved their rows, so only lengths change.

        Where a stream ended within its path, the device has moved the rows after that end too.
        """
        if not (self._ahead and self._remembered):
            super()._keep(paths)
            return
        self._remembered = None
        for stream, kept in paths.items():
            allocation = self._states[stream].allocation
            allocation.length += len(kept.rows)
            self.pool.trim(allocation)

    def _guess_after(self, row_map: RowMap, draws: Tensor, guess: GraphRunner[Tensor]) -> tuple[Layout, Tensor]:
        """Commit the paths that these draws accept, and guess from their ends.

        The blocks are laid out as if the longest paths were kept, and then moved back.
        """
        accepted, size = commit(self.network.ops, self.pool, row_map, draws), self.network.block_size
        longest, windows = _longest_path(row_map), row_map.windows

        def amend(layout: Layout) -> None:
            torch.clamp(accepted.pending, min=0, out=layout.tokens[: len(windows) * size : size])
            layout.positions[: len(windows) * size].view(-1, size).add_((accepted.rows - longest)[:, None])

        ends = [replace(window.allocation, length=window.allocation.length + longest) for window in windows]
        blocks, guessed = guess.run([self._block(end, 0, self.guesses) for end in ends], amend=amend)
        return blocks.layout, guessed

    def _pass(self, network: BlockNetwork, skipped: range, layout: Layout) -> Tensor:
        return likeliest(network.ops, network.guess(layout, self._pools), WIDTH, skipped)

    def _candidates(self, guessed: Tensor, anchors: Tensor, draws: Sequence[Draw]) -> list[Candidates]:
        """Each stream's candidates. `anchors` are the tokens that their blocks start with, on the device."""
        return _by_stream(candidates(guessed, draws), len(anchors))


def _by_stream(found: Candidates, streams: int) -> list[Candidates]:
    guesses = len(found.tokens) // streams
    return [found[first : first + guesses] for first in range(0, len(found.tokens), guesses)]


def _longest_path(row_map: RowMap) -> int:
    """The most rows that any window of a round could keep."""
    return max(map(max, row_map.arrangement.depths)) + 1

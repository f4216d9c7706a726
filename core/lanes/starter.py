"""Launches a round as soon as its count of drafts is known, from layouts that the device has made meanwhile."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from torch import Tensor

from lanewise.core.kernels.ops import Ops, T
from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.graph_runner import GraphRunner, Started
from lanewise.core.lanes.tree_rows import Choice
from lanewise.core.lanes.window import Window

_FORESEEN = 2  # counts that are laid out ahead; nearly all rounds of a stream fall into two buckets


class Offer(NamedTuple):
    """A round's trees, which the device may still be growing."""

    trees: Tensor
    download: Download  # of them
    drafts: Callable[[], int]  # waits for that, and says how many get rows


class Starter(Generic[T]):
    """Lays trees out for the counts of recent rounds while they are awaited. Any other count is laid out late."""

    def __init__(self, ops: Ops, graph_runner: GraphRunner[T]) -> None:
        self._ops, self._graph_runner = ops, graph_runner
        self._recent: dict[int, list[int]] = {}  # by streams, latest first. A bucket has one layout, and so one count

    def start(self, roots: Sequence[Window], offer: Offer) -> Started[T]:
        """`roots` are the streams' windows without their drafts."""
        recent, ready = self._recent.get(len(roots), []), {}
        for likely in recent:
            if not offer.download.arrived:
                ready[likely] = self._graph_runner.lay_out(roots, Choice(offer.trees, likely))
        drafts = offer.drafts()
        started = (ready.get(drafts) or self._graph_runner.lay_out(roots, Choice(offer.trees, drafts)))()
        bucket = self._ops.padded(len(roots) + drafts)
        others = [other for other in recent if self._ops.padded(len(roots) + other) != bucket]
        self._recent[len(roots)] = [drafts, *others][:_FORESEEN]
        return started

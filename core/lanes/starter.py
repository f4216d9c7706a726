"""Launches a round as soon as its count of drafts is known, from layouts that the device has made meanwhile."""

from collections.abc import Sequence

from lanewise.core.lanes.draft_count import DeviceTrees
from lanewise.core.lanes.graph_runner import Started
from lanewise.core.lanes.runner import Forward, Runner
from lanewise.core.lanes.tree_rows import Choice
from lanewise.core.lanes.window import Window

_FORESEEN = 2  # counts that are laid out ahead; nearly all rounds of a stream fall into two buckets


class Starter:
    """Lays trees out for the counts of recent rounds while they are awaited. Any other count is laid out late."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._recent: dict[int, list[int]] = {}  # by streams, latest first. A bucket has one layout, and so one count

    def start(self, roots: Sequence[Window], grown: DeviceTrees) -> Started[Forward]:
        """`roots` are the streams' windows without their drafts."""
        lay_out, padded = self._runner.graph_runner.lay_out, self._runner.model.ops.padded
        recent, ready = self._recent.get(len(roots), []), {}
        for likely in recent:
            if not grown.download.arrived:
                ready[likely] = lay_out(roots, Choice(grown.trees, likely))
        drafts = grown.wait_for_count()
        started = (ready.get(drafts) or lay_out(roots, Choice(grown.trees, drafts)))()
        bucket = padded(len(roots) + drafts)
        others = [other for other in recent if padded(len(roots) + other) != bucket]
        self._recent[len(roots)] = [drafts, *others][:_FORESEEN]
        return started

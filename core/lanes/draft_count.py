"""How many of a round's drafts get rows, from their chances and the price of each count."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from torch import Tensor

from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.drafts import Branch, Node, chosen_branches


def could_pay(streams: int, ms: Sequence[float], draft_ms: float) -> bool:
    """Whether any count of drafts would beat a plain round, if all were right."""
    return any(tokens * ms[0] > streams * (own_ms + draft_ms) for tokens, own_ms in enumerate(ms, streams))


def choose(forests: Iterable[list[Branch]], streams: int, ms: Sequence[float], draft_ms: float) -> set[Node]:
    """The drafts that get rows: the likeliest of any stream, up to the best count."""
    nodes = [node for forest in forests for node, _ in forest]
    nodes.sort(key=attrgetter("chance"), reverse=True)  # stable, so a parent stays ahead of a child with its chance
    return set(nodes[: _best_count([node.chance for node in nodes], streams, ms, draft_ms)])


def _best_count(chances: Sequence[float], streams: int, ms: Sequence[float], draft_ms: float) -> int:
    """How many of the drafts with these falling chances give the most expected tokens for their time.

    `ms` prices each count of drafts. It rises in steps, so all counts are tried.
    """
    tokens, round_ms, best, best_speed = float(streams), ms[0], 0, streams / (ms[0] + draft_ms)
    for count, chance in enumerate(chances[: len(ms) - 1], 1):
        tokens += chance
        if ms[count] > round_ms:
            round_ms = ms[count]
        if (speed := tokens / (round_ms + draft_ms)) > best_speed:
            best, best_speed = count, speed
    return best


class DeviceTrees:
    """A round's trees, which the device may still be growing. The host has only to count the drafts that get rows."""

    def __init__(self, trees: Tensor, ms: Sequence[float], draft_ms: float, clock: Callable[[], float]) -> None:
        self.trees, self.download, self.draft_ms = trees, Download(trees), draft_ms
        self._ms, self._clock, self._drafts = ms, clock, 0
        self.counted_at = 0.0

    def wait_for_count(self) -> int:
        """The device is idle from the trees' arrival until their round is launched."""
        chances = sorted(self.download.wait()[0][:, 0].ravel().tolist(), reverse=True)
        self._drafts = _best_count(chances, len(self.trees), self._ms, self.draft_ms)
        self.counted_at = self._clock()
        return self._drafts

    def branches(self) -> list[list[Branch]]:
        """Of each stream, the drafts that were counted."""
        return chosen_branches(self.download.wait()[0], self._drafts)

"""How many of a round's drafts get rows, from their chances and the price of each count."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from lanewise.core.kernels.staging import Download
from lanewise.core.lanes.drafts import Branch, Node
from lanewise.core.lanes.stream import Stream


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


@dataclass
class Awaited:
    """A round whose trees come from the device."""

    streams: Sequence[Stream]
    trees: Download
    ms: Sequence[float]
    draft_ms: float
    since: float
    drafts: int = 0

    def count(self) -> int:
        """Wait for the trees, and settle how many drafts get rows. The device is idle from then until the launch."""
        chances = sorted(self.trees.wait()[0][:, 0].ravel().tolist(), reverse=True)
        self.drafts = _best_count(chances, len(self.streams), self.ms, self.draft_ms)
        return self.drafts

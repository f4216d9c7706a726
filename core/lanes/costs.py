"""What rounds cost, by their streams and rows: timed at load, and corrected by the rounds that follow."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lanewise.core.messages.summary import CostTable

# How much of a round's surprise is believed of every round, as when contexts grow, and of rounds like it alone.
_SHARED, _LOCAL = 0.05, 0.1
_FADE = 0.995  # of a local correction, each round: a width that was given up is tried again some day


FREE_ROWS = CostTable({1: {1: 1.0}}, {1: 0.0})


class Costs:
    """Predicts a round's time from a table, which it corrects as rounds are timed."""

    def __init__(self, table: CostTable) -> None:
        self._streams = sorted(table.rounds)
        self._rows = [np.array(sorted(table.rounds[streams])) for streams in self._streams]
        self._timed_ms = [
            np.array([ms for _, ms in sorted(table.rounds[streams].items())]) for streams in self._streams
        ]
        self._ms = [ms.copy() for ms in self._timed_ms]
        self._draft_ms = [table.drafts[streams] for streams in self._streams]
        self._drift = 1.0
        self._priced: dict[tuple[int, int], list[float]] = {}

    def round_ms(self, streams: int, rows: int | NDArray[np.int64]) -> NDArray[np.float64]:
        """A round's cost, interpolated between the nearest counts of streams that were timed.

        Where the lower cannot fill so many rows, the higher prices them alone. Where the higher cannot have so few, it
        is dearer than the lower by as much as in its narrowest round.
        """
        (low, _), (high, weight) = _between(self._streams, streams)
        below, above = (partial(np.interp, xp=self._rows[level], fp=self._ms[level]) for level in (low, high))
        common = np.maximum(rows, self._rows[high][0])
        mixed = below(rows) + weight * (above(common) - below(common))
        return np.asarray(self._drift * np.where(np.greater(rows, self._rows[low][-1]), above(rows), mixed))

    def by_drafts_ms(self, streams: int, most: int) -> list[float]:
        """A round's cost with each count of drafts, from none. It is worked out once between two corrections."""
        if (streams, most) not in self._priced:
            self._priced[streams, most] = self.round_ms(streams, streams + np.arange(most + 1)).tolist()
        return self._priced[streams, most]

    def draft_ms(self, streams: int) -> float:
        return sum(share * self._draft_ms[level] for level, share in _between(self._streams, streams) if streams)

    def table(self) -> CostTable:
        """The table, as corrected so far."""
        rounds = {
            streams: dict(zip(rows.tolist(), (self._drift * ms).tolist(), strict=True))
            for streams, rows, ms in zip(self._streams, self._rows, self._ms, strict=True)
        }
        return CostTable(rounds, dict(zip(rounds, self._draft_ms, strict=True)))

    def learn_round(self, streams: int, rows: int, ms: float) -> None:
        surprise = _surprise(ms, float(self.round_ms(streams, rows)))
        self._drift *= surprise**_SHARED
        self._priced.clear()
        for level, share in _between(self._streams, streams):
            self._ms[level] = self._timed_ms[level] * (self._ms[level] / self._timed_ms[level]) ** (_FADE**share)
            for point, weight in _between(self._rows[level].tolist(), rows):
                self._ms[level][point] *= surprise ** (_LOCAL * share * weight)

    def learn_draft(self, streams: int, ms: float) -> None:
        surprise = _surprise(ms, self.draft_ms(streams))
        for level, share in _between(self._streams, streams):
            self._draft_ms[level] *= surprise ** (_LOCAL * share)


def _between(points: Sequence[int], value: int) -> tuple[tuple[int, float], ...]:
    """The places of the two points around a value, each with its weight."""
    high = min(bisect_left(points, value), len(points) - 1)
    low = high - 1 if high > 0 and value < points[high] else high
    weight = (value - points[low]) / (points[high] - points[low]) if low < high else 1.0
    return (low, 1 - weight), (high, weight)


def _surprise(ms: float, expected_ms: float) -> float:
    """The ratio of a time to its prediction, within bounds: one stalled round must not wreck the table."""
    return min(max(ms / expected_ms, 0.5), 2.0) if expected_ms else 1.0

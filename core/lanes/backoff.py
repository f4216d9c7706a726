"""Decides whether a drafter that takes time should run for a stream."""

import math

_MOST_CREDIT = 10.0  # so a run of bad rounds, which even a good drafter has, ends a long gain only if it lasts
_BAD_ROUND = 1.0  # its loss
_SHORTEST = 32  # rounds between probes, since a loss may be larger than it was reckoned
_PROBE_SHARE = 0.007  # of the time, at most


class DraftBackoff:
    """Runs a stream's costly drafter for as long as it has credit, and then rests it until the loss is small change.

    Credit and profit are in tokens, of which a plain round makes one.
    """

    def __init__(self, credit: float = 0.0) -> None:
        self._credit = credit
        self._interval = 0  # while resting
        self._drafted_in = 0  # the latest round that drafted

    @property
    def resting(self) -> bool:
        return self._interval > 0

    @property
    def gaining(self) -> bool:
        """Whether it would go on drafting even after a bad round."""
        return self._credit > _BAD_ROUND

    def due(self, round_index: int) -> bool:
        """Whether to draft in this round.

        Intervals are powers of two on a common count, so that resting streams share their probes.
        """
        return not self.resting or round_index // self._interval > self._drafted_in // self._interval

    def learn(self, round_index: int, profit: float) -> None:
        """`profit` is the tokens that a round's drafts should add, less those that plain rounds make in their time."""
        self._drafted_in, self._credit = round_index, min(self._credit + profit, _MOST_CREDIT)
        if self._credit > 0:
            self._interval = 0
        else:
            self._credit, self._interval = 0.0, 1 << math.ceil(math.log2(max(-profit / _PROBE_SHARE, _SHORTEST)))

"""Decides whether a drafter that takes time should run for a stream."""

_MEMORY = 0.8  # of the profit so far, at each round that drafts
_SHORTEST, _LONGEST = 8, 128  # rounds between probes
_PROBE_SHARE = 0.01  # of the time, at most


class DraftBackoff:
    """Rests a stream's costly drafter while it does not pay, and probes ever more seldom unless things look up."""

    def __init__(self) -> None:
        self._profit = 0.0
        self._interval = 0  # while resting
        self._drafted_in = 0  # the latest round that drafted

    @property
    def resting(self) -> bool:
        return self._interval > 0

    def due(self, round_index: int) -> bool:
        """Whether to draft in this round.

        Intervals are powers of two on a common count, so that resting streams share their probes.
        """
        return not self.resting or round_index // self._interval > self._drafted_in // self._interval

    def learn(self, round_index: int, profit: float, cost: float) -> None:
        """Learn from a round that drafted.

        `profit` is the tokens that a round's drafts should add, less those that plain rounds make in their time.
        `cost` is the time that drafting took, in plain rounds.
        """
        self._drafted_in = round_index
        shortest = max(_SHORTEST, 1 << int(cost / _PROBE_SHARE).bit_length())
        if not self.resting:
            self._profit = _MEMORY * self._profit + (1 - _MEMORY) * profit
            self._interval = 0 if self._profit > 0 else shortest
            return
        if profit > 0:
            self._interval = 0
        elif profit > 0.75 * self._profit:
            self._interval = shortest
        else:
            self._interval = min(2 * self._interval, max(_LONGEST, 2 * shortest))
        self._profit = profit

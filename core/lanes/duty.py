"""Decides whether a drafter that takes time should run for a stream."""

_MEMORY = 0.8  # of the profit so far, at each round that drafts
_SHORTEST, _LONGEST = 8, 128  # rounds between probes


class Duty:
    """Drafts while that pays. While it does not, it probes, and ever more seldom unless things look up."""

    def __init__(self) -> None:
        self._profit = 0.0
        self._interval = 0  # while resting

    @property
    def resting(self) -> bool:
        return self._interval > 0

    def due(self, round_index: int) -> bool:
        """Intervals are powers of two on a common count, so that resting streams share their probes."""
        return not self.resting or round_index % self._interval == 0

    def learn(self, profit: float) -> None:
        """`profit` is the tokens that a round's drafts should add, less those that plain rounds make in their time."""
        if not self.resting:
            self._profit = _MEMORY * self._profit + (1 - _MEMORY) * profit
            self._interval = 0 if self._profit > 0 else _SHORTEST
            return
        if profit > 0:
            self._interval = 0
        elif profit > self._profit + 0.05:
            self._interval = _SHORTEST
        else:
            self._interval = min(2 * self._interval, _LONGEST)
        self._profit = profit

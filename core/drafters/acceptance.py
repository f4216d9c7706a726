"""Learns how often a drafter is right."""

from collections.abc import Sequence

_PRIOR_WEIGHT = 3.0


class Acceptance:
    """The chance that a guess is right when those before it were."""

    def __init__(self, prior: float, memory: float = 0.9) -> None:
        """`memory` is the share of the evidence so far that each new chain leaves."""
        self._memory = memory
        self._right, self._guesses = prior * _PRIOR_WEIGHT, _PRIOR_WEIGHT

    @property
    def rate(self) -> float:
        return self._right / self._guesses

    def learn(self, guessed: Sequence[int], actual: Sequence[int]) -> None:
        """Judge a chain by the tokens that came, so that a guess teaches something even if it never got a row."""
        self._right *= self._memory
        self._guesses *= self._memory
        for guess, token in zip(guessed, actual, strict=False):
            self._guesses += 1
            if guess != token:
                break
            self._right += 1

"""Sizes a round's share of prompt rows by what such rows have been costing."""

from collections.abc import Sequence

from lanewise.core.state.limits import Limits

LONGEST_MS = 200.0  # of a round of one long prompt, and so the most that a new request waits

_BRISK_MS = 20.0  # a round this short is quick enough for any reader, so prompts may fill it
_MEMORY = 0.5  # of a row's cost so far, at each round
_PLAIN_EVERY = 32  # rounds; one of them goes without prompts, to time decoding alone


class ChunkSizer:
    """Beside decoding streams, prompts get as much time as those take. Alone, a long prompt pauses for newcomers.

    A row's cost follows its depth and the round's width, so it is taken from the latest rounds and not from a table.
    """

    def __init__(self, limits: Limits, buckets: Sequence[int]) -> None:
        self._limits, self._buckets = limits, buckets
        self._plain_ms = 0.0  # of the latest round without prompts
        self._mixed_row_ms = self._lone_row_ms = 0.0
        self._mixed_rounds = _PLAIN_EVERY  # since that round

    def beside(self, decoding_rows: int) -> int:
        """The prompt rows for a round that has so many already. They fill a recorded round, if one has room."""
        roomy = [rows - decoding_rows for rows in self._buckets if rows > decoding_rows]
        recorded = 2 * decoding_rows <= self._buckets[-1]
        most = min(roomy[-1], self._limits.mixed_rows) if recorded else self._limits.mixed_rows
        budget_ms = max(self._plain_ms, _BRISK_MS - self._plain_ms)
        if self._mixed_rounds >= _PLAIN_EVERY:
            return 0
        if most * self._mixed_row_ms <= budget_ms:
            return most
        wanted = max(int(budget_ms / self._mixed_row_ms), 1)
        return max((rows for rows in roomy if rows <= wanted), default=roomy[0]) if recorded else wanted

    def alone(self) -> int:
        """The rows of a long prompt for a round of its own."""
        step, rows = self._buckets[-1], int(LONGEST_MS / self._lone_row_ms) if self._lone_row_ms else 0
        return min(max(rows // step * step, self._limits.mixed_rows), self._limits.rows)

    def in_passing(self) -> int:
        """The rows of work that nobody waits for, in a round that must not hold up a request."""
        return min(self._buckets[-1], self._limits.rows)

    def learn(self, decoding_rows: int, prompt_rows: int, long: bool, ms: float) -> None:
        """From a round that has run. `long` says that its prompt rows were a long prompt's."""
        if not prompt_rows:
            self._plain_ms, self._mixed_rounds = ms, 0
        elif decoding_rows:
            row_ms = max(ms - self._plain_ms, 0) / prompt_rows
            self._mixed_row_ms += (1 - _MEMORY if self._mixed_row_ms else 1) * (row_ms - self._mixed_row_ms)
            self._mixed_rounds += 1
        else:
            self._mixed_rounds = _PLAIN_EVERY  # the streams that were timed have ended
            if long and prompt_rows >= self._limits.mixed_rows:
                self._lone_row_ms = ms / prompt_rows

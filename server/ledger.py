"""Whose each stream is, so that one API key is not shown another's prompt lengths and cache hits."""

from collections import Counter
from dataclasses import replace

from lanewise.core.messages.stats import Stats


class Ledger:
    """For the event loop's thread. `shared` says that the server has several keys."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._owners: dict[int, str] = {}  # of the open streams
        self._prompt_tokens: Counter[str] = Counter()
        self._cached_tokens: Counter[str] = Counter()

    def open(self, stream_id: int, owner: str) -> None:
        self._owners[stream_id] = owner

    def count(self, stream_id: int, prompt_tokens: int, cached_tokens: int) -> None:
        owner = self._owners[stream_id]
        self._prompt_tokens[owner] += prompt_tokens
        self._cached_tokens[owner] += cached_tokens

    def close(self, stream_id: int) -> None:
        del self._owners[stream_id]

    def visible(self, stats: Stats, owner: str) -> Stats:
        """The stats with the owner's streams and prompts alone. The server's load is for everyone to see."""
        if not self._shared:
            return stats
        lanes = tuple(lane for lane in stats.lanes if self._owners.get(lane.stream_id) == owner)
        totals = replace(
            stats.totals, prompt_tokens=self._prompt_tokens[owner], cached_tokens=self._cached_tokens[owner]
        )
        return replace(stats, lanes=lanes, totals=totals)

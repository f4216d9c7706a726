"""How the round loop is doing, in a form that can cross to another process."""

import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from lanewise.core.messages.summary import CostTable


@dataclass(frozen=True)
class Lane:
    """One stream. It holds sizes alone, never text."""

    stream_id: int
    prompt_tokens: int
    cached_tokens: int
    length: int  # tokens committed; the prompt is still being read while this is less than `prompt_tokens`
    drafted: int
    accepted: int


@dataclass
class Totals:
    """Counts since the start."""

    rounds: int = 0
    rows: int = 0
    prompt_tokens: int = 0  # of the streams that were admitted
    cached_tokens: int = 0  # of those
    reply_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    streams_started: int = 0
    waiting_seconds: float = 0.0  # that requests spent without a stream, at first or while paused
    pauses: int = 0
    evictions: int = 0  # of prefixes that a later one had not replaced


@dataclass(frozen=True)
class CacheUse:
    """How much the cache holds."""

    tokens: int = 0  # of `Summary.cache_tokens`, in streams and kept prefixes together
    prefixes: int = 0
    disk_bytes: int = 0
    host_bytes: int = 0  # of pages that have left the device


@dataclass(frozen=True)
class Stats:
    """A round loop's load at one moment, and its totals."""

    lanes: tuple[Lane, ...] = ()
    waiting: int = 0  # requests that have no stream yet
    totals: Totals = field(default_factory=Totals)
    cache: CacheUse = CacheUse()
    costs: CostTable | None = None  # as live rounds have corrected it
    loops: int = 1  # that these figures add up
    preparing: bool = False  # it is computing a prompt that is only expected
    at: float = field(default_factory=time.monotonic, compare=False)  # so that totals give rates


def combined(all_stats: Sequence[Stats]) -> Stats:
    """The stats of loops that run side by side. Their costs are alike, so one table stands for all."""
    return Stats(
        lanes=tuple(lane for stats in all_stats for lane in stats.lanes),
        waiting=sum(stats.waiting for stats in all_stats),
        totals=Totals(*map(sum, zip(*(astuple(stats.totals) for stats in all_stats), strict=True))),
        cache=CacheUse(*map(sum, zip(*(astuple(stats.cache) for stats in all_stats), strict=True))),
        costs=next((stats.costs for stats in all_stats if stats.costs), None),
        loops=sum(stats.loops for stats in all_stats),
    )

"""How the round loop is doing, in a form that can cross to another process."""

import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from lanewise.core.lanes.costs import CostTable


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
    """Since the start."""

    rounds: int = 0
    rows: int = 0
    prompt_tokens: int = 0  # of the streams that were admitted
    cached_tokens: int = 0  # of those
    reply_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class CacheUse:
    tokens: int = 0  # of `Summary.cache_tokens`, in streams and kept prefixes together
    prefixes: int = 0
    disk_bytes: int = 0


@dataclass(frozen=True)
class Pulse:
    lanes: tuple[Lane, ...] = ()
    waiting: int = 0  # requests that have no stream yet
    totals: Totals = field(default_factory=Totals)
    cache: CacheUse = CacheUse()
    costs: CostTable | None = None  # as live rounds have corrected it
    loops: int = 1  # that these figures add up
    at: float = field(default_factory=time.monotonic, compare=False)  # so that totals give rates


def combined(pulses: Sequence[Pulse]) -> Pulse:
    """Of loops that run side by side. Their costs are alike, so one table stands for all."""
    return Pulse(
        lanes=tuple(lane for pulse in pulses for lane in pulse.lanes),
        waiting=sum(pulse.waiting for pulse in pulses),
        totals=Totals(*map(sum, zip(*(astuple(pulse.totals) for pulse in pulses), strict=True))),
        cache=CacheUse(*map(sum, zip(*(astuple(pulse.cache) for pulse in pulses), strict=True))),
        costs=next((pulse.costs for pulse in pulses if pulse.costs), None),
        loops=sum(pulse.loops for pulse in pulses),
    )

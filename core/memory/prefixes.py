"""A kept prefix, and a prompt's match with one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.memory.pool import Allocation, SavedState, StatePool

MOST_PREFIXES = 256  # each request is compared with all

Tokens = NDArray[np.int64]  # an image's are negative, and stand for its pixels
Allocations = Mapping[StatePool, Allocation]  # one stream's: in the target's pool, then in its drafter's


def shared_length(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    return int(differs.argmax()) if differs.any() else size


def needs_snapshot(pools: Collection[StatePool]) -> bool:
    """Whether any state lies outside pages. Such state is kept, and resumed, only at the length that it has."""
    return any(pool.snapshot_bytes for pool in pools)


def close_allocations(allocations: Allocations) -> None:
    for pool, allocation in allocations.items():
        pool.close(allocation)


class Role(IntEnum):
    """What a prefix is to its conversation."""

    OUTDATED = 0  # a later state has been kept
    SPARE = 1  # it may save some tokens, but the next turn can do without
    LATEST = 2  # the next turn needs it


@dataclass(eq=False)
class Prefix:
    """The state after some tokens, in each pool that its stream had an allocation in."""

    namespace: bytes  # of the requests that may resume from it
    tokens: Tokens
    saved: dict[StatePool, SavedState]
    snapshots: Tensor | None  # a row of the cache's, which its saved allocations point into
    prompt_length: int  # of its tokens, those that the conversation's next turn is sure to start with
    role: Role = Role.OUTDATED
    returned: bool = False  # its conversation has had an earlier turn
    ends_prompt: bool = False  # it was kept at a prompt's last checkpoint
    loop_start: int = 0  # the length at which its tool loop began, and from which the next question may rewrite it
    worth: int = 0
    used: int = 0  # when, in requests
    uses: int = 0


@dataclass(frozen=True)
class Match:
    """The kept prefix that a prompt can start from, and how much of it."""

    prefix: Prefix | None = None
    length: int = 0
    parting: int = 0  # the most that it has in common with any prefix, whether that can be resumed or not

    def has_room(self, pools: Sequence[StatePool], tokens: int) -> bool:
        starts = self._starts(pools)
        return all(pool.has_room(tokens, starts.get(pool)) for pool in pools)

    def open(self, pools: Sequence[StatePool], tokens: int) -> Allocations:
        """Allocate state in each pool, starting from this match.

        All hold their shared pages before any takes a new one, which may cost the prefix its place.
        """
        starts = self._starts(pools)
        allocations = {pool: pool.open(tokens, starts.get(pool)) for pool in pools}
        tails = {pool: pool.tails_of(start) for pool, start in starts.items()}
        for pool, own in tails.items():
            pool.complete(allocations[pool], own)
        return allocations

    def _starts(self, pools: Sequence[StatePool]) -> dict[StatePool, SavedState]:
        return {pool: self.prefix.saved[pool].cut(self.length) for pool in pools if self.prefix}

"""Chooses the prefix that the cache gives up. The aim is that every live conversation keeps its latest state."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from lanewise.core.memory.prefixes import Prefix, Role, Tokens

_RETURNED = 4  # a conversation that has come back once is waited for so many times as long
_MOST_GHOSTS = 512
_MARK = 32  # tokens by which a ghost is known
_SLACK = 1.5  # conversations do not take their turns in strict order

_worth, _used = attrgetter("worth"), attrgetter("used")


class _Ghost(NamedTuple):
    """What is remembered of a conversation that lost its latest state."""

    namespace: bytes
    length: int
    mark: bytes
    used: int


class Eviction:
    """The least worthy prefix goes first. Time is counted in requests.

    A use makes a prefix worth its length more than the last one to go, so a long conversation outlasts many short
    requests, but not for ever. Two rules come before that one:

    - A conversation is live for `patience` requests. Its states go after all others, that after its reply first and
      its latest last.
    - When conversations come back to find their state gone, there are more than fit. To drop the oldest would then
      drop each just before its turn, so the newest goes, and the others keep theirs.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._now = self._floor = 0
        self._ghosts: deque[_Ghost] = deque(maxlen=_MOST_GHOSTS)
        self._misses: deque[tuple[int, int]] = deque(maxlen=2)  # the latest: when each came, and after how long

    def note_request(self, namespace: bytes, prompt: Tokens, resumed: int) -> None:
        self._now += 1
        found = [g for g in self._ghosts if g.namespace == namespace and _mark(prompt, g.length) == g.mark]
        for ghost in found:
            self._ghosts.remove(ghost)
        if missed := [ghost.used for ghost in found if ghost.length > resumed]:
            self._misses.append((self._now, self._now - max(missed)))

    def value(self, prefix: Prefix, tokens: int) -> None:
        """Count a prefix as used now, by a conversation of so many tokens."""
        prefix.worth, prefix.used = max(prefix.worth, self._floor + tokens), self._now

    def choose(self, prefixes: Sequence[Prefix]) -> Prefix:
        if outdated := [prefix for prefix in prefixes if prefix.role is Role.OUTDATED]:
            return min(outdated, key=_used)
        if stale := [prefix for prefix in prefixes if not self._is_recent(prefix)]:
            return min(stale, key=lambda prefix: (prefix.worth, prefix.role))
        if spares := [prefix for prefix in prefixes if prefix.role is Role.SPARE]:
            return min(spares, key=_need)
        crowded = self._crowded_turn()
        overdue = [prefix for prefix in prefixes if self._now - prefix.used > crowded]
        return min(overdue, key=_worth) if overdue else max(prefixes, key=_used)

    def is_live(self, prefix: Prefix) -> bool:
        """Whether this is the latest state of a conversation that may well go on."""
        return prefix.role is Role.LATEST and self._is_recent(prefix)

    def note_loss(self, prefix: Prefix, prefixes: Sequence[Prefix]) -> None:
        """One of these prefixes is dropped or cut short."""
        if prefix.role is Role.OUTDATED:
            return
        self._floor = max(self._floor, min(other.worth for other in prefixes if other.role is not Role.OUTDATED))
        if prefix.role is Role.LATEST and prefix.prompt_length <= len(prefix.tokens):
            ghost = _Ghost(
                prefix.namespace, prefix.prompt_length, _mark(prefix.tokens, prefix.prompt_length), prefix.used
            )
            self._ghosts.append(ghost)

    def _is_recent(self, prefix: Prefix) -> bool:
        patience = max(self._patience * (_RETURNED if prefix.returned else 1), self._crowded_turn())
        return self._now - prefix.used <= patience

    def _crowded_turn(self) -> float:
        """The requests between two turns of a conversation, if two have lately come back in vain. Otherwise -1."""
        gaps = [gap for at, gap in self._misses if self._now - at <= 2 * gap]
        return _SLACK * min(gaps) if len(gaps) == 2 else -1


def _need(spare: Prefix) -> tuple[int, int]:
    """Least for the end of a reply, and most for text that conversations share.

    Between them come the starts of tool loops. The newest of those goes first, since the oldest is needed soonest.
    """
    if spare.ends_prompt:
        return 1, -spare.used
    return 2 * (len(spare.tokens) <= spare.prompt_length and spare.uses > 0), spare.worth


def _mark(tokens: Tokens, length: int) -> bytes:
    return tokens[max(length - _MARK, 0) : length].tobytes()

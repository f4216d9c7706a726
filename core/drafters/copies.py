"""Drafts copied from the stream's own context: what followed its last few tokens the last time they came up."""

from collections.abc import Mapping

from torch import Tensor

from lanewise.core.drafters.acceptance import Acceptance
from lanewise.core.lanes.drafts import Drafter, Node, Prices, chain
from lanewise.core.lanes.stream import Stream
from lanewise.core.memory.pool import AcceptedPath

_KEY = 4  # tokens that must match
_LONG = 12  # a match this long is trusted apart from shorter ones


class CopyDrafter(Drafter):
    """Drafts by copying what followed the last tokens earlier in the stream."""

    name = "copies"

    def __init__(self) -> None:
        self._copiers: dict[Stream, _Copier] = {}

    def open(self, stream: Stream) -> None:
        self._copiers[stream] = _Copier(stream.tokens)

    def close(self, stream: Stream) -> None:
        del self._copiers[stream]

    def absorb(self, paths: Mapping[Stream, AcceptedPath], taps: Mapping[int, Tensor]) -> None:
        for stream in paths:
            self._copiers[stream].absorb(stream.allocation.length)

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        return {stream: self._copiers[stream].propose(depth) for stream, depth in depths.items()}


class _Copier:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the stream's own list, which grows
        self._followers: dict[tuple[int, ...], int] = {}  # where the token after each key last stood
        self._indexed = _KEY - 1
        self._distance = 0  # back to the source of the last copy
        self._short, self._long = Acceptance(0.45), Acceptance(0.9)
        self._guess: tuple[Acceptance, int, list[int]] | None = None

    def absorb(self, length: int) -> None:
        tokens = self._tokens
        for end in range(self._indexed + 1, length + 1):
            self._followers[tuple(tokens[end - _KEY : end])] = self._indexed = end
        if self._guess:
            acceptance, start, guessed = self._guess
            acceptance.learn(guessed, tokens[start:])
            self._guess = None

    def propose(self, depth: int) -> list[Node]:
        tokens = self._tokens
        latest = len(tokens) - self._followers.get(tuple(tokens[-_KEY:]), len(tokens))
        if not latest:
            return []
        distance = max(self._distance, latest, key=self._match)  # a copy under way wins a tie
        if (match := self._match(distance)) < _KEY:
            return []
        self._distance = distance
        guessed = [tokens[len(tokens) - distance + index % distance] for index in range(depth)]
        acceptance = self._long if match >= _LONG else self._short
        self._guess = acceptance, len(tokens), guessed
        return chain(guessed, acceptance.rate)

    def _match(self, distance: int) -> int:
        """How many of the last tokens repeat those that stand this far back."""
        tokens = self._tokens
        most = min(2 * _LONG, len(tokens) - distance) if distance else 0
        return next((back for back in range(most) if tokens[-1 - back] != tokens[-1 - back - distance]), most)

"""Which replica a request goes to."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from lanewise.core.messages.request import Request

R = TypeVar("R")
Key = tuple[int, bytes]  # a prefix's length and hash

_REMEMBERED = 2048  # turns; far more than the replicas' caches hold


class Router(Generic[R]):
    """A conversation goes back to where its last turn ran, and a new one to the replica with most room.

    A request continues an earlier one only if it starts with all of that one's messages. The longest shared prefix
    would not do: every conversation of an agent shares its system text, and one replica would get them all.
    """

    def __init__(self, remembered: int = _REMEMBERED) -> None:
        self._remembered = remembered
        self._homes: OrderedDict[Key, R] = OrderedDict()

    def choose(self, request: Request, free: Mapping[R, int]) -> R:
        """`free` is the streams that each replica could still start; below 0, that many requests wait there."""
        known = self._keys(request, sorted({length for length, _ in self._homes})) if request.cache else ()
        homes = [self._homes[key] for key in known if key in self._homes]
        turns = Counter(self._homes.values())  # agents rest between turns, so equal room says little
        chosen = max(free, key=lambda replica: (free[replica], -turns[replica]))
        if homes and homes[-1] in free and (request.expected or free[homes[-1]] > 0 or free[chosen] <= 0):
            chosen = homes[-1]
        if request.cache:
            self._remember(request, chosen)
        return chosen

    def forget(self, replica: R) -> None:
        """Its cache is gone."""
        self._homes = OrderedDict((key, home) for key, home in self._homes.items() if home != replica)

    def _remember(self, request: Request, replica: R) -> None:
        """Note where a turn ran: up to a chat's reply, or to the last token of other text, which may yet merge."""
        length = request.checkpoints[-1] if request.checkpoints else len(request.prompt) - 1
        for key in self._keys(request, [length] if length else []):
            self._homes[key] = replica
            self._homes.move_to_end(key)
        while len(self._homes) > self._remembered:
            self._homes.popitem(last=False)

    @staticmethod
    def _keys(request: Request, lengths: Sequence[int]) -> Iterator[Key]:
        """In one pass over the prompt, for those of these rising lengths that it has. Namespaces share none."""
        tokens, digest, start = request.keyed(request.prompt), hashlib.blake2b(digest_size=16, key=request.namespace), 0
        for length in lengths:
            if length > len(tokens):
                return
            digest.update(tokens[start:length].tobytes())
            start = length
            yield length, digest.digest()

"""Fills the prefix cache for requests that are expected, while a loop has nothing else to do."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from torch import Tensor

from lanewise.core.messages.protocol import Loop
from lanewise.core.messages.request import Finish, Request, Update
from lanewise.core.messages.stats import Stats

_MOST_WAITING = 32  # beyond these, the oldest is given up


class IdleWork:
    """A loop that holds `expected` requests back from the loop within it, until that is idle.

    They are answered at once. One that has started gives way to any request, and goes on later from the cache.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self.summary, self.tokenizer = loop, loop.summary, loop.tokenizer
        self._waiting: list[Request] = []  # the last is the next, or the one that runs
        self._running: int | None = None
        self._ids = count(-1, -1)  # that no client uses
        self._answers: list[Update] = []

    @property
    def busy(self) -> bool:
        return bool(self._answers or self._waiting) or self._loop.busy

    def submit(self, stream_id: int, request: Request) -> None:
        self._give_way()
        self._waiting = [expected for expected in self._waiting if not _overtakes(request, expected)]
        if request.expected:
            self._waiting = [*self._waiting, request][-_MOST_WAITING:]
            self._answers.append(Update(stream_id, finish=Finish("length", 0, 0, 0)))
        else:
            self._loop.submit(stream_id, request)

    def cancel(self, stream_id: int) -> None:
        self._loop.cancel(stream_id)

    def advance(self) -> list[Update]:
        if self._waiting and not self._loop.busy:
            self._running = next(self._ids)
            self._loop.submit(self._running, self._waiting[-1])
        updates, self._answers = self._answers + self._loop.advance(), []
        if any(update.stream_id == self._running and (update.finish or update.error) for update in updates):
            self._running = None
            self._waiting.pop()
        return [update for update in updates if update.stream_id >= 0]

    def update_weights(self, tensors: Mapping[str, Tensor]) -> list[Update]:
        return self._loop.update_weights(tensors)

    def stats(self) -> Stats:
        stats = self._loop.stats()
        lanes = tuple(lane for lane in stats.lanes if lane.stream_id >= 0)
        return replace(stats, lanes=lanes, preparing=bool(self._waiting))

    def close(self) -> None:
        self._loop.close()

    def _give_way(self) -> None:
        if self._running is not None:
            self._loop.cancel(self._running)
            self._running = None


def _overtakes(request: Request, expected: Request) -> bool:
    """Whether this is the request that was expected. It then computes what is left itself."""
    return request.namespace == expected.namespace and request.prompt[: len(expected.prompt)] == expected.prompt

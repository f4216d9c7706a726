"""From another thread to the event loop, with one wake-up for all of a round's updates."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


class _Relay:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._woken = False

    def post(self, callback: Callable[[T], object], item: T) -> None:
        self._calls.append((callback, item))
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._woken = False  # first, so that a call which this run misses wakes the loop again
        for _ in range(len(self._calls)):
            callback, item = self._calls.popleft()
            callback(item)


_relay_of = lru_cache(maxsize=1)(_Relay)


def relayed(callback: Callable[[T], object]) -> Callable[[T], None]:
    """A function that any thread may call, to have the running event loop make the same call to `callback`."""
    relay = _relay_of(asyncio.get_running_loop())
    return lambda item: relay.post(callback, item)

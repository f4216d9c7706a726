"""Notices a rank that has died or hangs, on a thread of its own, since the rounds may be waiting for that rank."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NoReturn

from lanewise.core.ranks.board import TICK_S, Board, dist
from lanewise.core.ranks.processes import Followers

END, FAILURE = "end", "failure"  # on the board: why the leader has stopped, if not by choice; a follower's error

_PATIENCE_S = 6.0
_LOADING_PATIENCE_S = 120.0  # a compiler or a driver may hold Python's lock for seconds


@dataclass
class Progress:
    """How far a rank's main thread has come."""

    steps: int = 0  # the exchanges that it has entered; a recorded round counts as one
    loading: bool = True  # weights or kernels, in which one rank may be far behind another


@dataclass(eq=False)
class Heartbeat:
    """What the leader has seen of a follower. Time is counted in its own waits, so a suspension does not count."""

    number: int
    beat: int = 0
    steps: int = 0
    silent_s: float = 0.0
    behind_s: float = 0.0

    def hear(self, beat: int, steps: int, furthest: int, loading: bool) -> str | None:
        """Called at every tick, with the steps of the rank that is furthest. Returns the cause if this one hangs."""
        self.silent_s = (self.silent_s + TICK_S) * (beat == self.beat)
        self.behind_s = (self.behind_s + TICK_S) * (self.steps == steps < furthest and not loading)
        self.beat, self.steps, patience_s = beat, steps, _LOADING_PATIENCE_S if loading else _PATIENCE_S
        if self.silent_s > patience_s:
            return f"rank {self.number} has not been heard from for {patience_s:g} s"
        if self.behind_s > patience_s + 2 * TICK_S:  # so that silence is named first
            return f"rank {self.number} has kept the others waiting for {patience_s:g} s"
        return None


class Watch:
    """The leader's watch over the followers. At the first failure it kills them, and has `abort` free the leader."""

    def __init__(self, board: Board, ranks: int, followers: Followers, linger: bool) -> None:
        """It can `linger` at its end, for ranks on other machines to learn the cause."""
        self.progress, self.ended = Progress(), threading.Event()
        self.failure: str | None = None
        self.abort: Callable[[], object] = lambda: None
        self._board, self._followers, self._linger = board, followers, linger
        self._heartbeats = [Heartbeat(number) for number in range(1, ranks)]
        self._thread = threading.Thread(target=self._run, name="lanewise ranks", daemon=True)
        self._thread.start()

    def end(self, failure: str | None = None) -> None:
        """Stop all ranks, and wait until this machine's followers have gone. Only the first `failure` is kept."""
        if not self.ended.is_set():
            self.failure = failure
            self.ended.set()
        if threading.current_thread() is not self._thread:  # a finaliser can run anywhere
            self._thread.join()

    def _run(self) -> None:
        while not self.ended.wait(TICK_S):
            if failure := self._board.read(FAILURE) or self._followers.death() or self._hang():
                self.end(self._board.read(FAILURE) or failure)  # a follower that fails says why, and then dies
        self._board.post(END, self.failure or "")
        self._followers.kill()
        self.abort()
        time.sleep(3 * TICK_S * self._linger)
        del self._board  # which closes the port

    def _hang(self) -> str | None:
        beats = {each: beat for each in self._heartbeats if (beat := self._board.read(f"beat/{each.number}"))}
        furthest = max([self.progress.steps, *(steps for _, steps in beats.values())])
        causes = [each.hear(beat, steps, furthest, self.progress.loading) for each, (beat, steps) in beats.items()]
        return next(filter(None, causes), None)


def beat(board: Board, number: int, progress: Progress) -> NoReturn:
    """A follower's watch. It ends the whole process, whose main thread may be stuck, once the leader has stopped."""
    with suppress(dist.DistError):
        for tick in count(1):
            board.post(f"beat/{number}", [tick, progress.steps])
            if board.read(END) is not None:
                break
            time.sleep(TICK_S)
    os._exit(0)

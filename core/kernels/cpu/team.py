"""Runs lists of launches on several threads, with no Python between one launch and the next.

The calling thread leads: it posts a launch on a board, and every thread takes tasks until none is left. A launch
waits for its tasks and never for a thread, so one that is asleep or has lost its core between tasks delays nothing.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from lanewise.core.kernels.cpu.arrays import Array
from lanewise.core.kernels.cpu.atomics import acquire, call, count_down, pause, release, yield_address
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Call, Kernel

# Places on the board. Those that change at different times lie on different cache lines.
_UNTAKEN, _ENTRY, _WORDS, _TASKS = range(4)
_UNFINISHED, _RUNNING, _BOARD_WORDS = 16, 32, 48

_SPINS = 2_000  # looks at the board before a waiting thread starts to offer its core to others
_PATIENCE = 6_000  # looks before an idle thread sleeps: enough for the gap between two rounds


class Launch(NamedTuple):
    call: Call
    tasks: int


@inline
def _take_task(board: Array) -> bool:
    if acquire(board, _UNTAKEN) <= 0:
        return False
    untaken = count_down(board, _UNTAKEN)
    if untaken <= 0:
        return False
    call(board[_ENTRY], board[_WORDS], board[_TASKS] - untaken)  # these stay put until this task has finished
    count_down(board, _UNFINISHED)
    return True


@inline
def _wait(looks: int, give_way: int) -> None:
    if looks < _SPINS:
        pause()
    else:
        call(give_way)


@Kernel
def _lead(_: int, board: Array, launches: Array, give_way: int) -> None:
    release(board, _RUNNING, 1)
    for index in range(len(launches)):
        entry, words, tasks = launches[index, 0], launches[index, 1], launches[index, 2]
        if tasks == 1:
            call(entry, words, 0)
            continue
        board[_ENTRY], board[_WORDS], board[_TASKS], board[_UNFINISHED] = entry, words, tasks, tasks
        release(board, _UNTAKEN, tasks)
        looks = 0
        while acquire(board, _UNFINISHED):
            if not _take_task(board):
                _wait(looks, give_way)
                looks += 1
    release(board, _RUNNING, 0)


@Kernel
def _follow(_: int, board: Array, give_way: int) -> None:
    looks = 0
    while looks < _PATIENCE or acquire(board, _RUNNING):
        if _take_task(board):
            looks = 0
        else:
            _wait(looks, give_way)
            looks += 1


class Team:
    """Callers on different threads take turns."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = torch.zeros(_BOARD_WORDS, dtype=torch.int64)
        self._give_way = yield_address()
        self._turn = threading.Lock()
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        follow = _follow(self._board, self._give_way)
        for alarm in self._alarms:
            threading.Thread(target=_serve, args=(alarm, follow), name="lanewise-cpu", daemon=True).start()

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A call that runs the launches in order, as often as it is called."""
        table = [(call.entry, call.words_address, tasks) for call, tasks in launches]
        lead = _lead(self._board, torch.tensor(table, dtype=torch.int64).view(-1, 3), self._give_way)
        return partial(self._run, lead, tuple(launches))

    def _run(self, lead: Call, launches: Sequence[Launch]) -> None:
        with self._turn:
            if any(launch.tasks > 1 for launch in launches):
                for alarm in self._alarms:
                    alarm.set()
            lead.run()


def _serve(alarm: threading.Event, follow: Call) -> None:
    while alarm.wait():
        alarm.clear()
        follow.run()


@cache
def shared_team(threads: int) -> Team:
    """Engines in one process share their threads rather than fight for the cores."""
    return Team(threads)

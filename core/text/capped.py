"""Runs a function in a worker process under caps on time and memory, for work whose cost a request decides.

Workers are plain interpreters that import the function's module and nothing else of the program. They are started on
demand and used again. One ends when its parent does, or if it is busy then, at its cap.
"""

import atexit
import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

import psutil

SECONDS = 4.0  # of processor time, so that a busy machine refuses nothing that an idle one takes
MEMORY = 1 << 30  # bytes of address space
STACK = 1 << 20  # bytes: half of the least that a thread gets by default, so what fits here fits there

_QUICK_SECONDS = 0.5
_PATIENCE = 15  # seconds on the clock for each of processor time
_KEPT_BYTES = 1 << 27  # a worker that has grown past this is not used again

_Result = TypeVar("_Result")

# A call is first tried briefly, and only then given all its time. So slow calls queue behind each other alone.
_quick, _slow = threading.Semaphore(4), threading.Semaphore(2)
_idle: SimpleQueue["_Worker"] = SimpleQueue()


class Overrun(Exception):
    """A call broke a cap. The message says which, as in "it takes more than 4 seconds"."""


def run_capped(function: Callable[..., _Result], *arguments: object, seconds: float = SECONDS) -> _Result:
    """What a module's function returns or raises. It may run twice, and all that goes in and out is pickled."""
    if seconds > _QUICK_SECONDS:
        with _quick, contextlib.suppress(TimeoutError):
            return cast(_Result, _worker().call(function, arguments, _QUICK_SECONDS))
    try:
        with _slow:
            return cast(_Result, _worker().call(function, arguments, seconds))
    except TimeoutError:
        raise Overrun(f"it takes more than {seconds:g} seconds") from None


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as capped; capped.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # out of reach of a terminal's Ctrl-C
        )

    def call(self, function: Callable[..., Any], arguments: tuple[object, ...], seconds: float) -> Any:
        orders, answers, reusable = self.process.stdin, self.process.stdout, False
        assert orders
        assert answers
        try:
            orders.write(pickle.dumps((function, arguments, seconds)))
            orders.flush()
            result, error = pickle.load(answers)
            reusable = psutil.Process(self.process.pid).memory_info().rss < _KEPT_BYTES
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _death(self.process.wait()) from None
        finally:
            if reusable:
                _idle.put(self)
            else:
                self.end()
        if error:
            raise error
        return result

    def end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


def _worker() -> _Worker:
    with contextlib.suppress(Empty):
        while (worker := _idle.get_nowait()).process.poll() is not None:
            worker.end()
        return worker
    return _Worker()


@atexit.register
def _end_idle_workers() -> None:
    while not _idle.empty():
        _idle.get().end()


def _death(status: int) -> Exception:
    if status in (-signal.SIGPROF, -signal.SIGALRM):
        return TimeoutError()
    if status == -signal.SIGSEGV:
        return Overrun("it is nested too deeply")
    if status == -signal.SIGABRT:  # how native code meets a failed allocation
        return Overrun(f"it needs more than {MEMORY >> 20:,} MiB of memory")
    return Overrun(f"the process that worked on it ended with status {status}")


def serve() -> None:
    """A worker's whole life."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    threading.stack_size(STACK)
    threading.Thread(target=_answer_calls).start()


def _answer_calls() -> None:
    with contextlib.suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as answers:
        for stream in (1, 2):  # native code prints as it dies, and may quote the request
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        while True:
            function, arguments, seconds = pickle.load(sys.stdin.buffer)
            _set_timers(seconds)
            answer = pickle.dumps(_outcome(function, arguments))
            _set_timers(0)
            answers.write(answer)
            answers.flush()


def _set_timers(seconds: float) -> None:
    """Their signals have no handlers, so they end the process even while native code holds the interpreter."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * _PATIENCE)


def _outcome(function: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except MemoryError:
        return None, _death(-signal.SIGABRT)
    except RecursionError:
        return None, _death(-signal.SIGSEGV)
    except Exception as error:
        return None, error

"""The round loop in a process of its own, where no busy Python thread can stretch a round."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import c_double
from multiprocessing.connection import Connection
from queue import SimpleQueue

from lanewise.core.client.watchdog import Watchdog
from lanewise.core.client.worker import run_worker
from lanewise.core.errors import GenerationError, exit_cause
from lanewise.core.messages.protocol import Command, Notice
from lanewise.core.messages.stats import Stats
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options

GRACE_SECONDS = 3.0  # for a loop that was told to end to finish its round
_WATCH_SECONDS = 1.0
_STILL_SECONDS = 6.0  # without a pulse, after which a rank counts as hung


class LoopProcess:
    """A child process that runs a round loop.

    Send it options, and then commands. `receive` is called on another thread, last with an error for its death.
    `assemble` is a name, "module:function", so that only the child imports it. A loop that stays frozen is killed.
    """

    def __init__(self, assemble: str, receive: Callable[[Notice], object]) -> None:
        self._receive = receive
        self._watchdog: Watchdog | None = None  # once the model is loaded
        spawn = multiprocessing.get_context("spawn")
        child_commands, commands = spawn.Pipe(duplex=False)
        notices, child_notices = spawn.Pipe(duplex=False)
        self._pulse, self._leads = spawn.RawValue(c_double), False  # its seconds without one; whether it has followers
        arguments = assemble, child_commands, child_notices, self._pulse
        self._child = spawn.Process(target=_child_main, args=arguments, daemon=True)
        with _deaf_to_interrupts():
            self._child.start()
        atexit.register(self._child.kill)  # multiprocessing would send it a SIGTERM, and wait for ever
        child_commands.close()  # each side now learns of the other's death as the end of a pipe
        child_notices.close()

        self._outbox: SimpleQueue[Options | Command] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(notices,), name="lanewise notices", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, args=(commands,), name="lanewise commands", daemon=True).start()

    @property
    def frozen(self) -> str | None:
        """The cause, while the loop has been silent for longer than a round takes."""
        return self._watchdog.frozen if self._watchdog else None

    def send(self, command: Options | Command) -> None:
        self._outbox.put(command)

    def join(self) -> None:
        """Wait for a loop that has been told to end."""
        self._reader.join(GRACE_SECONDS)
        if self._reader.is_alive():
            self._child.kill()
            self._reader.join()

    def _write(self, commands: Connection) -> None:
        """Send commands on a thread of their own: a long prompt fills the pipe, and no caller should wait for that."""
        with commands, contextlib.suppress(OSError):
            while (command := self._outbox.get()) is not None:
                commands.send(command)

    def _read(self, notices: Connection) -> None:
        with notices, contextlib.suppress(EOFError, OSError):
            while True:
                if notices.poll(_WATCH_SECONDS):
                    self._hear(notices.recv())
                elif self._watchdog:
                    self._watchdog.waited(_WATCH_SECONDS)
                    self._pulse.value += _WATCH_SECONDS
                    if cause := self._hang():
                        self._receive(GenerationError(f"{cause}, and was stopped"))
                        self._child.kill()
                        break
        self._child.join()
        cause = exit_cause(self._child.exitcode or 0)
        self._receive(GenerationError(f"the engine's process died: {cause}"))

    def _hang(self) -> str | None:
        """A loop that leads other ranks gets no more patience than it has with them."""
        if self._leads and self._pulse.value > _STILL_SECONDS:
            return f"rank 0 has not been heard from for {_STILL_SECONDS:g} s"
        return self.frozen if self._watchdog and self._watchdog.hopeless else None

    def _hear(self, notice: Notice) -> None:
        if isinstance(notice, Summary):
            self._watchdog, self._leads = Watchdog(notice.longest_round_s), notice.ranks > 1
        elif self._watchdog:
            idle = isinstance(notice, Stats) and not (notice.lanes or notice.waiting or notice.preparing)
            self._watchdog.heard(idle)
        self._receive(notice)


@contextlib.contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """Ignore Ctrl-C while a child is started.

    A terminal's Ctrl-C reaches both processes, and the parent decides. The child inherits this from its birth.
    """
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _child_main(assemble: str, commands: Connection, notices: Connection, pulse: c_double) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers send it to both processes, and the parent drains
    first: SimpleQueue[Options | None] = SimpleQueue()
    later: SimpleQueue[Command] = SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            first.put(commands.recv())
            while True:
                later.put(commands.recv())
        first.put(None)
        later.put(None)
        time.sleep(GRACE_SECONDS)
        os._exit(1)  # the parent is gone, and loading or a round has not let go

    def beat() -> None:
        while True:
            pulse.value = 0
            time.sleep(_WATCH_SECONDS)

    def notify(notice: Notice) -> None:
        if isinstance(notice, Summary):
            gc.collect()
            gc.freeze()  # a full collection would walk all that torch imported, in the midst of a round
            if notice.ranks > 1:
                threading.Thread(target=beat, name="lanewise pulse", daemon=True).start()
        with contextlib.suppress(OSError):
            notices.send(notice)

    threading.Thread(target=listen, name="lanewise commands", daemon=True).start()
    function = pkgutil.resolve_name(assemble)
    if options := first.get():
        run_worker(function, options, later, notify)

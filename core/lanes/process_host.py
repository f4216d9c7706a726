"""The round loop in a process of its own, where no busy Python thread can stretch a round."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from multiprocessing.connection import Connection
from queue import SimpleQueue

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.host import Host, Notice, Order, Report, run_loop
from lanewise.core.options import Options

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3.0  # for a loop that was told to end to finish its round


class ProcessHost(Host):
    """Made on the main thread. `assemble` is a name, "module:function", so that only the child imports it."""

    def __init__(self, assemble: str, options: Options, report: Report = lambda line: None) -> None:
        super().__init__(report)
        spawn = multiprocessing.get_context("spawn")
        child_orders, orders = spawn.Pipe(duplex=False)
        notices, child_notices = spawn.Pipe(duplex=False)
        self._child = spawn.Process(target=_child_main, args=(assemble, child_orders, child_notices), daemon=True)
        # A terminal's Ctrl-C reaches both processes, and the parent decides. The child inherits this from its birth.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self._child.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        atexit.register(self._child.kill)  # multiprocessing would send it a SIGTERM, and wait for ever
        child_orders.close()  # each side now learns of the other's death as the end of a pipe
        child_notices.close()

        self._outbox: SimpleQueue[Options | Order] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(notices,), name="lanewise notices", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, args=(orders,), name="lanewise orders", daemon=True).start()
        try:
            self._load(options)
        except BaseException:
            self.close()
            raise

    def _load(self, options: Options) -> None:
        from lanewise.core.family import tokenizer_of  # imports torch, while the child does too
        from lanewise.core.weights.source import open_checkpoint

        # The child gets its options only now, so it finds a hub model in the cache.
        checkpoint = None if options.target is None else open_checkpoint(options.target)
        self._outbox.put(options)
        self.tokenizer = None if checkpoint is None else tokenizer_of(checkpoint)
        self.summary = self._loaded.result()

    def _send(self, order: Order) -> None:
        self._outbox.put(order)

    def _join(self) -> None:
        self._reader.join(GRACE_SECONDS)
        if self._reader.is_alive():
            self._child.kill()
            self._reader.join()

    def _write(self, orders: Connection) -> None:
        """A long prompt fills the pipe, and no caller should wait for that."""
        with orders, contextlib.suppress(OSError):
            while (order := self._outbox.get()) is not None:
                orders.send(order)

    def _read(self, notices: Connection) -> None:
        with notices, contextlib.suppress(EOFError, OSError):
            while True:
                self._receive(notices.recv())
        self._child.join()
        code = self._child.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        error = GenerationError(f"the engine's process died: {cause}")
        if self._loaded.done() and not self.failure:
            logger.error("%s", error)
        self._fail(error)


def _child_main(assemble: str, orders: Connection, notices: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers send it to both processes, and the parent drains
    first: SimpleQueue[Options | None] = SimpleQueue()
    later: SimpleQueue[Order] = SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            first.put(orders.recv())
            while True:
                later.put(orders.recv())
        first.put(None)
        later.put(None)
        time.sleep(GRACE_SECONDS)
        os._exit(1)  # the parent is gone, and loading or a round has not let go

    def notify(notice: Notice) -> None:
        with contextlib.suppress(OSError):
            notices.send(notice)

    threading.Thread(target=listen, name="lanewise orders", daemon=True).start()
    function = pkgutil.resolve_name(assemble)
    if options := first.get():
        run_loop(function, options, later, notify)

"""The round loop on a thread of this process."""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Generator
from queue import SimpleQueue
from typing import TYPE_CHECKING

import torch

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.host import Assemble, Host, Order, Report, run_loop
from lanewise.core.lanes.request import Request, Update
from lanewise.core.options import Options

if TYPE_CHECKING:
    from lanewise.core.lanes.loop import Lanes


class ThreadHost(Host):
    """Loading and every round happen on one thread, as CUDA graphs and Numba's thread pool want."""

    def __init__(self, assemble: Assemble, options: Options, report: Report = lambda line: None) -> None:
        super().__init__(options, report)
        self._orders: SimpleQueue[Order] = SimpleQueue()

        def assemble_and_share(options: Options, report: Report) -> Lanes:
            lanes = assemble(options, report)
            self.tokenizer = lanes.tokenizer
            return lanes

        arguments = (assemble_and_share, options, self._orders, self._receive)
        self._thread = threading.Thread(target=run_loop, args=arguments, name="lanewise rounds", daemon=True)
        try:
            self._thread.start()
            self.summary = self._loaded.result()
        except BaseException:
            self._abandon()
            raise

    def updates(self, request: Request) -> Generator[Update, None, None]:
        """A stream's updates as they come. Closing the generator, or an interrupt while it waits, cancels it."""
        inbox: SimpleQueue[Update] = SimpleQueue()
        stream_id = self.submit(request, inbox.put)
        try:
            while not (update := inbox.get()).error:
                yield update
                if update.finish:
                    return
            raise GenerationError(update.error)
        finally:
            self.cancel(stream_id)

    def _abandon(self) -> None:
        """Loading ends as soon as its thread runs Python again. Only the exit waits for that, or torch would abort."""
        self._send(None)
        if self.failure is None and (ident := self._thread.ident):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SystemExit))
            atexit.register(self._thread.join)

    def _send(self, order: Order) -> None:
        self._orders.put(order)

    def _join(self) -> None:
        if threading.current_thread() is not self._thread:  # a finaliser can run anywhere
            self._thread.join()
            torch.cuda.empty_cache()  # so that other processes can have the memory too

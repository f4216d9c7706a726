"""A client whose round loop runs on a thread of this process."""

import atexit
import threading
from collections.abc import Generator
from queue import SimpleQueue

import torch

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.client.worker import run_worker
from lanewise.core.errors import GenerationError, abandoned
from lanewise.core.messages.protocol import Assemble, Command, Loop, Report
from lanewise.core.messages.request import Request, Update
from lanewise.core.options import Options


class ThreadClient(EngineClient):
    """Runs a round loop on a thread of its own, which also loads it: torch keeps a device for each thread."""

    def __init__(self, assemble: Assemble, options: Options, report: Report = lambda line: None) -> None:
        super().__init__(options, report)
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._abandoned = threading.Event()

        def assemble_and_share(options: Options, report: Report) -> Loop:
            abandoned.set(self._abandoned)
            loop = assemble(options, report)
            self.tokenizer = loop.tokenizer
            return loop

        arguments = (assemble_and_share, options, self._commands, self._receive)
        self._thread = threading.Thread(target=run_worker, args=arguments, name="lanewise rounds", daemon=True)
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
        """Have the loading stop at its next step. Only the exit waits for that, or torch would abort."""
        self._abandoned.set()
        self._send(None)
        if self._thread.is_alive():
            atexit.register(self._thread.join)

    def _send(self, command: Command) -> None:
        self._commands.put(command)

    def _join(self) -> None:
        if threading.current_thread() is not self._thread:  # a finaliser can run anywhere
            self._thread.join()
            torch.cuda.empty_cache()  # so that other processes can have the memory too

"""A client whose round loop runs on a thread of this process."""

import asyncio
import atexit
import contextlib
import threading
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from itertools import islice
from queue import SimpleQueue

import torch

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.client.worker import run_worker
from lanewise.core.errors import GenerationError, RequestError, abandoned
from lanewise.core.messages.protocol import Assemble, Command, Loop, Report, UpdateWeights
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

    async def async_updates(self, request: Request) -> AsyncGenerator[Update, None]:
        """The same for the running event loop."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Update]()

        def hear(update: Update) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has been closed
                loop.call_soon_threadsafe(inbox.put_nowait, update)

        stream_id = self.submit(request, hear)
        try:
            while not (update := await inbox.get()).error:
                yield update
                if update.finish:
                    return
            raise GenerationError(update.error)
        finally:
            self.cancel(stream_id)

    def finish_all(self, requests: Sequence[Request]) -> Generator[tuple[int, list[Update]], None, None]:
        """Each request's index and updates, as it ends. Closing the generator, or one that fails, cancels the rest.

        Twice as many are submitted as the loop has streams: it never lacks one, and other callers wait for few.
        """
        inbox, waiting = SimpleQueue[Update](), enumerate(requests)
        running: dict[int, tuple[int, list[Update]]] = {}
        try:
            while True:
                for index, request in islice(waiting, 2 * self.summary.parallel - len(running)):
                    running[self.submit(request, inbox.put)] = index, []
                if not running:
                    return
                if (update := inbox.get()).error:
                    raise GenerationError(update.error)
                running[update.stream_id][1].append(update)
                if update.finish:
                    yield running.pop(update.stream_id)
        finally:
            for stream_id in running:
                self.cancel(stream_id)

    def update_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Have the loop take new weights after its round, and wait for that."""
        inbox = SimpleQueue[Update]()
        self._send(UpdateWeights(self._listen(inbox.put), tensors))
        if error := inbox.get().error:
            raise GenerationError(error) if self.failure else RequestError("named_tensors", error)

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

"""The server's end of one replica: it keeps a round loop running there, and notices when that is lost."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NoReturn, Protocol

from lanewise.cluster.replica import Bulletin, Card
from lanewise.core.errors import GenerationError, LanewiseError
from lanewise.core.messages.protocol import Command, Notice
from lanewise.core.options import Options


class Link(Protocol):
    """A `Replica`, wherever it is. Any exception means that it cannot be reached."""

    def run(self, lease: str, options: Options) -> AsyncGenerator[Bulletin, None]: ...

    async def take(self, lease: str, commands: Sequence[Command]) -> None: ...


@dataclass(frozen=True)
class Patience:
    silence_s: float = 15.0  # from a replica that was serving, before it counts as lost
    first_retry_s: float = 1.0  # doubled after each start that fails
    last_retry_s: float = 60.0


class Member:
    """For one event loop. `hear` gets all that the replica says, and an error at the end of each of its runs."""

    def __init__(self, name: str, link: Link, options: Options, patience: Patience) -> None:
        self.name = name
        self.serving = False  # set by the listener once it accepts a run
        self._link, self._options, self._patience = link, options, patience
        self._commands = asyncio.Queue[Command]()

    def send(self, command: Command) -> None:
        self._commands.put_nowait(command)

    async def attend(self, hear: Callable[["Member", Notice | Card], None]) -> NoReturn:
        pause_s = self._patience.first_retry_s
        while True:
            error = await self._run(hear)
            if self.serving:
                pause_s = self._patience.first_retry_s
            self.serving, self._commands = False, asyncio.Queue()
            hear(self, error)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, self._patience.last_retry_s)

    async def _run(self, hear: Callable[["Member", Notice | Card], None]) -> LanewiseError:
        lease = secrets.token_hex(8)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(lease))
                await self._read(lease, hear)
        except ExceptionGroup as group:
            return _reason(group.exceptions[0])

    async def _read(self, lease: str, hear: Callable[["Member", Notice | Card], None]) -> NoReturn:
        async with aclosing(self._link.run(lease, self._options)) as bulletins:
            while True:
                async with asyncio.timeout(self._patience.silence_s if self.serving else None):
                    bulletin = await anext(bulletins)
                for notice in bulletin:
                    if isinstance(notice, LanewiseError):
                        raise notice
                    hear(self, notice)

    async def _write(self, lease: str) -> NoReturn:
        """One call at a time, since calls may overtake each other and a cancel must follow its stream."""
        while True:
            commands = [await self._commands.get()]
            commands += [self._commands.get_nowait() for _ in range(self._commands.qsize())]
            await self._link.take(lease, commands)


def _reason(error: Exception) -> LanewiseError:
    if isinstance(error, LanewiseError):
        return error
    if isinstance(error, TimeoutError):
        return GenerationError("it has gone silent")
    detail = str(error).strip().partition("\n")[0]
    return GenerationError(f"it cannot be reached: {type(error).__name__}: {detail}".removesuffix(": "))

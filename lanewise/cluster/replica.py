"""What runs beside each GPU: it starts a round loop for whoever listens, and passes messages both ways."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass

from lanewise.core.client.loop_process import LoopProcess
from lanewise.core.errors import LanewiseError, ModelError, SetupError
from lanewise.core.messages.protocol import Command, Notice
from lanewise.core.options import Options
from lanewise.core.text.markup import ChooseMarkup, no_markup
from lanewise.core.text.vocabulary import Vocabulary, read_vocabulary

_HEARTBEAT_S = 1.0


@dataclass(frozen=True)
class Card:
    """What the server needs of a model, so that it can do without the files."""

    fingerprint: str
    vocabulary: Vocabulary | None = None
    markup: ChooseMarkup = no_markup


Bulletin = list[Notice | Card]  # all that has happened since the last; an empty one only shows that the replica lives


class Replica:
    """For one event loop. Between runs it holds no model, so a server that has gone leaves the GPU free."""

    def __init__(self, assemble: str) -> None:
        self._assemble = assemble
        self._turn = asyncio.Lock()  # held until a run's memory is free
        self._lease = ""
        self._process: LoopProcess | None = None

    async def run(self, lease: str, options: Options) -> AsyncGenerator[Bulletin, None]:
        """A card, and then the notices of a new round loop. It ends the run before it, and itself with an error."""
        if self._process:
            self._process.send(None)
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Notice | Card]()
        async with self._turn, self._followed(options, inbox.put_nowait) as options:
            process = LoopProcess(self._assemble, lambda notice: loop.call_soon_threadsafe(inbox.put_nowait, notice))
            self._lease, self._process = lease, process
            loading = asyncio.create_task(_load(process, options, inbox))
            try:
                while True:
                    yield (bulletin := await _next_bulletin(inbox))
                    if any(isinstance(notice, LanewiseError) for notice in bulletin):
                        return
            finally:
                loading.cancel()
                process.send(None)
                await asyncio.to_thread(process.join)

    async def take(self, lease: str, commands: Sequence[Command]) -> None:
        """Orders that were meant for an earlier run are dropped."""
        if self._process and lease == self._lease:
            for command in commands:
                self._process.send(command)

    def _followed(
        self, options: Options, fail: Callable[[LanewiseError], None]
    ) -> AbstractAsyncContextManager[Options]:
        """Within this, any other ranks of a run are there. It gives the options by which the loop finds them."""
        return nullcontext(options)


async def _load(process: LoopProcess, options: Options, inbox: asyncio.Queue[Notice | Card]) -> None:
    """The loop gets its options last, so it finds a hub model in the cache."""
    try:
        inbox.put_nowait(await asyncio.to_thread(_card, options))
        process.send(options)
    except LanewiseError as error:
        inbox.put_nowait(error)
    except Exception as error:
        inbox.put_nowait(SetupError(f"loading failed: {type(error).__name__}: {error}"))


def _card(options: Options) -> Card:
    if options.target is None:
        return Card(options.synthetic or "")
    from lanewise.core.compression.scorer import open_scorer
    from lanewise.core.family import family_of
    from lanewise.core.startup.preflight import preflight
    from lanewise.core.startup.tower import mmproj_name
    from lanewise.core.weights.source import open_checkpoint, open_mmproj

    preflight(options)
    scorer, checkpoint = open_scorer(options), open_checkpoint(options.target)
    family = family_of(checkpoint)
    fingerprint = checkpoint.fingerprint() + (scorer.fingerprint() if scorer else "")
    if mmproj := mmproj_name(options, checkpoint):
        with suppress(ModelError):  # which the start reports
            fingerprint += open_mmproj(mmproj).fingerprint()
    return Card(fingerprint, read_vocabulary(checkpoint, family.conventions), family.markup)


async def _next_bulletin(inbox: asyncio.Queue[Notice | Card]) -> Bulletin:
    try:
        async with asyncio.timeout(_HEARTBEAT_S):
            first = await inbox.get()
    except TimeoutError:
        return []
    return [first, *(inbox.get_nowait() for _ in range(inbox.qsize()))]

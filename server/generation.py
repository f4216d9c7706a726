"""One job's streams in the round loop, as events on the server's event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import RequestError
from lanewise.core.messages.request import Request, Update
from lanewise.server.choice import Choice
from lanewise.server.exchange import Done, Echo, Event, Job
from lanewise.server.ledger import Ledger
from lanewise.server.protocols.fields import renamed
from lanewise.server.relay import relayed


def prepare(engine: EngineClient, job: Job, owner: str, most_echoed: int) -> list[Request]:
    """Tokenise and check a job, into a request for each prompt. This is slow, so it belongs on a thread.

    `most_echoed` bounds the prompt tokens and their alternatives that the answer repeats.
    """
    requests, echoed = [], 0
    for index, prompt in enumerate(job.prompts):
        try:
            request = engine.prepare(
                prompt,
                job.controls,
                top_logprobs=job.logprobs or 0,
                score_from=None if job.prompt_logprobs is None else 1,
                prompt_logprobs=job.prompt_logprobs or 0,
                compress=not job.echoes,
                constraint=job.constraint,
                special_tokens=job.special_tokens,
                owner=owner,
            )
        except RequestError as error:
            if error.field == "prompt" and job.more_prompts:
                raise RequestError(f"prompt[{index}]", f"{error.message}, in prompt[{index}]", error.code) from None
            raise renamed(error, job.names) from None
        echoed += job.echoes * job.choices * len(request.prompt) * (1 + request.prompt_logprobs)
        if echoed > most_echoed:
            cause = f"the answer would repeat more than {most_echoed:,} prompt tokens and alternatives to them"
            raise RequestError("prompt", f"{cause}; ask for fewer prompts, choices or logprobs at a time")
        requests.append(request)
    return requests


class Generation:
    """The events of all of a job's choices. Streams start on entering, and leaving cancels those that remain.

    No more are submitted at once than the loop has streams, so another request gets the next that is free.
    It ends after the last `Done`, or with a `GenerationError`. A wait for an event may time out, and nothing is lost.
    """

    def __init__(self, engine: EngineClient, job: Job, requests: Sequence[Request], ledger: Ledger, owner: str) -> None:
        self._engine = engine
        self._waiting: list[Choice] = []
        for prompt, request in zip(job.prompts, requests, strict=True):
            own, first = replace(job, prompt=prompt), len(self._waiting)
            for number in range(job.choices):
                leader = self._waiting[first] if number else None
                self._waiting.append(Choice(engine, own, request.choice(number), first + number, leader, ledger, owner))
        self._running: dict[int, Choice] = {}
        self._updates: asyncio.Queue[tuple[Choice, Update]] = asyncio.Queue()
        self._ready: deque[Event] = deque()

    def __enter__(self) -> Self:
        try:
            self._submit()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for choice in self._running.values():
            choice.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._ready:
            if not self._running:
                raise StopAsyncIteration
            choice, update = await self._updates.get()
            self._ready.extend(choice.events_of(update))
            if update.finish:
                self._running.pop(choice.index).close()
            if self._waiting and any(isinstance(event, Echo | Done) for event in self._ready):
                self._submit()
        return self._ready.popleft()

    def _submit(self) -> None:
        free = self._engine.summary.parallel - len(self._running)
        for choice in [choice for choice in self._waiting if choice.can_start][:free]:
            choice.start(relayed(partial(self._hear, choice)))
            self._waiting.remove(choice)
            self._running[choice.index] = choice

    def _hear(self, choice: Choice, update: Update) -> None:
        self._updates.put_nowait((choice, update))

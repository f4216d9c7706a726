"""One job's stream in the round loop, as events on the server's event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import astuple
from typing import Self

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.errors import GenerationError, RequestError
from lanewise.core.messages.request import Request, Update
from lanewise.core.text.replies.parts import CallStart, Part
from lanewise.server.exchange import Done, Event, Job, Start, Text, Token
from lanewise.server.ledger import Ledger
from lanewise.server.protocols.fields import renamed
from lanewise.server.relay import relayed

logger = logging.getLogger(__name__)

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def prepare(engine: EngineClient, job: Job, owner: str) -> Request:
    """Tokenise and check a job. This is slow, so it belongs on a thread."""
    try:
        return engine.prepare(
            job.prompt,
            job.controls,
            top_logprobs=job.logprobs or 0,
            constraint=job.constraint,
            special_tokens=job.special_tokens,
            owner=owner,
        )
    except RequestError as error:
        raise renamed(error, job.names) from None


class Generation:
    """The stream starts on entering, and leaving cancels it if it has not finished."""

    def __init__(self, engine: EngineClient, job: Job, request: Request, ledger: Ledger, owner: str) -> None:
        self._engine, self._ledger, self._owner = engine, ledger, owner
        self._job, self._request = job, request
        self._parser = engine.parser(job.prompt, request)
        self._logprobs = job.logprobs is not None
        self._updates: asyncio.Queue[Update] = asyncio.Queue()
        self._ready: deque[Event] = deque()
        self._started = self._finished = self._called = False
        self._prompt_tokens, self._cached_tokens, self._reply_tokens = len(request.prompt), 0, 0
        self._outcome = "cancelled"

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        self._stream_id = self._engine.submit(self._request, relayed(self._updates.put_nowait))
        self._ledger.open(self._stream_id, self._owner)
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.cancel(self._stream_id)
        self._ledger.close(self._stream_id)
        seconds = time.perf_counter() - self._start
        sizes = f"{self._prompt_tokens} prompt ({self._cached_tokens} cached) and {self._reply_tokens} reply tokens"
        logger.info("Stream %d: %s in %.2f s, %s", self._stream_id, sizes, seconds, self._outcome)

    def events(self) -> AsyncIterator[Event]:
        """Ends after `Done`, or with a `GenerationError`. A wait for the next may time out, and nothing is lost."""
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._ready:
            if self._finished:
                raise StopAsyncIteration
            self._ready.extend(self._events_of(await self._updates.get()))
        return self._ready.popleft()

    def _events_of(self, update: Update) -> Iterator[Event]:
        if update.error:
            self._outcome = update.error
            raise GenerationError(update.error)
        if not self._started:
            self._started = True
            if update.compression:
                self._prompt_tokens = update.compression.kept_tokens
                logger.info("Stream %d: compressed from %d to %d tokens", self._stream_id, *astuple(update.compression))
            self._cached_tokens = update.cached_tokens or 0
            self._ledger.count(self._stream_id, self._prompt_tokens, self._cached_tokens)
            yield Start(self._prompt_tokens, self._cached_tokens)
        self._reply_tokens += len(update.tokens)
        parts, tokens = self._parts(update), self._tokens(update) if self._logprobs else []
        self._called |= any(isinstance(part, CallStart) for part in parts)
        if parts or tokens:
            yield Text(parts, tokens, self._reply_tokens)
        if finish := update.finish:
            self._finished = True
            self._outcome = (
                f"{finish.reason}, {finish.rounds} rounds, {finish.accepted} of {finish.drafted} drafts accepted"
            )
            if not self._called:
                self._engine.expect_question(self._job.prompt, self._request, self._job.special_tokens)
            yield Done(finish, self._prompt_tokens, self._reply_tokens, self._request.sampling.seed, update.compression)

    def _parts(self, update: Update) -> list[Part]:
        parts = self._parser.feed(update.text) if update.text else []
        if finish := update.finish:
            parts += self._parser.finish(cut=finish.reason == "length" or finish.stop is not None)
        return parts

    def _tokens(self, update: Update) -> list[Token]:
        tops = update.top_logprobs or [[] for _ in update.tokens]
        return [
            self._token(token, logprob, [self._token(*other) for other in top])
            for token, logprob, top in zip(update.tokens, update.logprobs, tops, strict=True)
        ]

    def _token(self, token: int, logprob: float, alternatives: Sequence[Token] = ()) -> Token:
        tokenizer = self._engine.tokenizer
        spelling, piece = (tokenizer.spelling(token), tokenizer.piece(token)) if tokenizer else ("", b"")
        return Token(spelling or f"token_id:{token}", piece, max(_IMPOSSIBLE, logprob), alternatives)

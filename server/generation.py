"""One job's stream in the round loop, as events on the server's event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import Self

from lanewise.core.errors import GenerationError
from lanewise.core.lanes.host import Host
from lanewise.core.lanes.request import Request, Update
from lanewise.server.exchange import Done, Event, Job, Text, Token

logger = logging.getLogger(__name__)

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Generation:
    """The stream starts on entering, and leaving cancels it if it has not finished."""

    def __init__(self, host: Host, job: Job, request: Request) -> None:
        self._host = host
        self._request = request
        self._logprobs = job.logprobs is not None
        self._updates: asyncio.Queue[Update] = asyncio.Queue()
        self._reply_tokens = 0
        self._outcome = "cancelled"

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self._stream_id = self._host.submit(self._request, lambda update: soon(self._updates.put_nowait, update))
        return self

    def __exit__(self, *exception: object) -> None:
        self._host.cancel(self._stream_id)
        seconds = time.perf_counter() - self._start
        sizes = f"{len(self._request.prompt)} prompt and {self._reply_tokens} reply tokens"
        logger.info("Stream %d: %s in %.2f s, %s", self._stream_id, sizes, seconds, self._outcome)

    async def events(self) -> AsyncIterator[Event]:
        while not (update := await self._updates.get()).error:
            self._reply_tokens += len(update.tokens)
            tokens = self._tokens(update) if self._logprobs else []
            if update.text or tokens:
                yield Text(update.text, tokens)
            if finish := update.finish:
                self._outcome = (
                    f"{finish.reason}, {finish.rounds} rounds, {finish.accepted} of {finish.drafted} drafts accepted"
                )
                yield Done(finish, len(self._request.prompt), self._reply_tokens, self._request.sampling.seed)
                return
        self._outcome = update.error
        raise GenerationError(update.error)

    def _tokens(self, update: Update) -> list[Token]:
        tops = update.top_logprobs or [[] for _ in update.tokens]
        return [
            self._token(token, logprob, [self._token(*other) for other in top])
            for token, logprob, top in zip(update.tokens, update.logprobs, tops, strict=True)
        ]

    def _token(self, token: int, logprob: float, alternatives: Sequence[Token] = ()) -> Token:
        tokenizer = self._host.tokenizer
        spelling, piece = (tokenizer.spelling(token), tokenizer.piece(token)) if tokenizer else ("", b"")
        return Token(spelling or f"token_id:{token}", piece, max(_IMPOSSIBLE, logprob), alternatives)

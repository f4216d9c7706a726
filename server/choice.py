"""One reply to one of a job's prompts: its stream, and the events that the stream's updates become."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple

from lanewise.core.client.engine_client import EngineClient, Listener
from lanewise.core.errors import GenerationError
from lanewise.core.messages.request import Finish, Request, TokenScore, Update
from lanewise.core.text.chat import Chat
from lanewise.core.text.replies.parts import CallStart, Part
from lanewise.server.exchange import Done, Echo, Event, Job, Speller, Start, Text, Token
from lanewise.server.ledger import Ledger

logger = logging.getLogger(__name__)


class Choice:
    """For the event loop's thread. `leader` is its prompt's first choice, which alone scores the prompt."""

    def __init__(
        self,
        engine: EngineClient,
        job: Job,
        request: Request,
        index: int,
        leader: "Choice | None",
        ledger: Ledger,
        owner: str,
    ) -> None:
        self.index = index
        self._engine, self._ledger, self._owner = engine, ledger, owner
        self._job, self._request, self._leads = job, request, leader is None
        self._scores: list[TokenScore] = leader._scores if leader else []
        self._speller = Speller(engine.tokenizer, job.spell_ids)
        self._started = self._echoed = self._called = False
        self._prompt_tokens, self._cached_tokens, self._reply_tokens = len(request.prompt), 0, 0
        self._first_token_at: float | None = None
        self._outcome = "cancelled"

    @property
    def can_start(self) -> bool:
        """A prompt's scores come before a reply, so its other choices wait for them."""
        return self._leads or self._is_scored

    def start(self, listener: Listener) -> None:
        self._parser = self._engine.parser(self._job.prompt, self._request)
        self._started_at = time.perf_counter()
        self._stream_id = self._engine.submit(self._request, listener)
        self._ledger.open(self._stream_id, self._owner)

    def close(self) -> None:
        """Cancel its stream, unless that has finished."""
        self._engine.cancel(self._stream_id)
        self._ledger.close(self._stream_id)
        seconds = time.perf_counter() - self._started_at
        sizes = f"{self._prompt_tokens} prompt ({self._cached_tokens} cached) and {self._reply_tokens} reply tokens"
        logger.info("Stream %d: %s in %.2f s, %s", self._stream_id, sizes, seconds, self._outcome)

    def events_of(self, update: Update) -> Iterator[Event]:
        if update.error:
            self._outcome = update.error
            raise GenerationError(update.error)
        if not self._started:
            yield self._start(update)
        self._scores += update.prompt_scores
        if self._job.echoes and not self._echoed and self._is_scored:
            self._echoed = True
            yield Echo(self._request.prompt, self._scores, self._speller, self.index)
        if update.tokens and self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        self._reply_tokens += len(update.tokens)
        parts = self._parts(update)
        tokens = self._tokens(update) if self._job.logprobs is not None or self._job.token_ids else []
        self._called |= any(isinstance(part, CallStart) for part in parts)
        if parts or tokens:
            yield Text(parts, tokens, self._reply_tokens, self.index)
        if update.finish:
            yield self._done(update, update.finish)

    @property
    def _is_scored(self) -> bool:
        return self._job.prompt_logprobs is None or len(self._scores) == len(self._request.prompt) - 1

    def _start(self, update: Update) -> Start:
        self._started = True
        if update.compression:
            self._prompt_tokens = update.compression.kept_tokens
            logger.info("Stream %d: compressed from %d to %d tokens", self._stream_id, *astuple(update.compression))
        self._cached_tokens = update.cached_tokens or 0
        self._ledger.count(self._stream_id, self._prompt_tokens, self._cached_tokens)
        return Start(self._prompt_tokens, self._cached_tokens, self.index)

    def _done(self, update: Update, finish: Finish) -> Done:
        drafts = f"{finish.accepted} of {finish.drafted} drafts accepted"
        self._outcome = f"{finish.reason}, {finish.rounds} rounds, {drafts}"
        if self._leads and not self._called and isinstance(self._job.prompt, Chat):
            self._engine.expect_question(self._job.prompt, self._request, self._job.special_tokens)
        now, seed = time.perf_counter(), self._request.sampling.seed
        first = self._first_token_at or now
        seconds = first - self._started_at, now - first
        return Done(finish, self._prompt_tokens, self._reply_tokens, seed, update.compression, *seconds, self.index)

    def _parts(self, update: Update) -> list[Part]:
        parts = self._parser.feed(update.text) if update.text else []
        if finish := update.finish:
            parts += self._parser.finish(cut=finish.reason == "length" or finish.stop is not None)
        return parts

    def _tokens(self, update: Update) -> list[Token]:
        tops: Sequence[Sequence[tuple[int, float]]] = update.top_logprobs or [() for _ in update.tokens]
        return [self._speller.token(*drawn) for drawn in zip(update.tokens, update.logprobs, tops, strict=True)]

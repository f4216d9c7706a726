"""The callers' end of a round loop, wherever that runs."""

import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lanewise.core.client.chats import chat_request, reply_parser
from lanewise.core.client.images import ImageReader
from lanewise.core.client.infill import Infill, infill_request
from lanewise.core.compression.compressor import Compressor, LongRequest
from lanewise.core.compression.scoring import Scores, ScoringRequest
from lanewise.core.errors import GenerationError, LanewiseError, RequestError
from lanewise.core.images.processor import Frame
from lanewise.core.messages.controls import Controls, make_request, namespace_of
from lanewise.core.messages.defaults import Defaults
from lanewise.core.messages.protocol import Cancel, Command, Notice, Report, Submit
from lanewise.core.messages.request import Compression, Request, Sampling, Update
from lanewise.core.messages.stats import Stats
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options
from lanewise.core.state.kinds import PAGE
from lanewise.core.text.chat import Chat, Prompt
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.enforcement import text_grammar
from lanewise.core.text.prompts.caps import common_length
from lanewise.core.text.prompts.next_question import before_next_question, is_tool_loop
from lanewise.core.text.prompts.prompt import encode_chat, encode_prompt, required, whole_characters
from lanewise.core.text.replies.parser import ReplyParser
from lanewise.core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_COUNTED_TOKENS = 1 << 17  # that `encode` reads, however small the context


Listener = Callable[[Update], object]


class EngineClient(ABC):
    """Prepares requests, submits them to a round loop, and hands out its updates. Any thread may use it."""

    summary: Summary
    tokenizer: Tokenizer | None

    def __init__(self, options: Options, report: Report) -> None:
        self._defaults = Defaults(options)
        self.failure: str | None = None  # why the loop takes no more requests
        self.stats = Stats()  # the latest
        self._report = report
        self._loaded: Future[Summary] = Future()
        self._stream_ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._compressor: Compressor | None = None
        self._images: ImageReader | None = None
        self._helper = ThreadPoolExecutor(1, "lanewise prompts")  # for work on them that no caller's thread should do
        self._lock = threading.RLock()  # the garbage collector may cancel a stream on a thread that holds it

    @property
    def outage(self) -> str | None:
        """Why no request could be served at this moment. Unlike a failure, it may pass."""
        return self.failure

    def prepare(
        self,
        prompt: Prompt | Infill,
        controls: Controls,
        *,
        top_logprobs: int = 0,
        score_from: int | None = None,
        prompt_logprobs: int = 0,
        logits: bool = False,
        compress: bool = True,
        constraint: Constraint | None = None,
        special_tokens: bool | None = None,
        owner: str = "",
        frames: tuple[Frame, ...] = (),
    ) -> Request:
        """Tokenise and check a request. This is the slow part, and runs on the caller's thread.

        `owner` stands for the caller's API key: no request resumes from the prefixes of another's. A prompt that
        is scored, or that holds images, is never compressed. `frames` are those of a prompt that is in tokens already.
        """
        reach = max(self.summary.context, self.summary.scoring.limit if self.summary.scoring else 0)
        defaults = self.tokenizer.sampling_defaults if self.tokenizer else {}
        controls, reasons = self._defaults.controls(controls), bool(self.tokenizer and self.tokenizer.markup.thought)
        suppressed = [n for n in self.tokenizer.suppressed_ids if 0 <= n < self.summary.vocab] if self.tokenizer else []
        request_of = partial(
            make_request, controls=controls, defaults=defaults, owner=owner, reasons=reasons, suppressed_ids=suppressed
        )
        if isinstance(prompt, Chat):
            prompt = self._completed(prompt, special_tokens, namespace_of(owner, controls.get("cache_salt")))
            request = chat_request(required(self.tokenizer, "messages"), prompt, request_of, reach, constraint)
        else:
            if isinstance(prompt, Infill):
                request = infill_request(self.tokenizer, prompt, request_of, reach, special_tokens)
            else:
                request = request_of(encode_prompt(self.tokenizer, prompt, reach, special_tokens=special_tokens))
            request = self._constrained(request, constraint) if constraint else request
        request = replace(request, top_logprobs=top_logprobs, logits=logits, frames=request.frames or frames)
        request = _scoring(request, score_from, prompt_logprobs) if score_from else request
        compress = compress and not (logits or score_from or request.frames)
        try:
            if self._compressor and self.tokenizer and isinstance(prompt, str | Chat) and compress:
                request = self._compressor.plan(self.tokenizer, prompt, request) or request
            request.check(self.summary.vocab, self.summary.context)
        except RequestError as error:
            if error.field == "prompt" and isinstance(prompt, Chat):
                raise RequestError("messages", error.message, error.code) from None
            raise
        if request.stop and self.tokenizer is None:
            raise RequestError("stop", "stop needs text, and this model has no tokenizer")
        whole_characters("stop", "".join(request.stop))
        return request

    def encode(self, prompt: Prompt, special_tokens: bool | None = None, namespace: bytes = b"") -> tuple[int, ...]:
        """A prompt's tokens, also past the context. Only a flood of text is refused.

        Its images are remembered for the requests of this `namespace`.
        """
        return self.encode_with_frames(prompt, special_tokens, namespace)[0]

    def encode_with_frames(
        self, prompt: Prompt, special_tokens: bool | None = None, namespace: bytes = b""
    ) -> tuple[tuple[int, ...], tuple[Frame, ...]]:
        """The same, and the frames of its images."""
        limits = self.summary.context, _COUNTED_TOKENS
        if not isinstance(prompt, Chat):
            return encode_prompt(self.tokenizer, prompt, *limits, special_tokens), ()
        tokenizer = required(self.tokenizer, "messages")
        encoded = encode_chat(tokenizer, self._completed(prompt, special_tokens, namespace), *limits)
        return encoded.tokens, encoded.frames

    def parser(self, prompt: Prompt | Infill, request: Request) -> ReplyParser:
        """A parser for the reply to a request that `prepare` made of this prompt."""
        if isinstance(prompt, Chat) and self.tokenizer:
            return reply_parser(self.tokenizer, prompt, request)
        return ReplyParser()

    def submit(self, request: Request, listener: Listener) -> int:
        """Start a stream. The listener is called on another thread, and must not block."""
        if isinstance(request, LongRequest):
            listener = partial(self._scored, request, listener)
            request = ScoringRequest(request.scorer_tokens, request.sampling, cache=False)
        self._send(Submit(stream_id := self._listen(listener), request))
        return stream_id

    def expect_question(self, prompt: Prompt, request: Request, special_tokens: bool | None = None) -> None:
        """After a tool loop's last reply, have idle time compute the form that the next question will give it."""
        cached = self.summary.keeps_prefixes and request.cache and not isinstance(request, LongRequest)
        if cached and isinstance(prompt, Chat) and is_tool_loop(prompt):
            with self._lock:
                if not self.failure:
                    self._helper.submit(self._expect, prompt, request, special_tokens)

    def cancel(self, stream_id: int) -> None:
        """Free a stream, unless it has ended."""
        with self._lock:
            running = self._listeners.pop(stream_id, None)
        if running:
            self._send(Cancel(stream_id))

    def close(self) -> None:
        """Fail the open streams and free the model."""
        self._fail(GenerationError("the engine was closed"))
        self._send(None)
        self._helper.shutdown(wait=False, cancel_futures=True)
        self._join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _send(self, command: Command) -> None:
        """Pass a command to the loop without waiting for it."""

    @abstractmethod
    def _join(self) -> None:
        """Wait for a loop that has been told to end."""

    def _listen(self, listener: Listener) -> int:
        """A new id, whose updates go to this listener."""
        with self._lock:
            if self.failure:
                raise GenerationError(self.failure)
            self._listeners[stream_id := next(self._stream_ids)] = listener
        return stream_id

    def _completed(self, chat: Chat, special_tokens: bool | None, namespace: bytes) -> Chat:
        """The chat with the server's defaults for what it leaves out, and with its images read."""
        chat = self._images.read(chat, namespace) if self._images else chat
        return self._defaults.chat(chat if special_tokens is None else replace(chat, special_tokens=special_tokens))

    def _expect(self, chat: Chat, request: Request, special_tokens: bool | None) -> None:
        try:
            chat = self._completed(chat, special_tokens, request.namespace)
            tokens, frames = before_next_question(required(self.tokenizer, "messages"), chat, self.summary.context)
            shared = common_length(tokens, request.prompt)
            if shared + PAGE <= len(tokens) < self.summary.context:
                earlier = [length for length in request.checkpoints if length <= shared][:-1]  # than the loop's start
                checkpoints = (*earlier, len(tokens) - 1)
                filling = Request(tokens, Sampling(0), 0, draft=request.draft, namespace=request.namespace)
                self.submit(
                    replace(filling, checkpoints=checkpoints, expected=True, frames=frames), lambda update: None
                )
        except LanewiseError:  # the question itself will be told
            pass
        except Exception:
            logger.exception("Preparing for a question failed")

    def _constrained(self, request: Request, constraint: Constraint) -> Request:
        if self.tokenizer is None:
            raise RequestError(constraint.field, f"{constraint.field} needs text, and this model has no tokenizer")
        if request.ignore_eos:
            raise RequestError("ignore_eos", f"ignore_eos cannot be combined with {constraint.field}")
        return replace(request, grammar=text_grammar(constraint))

    def _receive(self, notice: Notice) -> None:
        with self._lock:
            if self.failure:
                return
            match notice:
                case list():
                    for update in notice:
                        self._deliver(update)
                case str():
                    self._report(notice)
                case Stats():
                    self.stats = notice
                case Summary():
                    self._compressor = Compressor(notice.scoring) if notice.scoring else None
                    self._images = ImageReader(notice.images) if notice.images else None
                    self._loaded.set_result(notice)
                case LanewiseError():
                    self._fail(notice)

    def _deliver(self, update: Update) -> None:
        if listener := self._listeners.get(update.stream_id):
            if update.finish or update.error:
                self._listeners.pop(update.stream_id, None)
            listener(update)

    def _scored(self, long: LongRequest, listener: Listener, answer: Update) -> None:
        """Shorten a prompt by its scores, and submit what is kept under the same id."""
        stream_id = answer.stream_id

        def go_on(scores: NDArray[np.float32]) -> None:
            try:
                request = replace(long.shorten(scores), sampling=long.sampling)  # each choice has a seed of its own
            except Exception as error:
                logger.exception("Cutting a prompt failed")
                self._receive([Update(stream_id, error=f"cutting the prompt failed: {error!r}")])
                return
            compression = Compression(len(long.prompt), len(request.prompt))
            with self._lock:  # so that a cancel is either seen here, or sent after the stream
                if stream_id in self._listeners:
                    self._listeners[stream_id] = lambda update: listener(replace(update, compression=compression))
                    self._send(Submit(stream_id, request))

        if isinstance(answer, Scores):
            self._listeners[stream_id] = listener
            self._helper.submit(go_on, answer.scores)
        else:
            listener(answer)

    def _fail(self, error: LanewiseError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = str(error)
            if not self._loaded.done():
                self._loaded.set_exception(error)
            for stream_id in list(self._listeners):
                self._deliver(Update(stream_id, error=self.failure))


def _scoring(request: Request, first: int, top: int) -> Request:
    """The request with its prompt scored from a token on. What comes before is kept, for other continuations."""
    return replace(
        request,
        score_from=first,
        prompt_logprobs=top,
        checkpoints=(*request.checkpoints, first - 1) if first > 1 else request.checkpoints,
        draft=request.draft and request.max_tokens not in (0, 1),
    )

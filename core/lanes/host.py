"""The round loop runs away from its callers. This is both ends of that arrangement, whatever lies between them."""

from __future__ import annotations

import copy
import gc
import itertools
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from lanewise.core.compression.compressor import Compressor
from lanewise.core.errors import GenerationError, LanewiseError, RequestError, SetupError
from lanewise.core.lanes.chats import chat_request, reply_parser
from lanewise.core.lanes.controls import Controls, make_request
from lanewise.core.lanes.defaults import Defaults
from lanewise.core.lanes.pulse import Pulse
from lanewise.core.lanes.request import Compression, Cut, Request, Update
from lanewise.core.lanes.summary import Summary
from lanewise.core.options import Options
from lanewise.core.text.chat import Chat, Prompt
from lanewise.core.text.constraints import Constraint
from lanewise.core.text.enforcement import text_grammar
from lanewise.core.text.parser import ReplyParser
from lanewise.core.text.prompt import encode_prompt, required, whole_characters
from lanewise.core.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lanewise.core.lanes.loop import Lanes

logger = logging.getLogger(__name__)

_PULSE_SECONDS = 0.25
_IDLE_PULSE_SECONDS = 1.0  # so that silence always means a long round, or a frozen one
_COUNTED_TOKENS = 1 << 17  # that `encode` reads, however small the context


@dataclass(frozen=True)
class Submit:
    stream_id: int
    request: Request


@dataclass(frozen=True)
class Cancel:
    stream_id: int


Order = Submit | Cancel | None  # to the loop; None ends it
Notice = str | Summary | list[Update] | Pulse | LanewiseError  # progress, readiness, a round, how it goes, its death
Listener = Callable[[Update], object]
Report = Callable[[str], None]
Assemble = Callable[[Options, Report], "Lanes"]


def run_loop(
    assemble: Assemble, options: Options, orders: SimpleQueue[Order], notify: Callable[[Notice], None]
) -> None:
    """Load the model, then run rounds until told to end. Sleeps while there is nothing to do."""
    failure = _serve(assemble, options, orders, notify)
    gc.collect()  # recordings tie a model into cycles, and the next one may need its memory
    if failure:
        notify(failure)


def _serve(
    assemble: Assemble, options: Options, orders: SimpleQueue[Order], notify: Callable[[Notice], None]
) -> LanewiseError | None:
    lanes = None
    try:
        lanes = assemble(options, notify)
        lanes.serving = True
        notify(lanes.summary)
        next_pulse = 0.0
        while True:
            if time.monotonic() >= next_pulse or not lanes.busy:
                notify(lanes.pulse())
                next_pulse = time.monotonic() + _PULSE_SECONDS * lanes.busy  # work is announced before it starts
            if lanes.busy and orders.empty():
                if updates := lanes.advance():
                    notify(updates)
                continue
            try:
                order = orders.get(timeout=_IDLE_PULSE_SECONDS)
            except Empty:
                continue
            match order:
                case Submit(stream_id, request):
                    lanes.submit(stream_id, request)
                case Cancel(stream_id):
                    lanes.cancel(stream_id)
                case None:
                    lanes.close()
                    return None
    except LanewiseError as error:
        return copy.copy(error)  # without its traceback, whose frames hold the weights
    except Exception as error:
        logger.exception("The round loop failed")
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        return SetupError(f"loading failed: {cause}") if lanes is None else GenerationError(f"a round failed: {cause}")


class Host(ABC):
    """The callers' end. Any thread may use it."""

    summary: Summary
    tokenizer: Tokenizer | None

    def __init__(self, options: Options, report: Report) -> None:
        self._defaults = Defaults(options)
        self.failure: str | None = None  # why the loop takes no more requests
        self.pulse = Pulse()  # the latest
        self._report = report
        self._loaded: Future[Summary] = Future()
        self._stream_ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._compressor: Compressor | None = None
        self._cutter = ThreadPoolExecutor(1, "lanewise cuts")
        self._lock = threading.RLock()  # the garbage collector may cancel a stream on a thread that holds it

    @property
    def outage(self) -> str | None:
        """Why no request could be served at this moment. Unlike a failure, it may pass."""
        return self.failure

    def prepare(
        self,
        prompt: Prompt,
        controls: Controls,
        *,
        top_logprobs: int = 0,
        score: bool = False,
        constraint: Constraint | None = None,
        special_tokens: bool | None = None,
        owner: str = "",
    ) -> Request:
        """Tokenise and check a request. This is the slow part, and runs on the caller's thread.

        `owner` stands for the caller's API key: no request resumes from the prefixes of another's.
        """
        reach = max(self.summary.context, self.summary.scoring.limit if self.summary.scoring else 0)
        defaults = self.tokenizer.sampling_defaults if self.tokenizer else {}
        request_of = partial(make_request, controls=self._defaults.controls(controls), defaults=defaults, owner=owner)
        if isinstance(prompt, Chat):
            prompt = self._completed(prompt, special_tokens)
            request = chat_request(required(self.tokenizer, "messages"), prompt, request_of, reach, constraint)
        else:
            request = request_of(encode_prompt(self.tokenizer, prompt, reach, special_tokens=special_tokens))
            request = self._constrained(request, constraint) if constraint else request
        request = replace(request, top_logprobs=top_logprobs, score=score)
        try:
            if self._compressor and self.tokenizer and isinstance(prompt, str | Chat) and not score:
                request = replace(request, cut=self._compressor.plan(self.tokenizer, prompt, request))
            request.check(self.summary.vocab, self.summary.context)
        except RequestError as error:
            if error.field == "prompt" and isinstance(prompt, Chat):
                raise RequestError("messages", error.message, error.code) from None
            raise
        if request.stop and self.tokenizer is None:
            raise RequestError("stop", "stop needs text, and this model has no tokenizer")
        whole_characters("stop", "".join(request.stop))
        return request

    def encode(self, prompt: Prompt, special_tokens: bool | None = None) -> tuple[int, ...]:
        """A prompt's tokens, also past the context. Only a flood of text is refused."""
        prompt = self._completed(prompt, special_tokens) if isinstance(prompt, Chat) else prompt
        return encode_prompt(self.tokenizer, prompt, self.summary.context, _COUNTED_TOKENS, special_tokens)

    def parser(self, prompt: Prompt, request: Request) -> ReplyParser:
        """For the reply to a request that `prepare` made of this prompt."""
        if isinstance(prompt, Chat) and self.tokenizer:
            return reply_parser(self.tokenizer, prompt, request)
        return ReplyParser()

    def submit(self, request: Request, listener: Listener) -> int:
        """Start a stream. The listener is called on another thread, and must not block."""
        with self._lock:
            if self.failure:
                raise GenerationError(self.failure)
            stream_id = next(self._stream_ids)
            self._listeners[stream_id] = listener
            if cut := request.cut:
                self._listeners[stream_id] = partial(self._rated, cut, len(request.prompt), listener)
                request = Request(cut.tokens, request.sampling, cache=False, rate=True)
        self._send(Submit(stream_id, request))
        return stream_id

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
        self._cutter.shutdown(wait=False, cancel_futures=True)
        self._join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _send(self, order: Order) -> None:
        """Pass an order to the loop without waiting for it."""

    @abstractmethod
    def _join(self) -> None:
        """Wait for a loop that has been told to end."""

    def _completed(self, chat: Chat, special_tokens: bool | None) -> Chat:
        """The chat with the server's defaults for what it leaves out."""
        return self._defaults.chat(chat if special_tokens is None else replace(chat, special_tokens=special_tokens))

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
                case Pulse():
                    self.pulse = notice
                case Summary():
                    self._compressor = Compressor(notice.scoring) if notice.scoring else None
                    self._loaded.set_result(notice)
                case LanewiseError():
                    self._fail(notice)

    def _deliver(self, update: Update) -> None:
        if listener := self._listeners.get(update.stream_id):
            if update.finish or update.error:
                self._listeners.pop(update.stream_id, None)
            listener(update)

    def _rated(self, cut: Cut, whole: int, listener: Listener, rating: Update) -> None:
        """A compressed prompt is two streams under one id: the scorer's, and then a plain one of what is kept."""
        stream_id = rating.stream_id

        def go_on(scores: NDArray[np.float32]) -> None:
            try:
                request = cut.apply(scores)
            except Exception as error:
                logger.exception("Cutting a prompt failed")
                self._receive([Update(stream_id, error=f"cutting the prompt failed: {error!r}")])
                return
            compression = Compression(whole, len(request.prompt))
            with self._lock:  # so that a cancel is either seen here, or sent after the stream
                if stream_id in self._listeners:
                    self._listeners[stream_id] = lambda update: listener(replace(update, compression=compression))
                    self._send(Submit(stream_id, request))

        if rating.scores is None:
            listener(rating)
        else:
            self._listeners[stream_id] = listener
            self._cutter.submit(go_on, rating.scores)

    def _fail(self, error: LanewiseError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = str(error)
            if not self._loaded.done():
                self._loaded.set_exception(error)
            for stream_id in list(self._listeners):
                self._deliver(Update(stream_id, error=self.failure))

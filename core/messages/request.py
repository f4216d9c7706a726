"""Requests to the round loop, and the updates that come back. All of it can be pickled."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lanewise.core.errors import RequestError, too_long
from lanewise.core.images.processor import Frame

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64  # strings, and as many token ids

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    """How a stream draws its tokens."""

    seed: int
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def check(self, vocab: int) -> None:
        _require_integer("seed", self.seed, -(2**63), 2**64 - 1)
        _require_integer("top_k", self.top_k, 0, math.inf)
        _require_number("temperature", self.temperature, 0, 100)
        _require_number("top_p", self.top_p, 0, 1)
        _require_number("min_p", self.min_p, 0, 1)
        _require_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _require_number("presence_penalty", self.presence_penalty, -2, 2)
        _require_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for token, bias in self.logit_bias.items():
            _require_integer("logit_bias", token, 0, vocab - 1, "a token id in logit_bias")
            _require_number("logit_bias", bias, -100, 100)


@dataclass(frozen=True)
class Thinking:
    """Where a reply's reasoning starts and ends, so that its tokens can be counted and held to a budget."""

    opener: str  # that a reply starts with if it reasons; empty if the prompt ends inside the reasoning
    closers: tuple[str, ...]  # any of which ends it
    budget: int | None = None
    closing: tuple[int, ...] = ()  # the tokens that are forced once the budget is spent


@dataclass(frozen=True)
class InfillRules:
    """How a reply that fills a gap in a file is drawn, and where it ends."""

    indent: int = 0  # it ends before a line that has fewer spaces and tabs
    seconds: float = 0.0  # and with the first line to end so long after its first token; 0 for never
    cautious: bool = False  # it is drawn by llama.cpp's infill sampler, after top-k and top-p alone


@dataclass(frozen=True)
class Compression:
    """How far a prompt was shortened."""

    prompt_tokens: int  # that the whole prompt has
    kept_tokens: int  # that the model read in their place


@dataclass(frozen=True)
class Request:
    """A prompt in tokens, and all that decides its reply."""

    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int | None = None  # clamped to the room that the prompt leaves; 0 only fills the cache
    min_tokens: int = 0  # before which neither the end of the turn nor a stop ends the reply
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # end the reply as the end of the turn does
    ignore_eos: bool = False
    draft: bool = True
    top_logprobs: int = 0
    score_from: int | None = None  # report the logprobs of the prompt's tokens from this index on; at least 1
    prompt_logprobs: int = 0  # how many of the likeliest tokens come with each of those
    logits: bool = False  # generate nothing, and report the logits of every prompt row
    cache: bool = True  # resume from the prefix cache, and add to it
    namespace: bytes = b""  # requests share cached prefixes only within one
    checkpoints: tuple[int, ...] = ()  # lengths of the prompt at which later prompts are likely to part from it
    grammar: str | None = None  # of the whole reply, as llguidance reads it
    thinking: Thinking | None = None
    infill: InfillRules | None = None
    ends: tuple[str, ...] = ()  # texts with which the model ends its turn; they stop it, but are not the caller's stops
    given: tuple[int, ...] = ()  # the start of the reply, as another loop gave it; updates bring only the rest
    expected: bool = False  # nobody has asked yet: it only fills the cache, when there is nothing else to do
    frames: tuple[Frame, ...] = ()  # of the prompt's images, in order

    @property
    def drafting(self) -> bool:
        return self.draft and not self.logits

    @property
    def prompt_tokens(self) -> int:
        """How many the model will read."""
        return len(self.prompt)

    def keyed(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """What a prefix of its stream is known by: these tokens, with 63 bits of its digest for each of a frame's."""
        keys = np.array(tokens, np.int64)
        for frame in self.frames:
            own = keys[frame.start : frame.stop]
            own[:] = np.resize(np.frombuffer(frame.digest, np.int64) | np.int64(-(2**63)), len(own))
        return keys

    def choice(self, index: int) -> Self:
        """The request for one of several replies to this prompt. Choice 0 is this one, and alone scores the prompt.

        The others' seeds are hashed, so that requests with neighbouring seeds have no choice in common.
        """
        if not index:
            return self
        seed = int.from_bytes(hashlib.sha256(f"{self.sampling.seed % 2**64} {index}".encode()).digest()[:4])
        return replace(self, sampling=replace(self.sampling, seed=seed), score_from=None)

    def max_length(self, context: int) -> int:
        """The most tokens that its stream can come to hold."""
        reply = 0 if self.logits else context if self.max_tokens is None else self.max_tokens
        return min(len(self.prompt) + reply, context)

    def check(self, vocab: int, context: int) -> None:
        """Raise a `RequestError` for the first field that a model of this size cannot honour."""
        if not self.prompt:
            raise RequestError("prompt", "prompt must hold at least one token")
        only_scores = self.logits or (self.score_from and self.max_tokens == 0)
        if self.prompt_tokens > (limit := context if only_scores else context - 1):
            raise too_long("prompt", self.prompt_tokens, limit)
        for token in self.prompt:
            if type(token) is not int or not 0 <= token < vocab:
                _require_integer("prompt", token, 0, vocab - 1, "a token id in prompt")
        if self.max_tokens is not None:
            _require_integer("max_tokens", self.max_tokens, 0, math.inf)
        _require_integer("min_tokens", self.min_tokens, 0, math.inf if self.max_tokens is None else self.max_tokens)
        if len(self.stop_token_ids) > MAX_STOPS:
            raise RequestError("stop_token_ids", f"stop_token_ids must be at most {MAX_STOPS} token ids")
        for token in self.stop_token_ids:
            _require_integer("stop_token_ids", token, 0, vocab - 1, "a token id in stop_token_ids")
        _require_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        _require_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        if len(self.stop) > MAX_STOPS or not all(isinstance(stop, str) and stop for stop in self.stop):
            raise RequestError("stop", f"stop must be at most {MAX_STOPS} strings, none of them empty")
        self.sampling.check(vocab)


@dataclass(frozen=True)
class Finish:
    """Why a reply ended, and what it took."""

    reason: FinishReason
    rounds: int  # that gave a token
    drafted: int
    accepted: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    stop: str | None = None  # the stop string that ended the reply, if one did


class TokenScore(NamedTuple):
    """How likely a token of the prompt was, under the unfiltered model."""

    logprob: float
    rank: int  # one more than the tokens that were likelier
    top: list[tuple[int, float]]  # the likeliest tokens, with ties in the order of their ids


@dataclass
class Update:
    """What one round gave one stream. Its last update has either a `finish` or an `error`."""

    stream_id: int
    tokens: list[int] = field(default_factory=list)  # with the token that ends the reply
    logprobs: list[float] = field(default_factory=list)  # under the unfiltered model
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)  # for each token, if asked for
    text: str = ""  # without any part of a stop string, and never half a character
    cached_tokens: int | None = None  # in a stream's first update, which comes from its first round, tokens or not
    prompt_scores: list[TokenScore] = field(default_factory=list)  # of the prompt's next tokens, if asked for
    logits: NDArray[np.float32] | None = None  # [rows, vocab], if asked for
    compression: Compression | None = None  # in every update, if the client compressed the prompt
    finish: Finish | None = None
    error: str | None = None

    @property
    def has_news(self) -> bool:
        told = self.tokens or self.prompt_scores or self.finish or self.error
        return bool(told) or self.cached_tokens is not None or self.logits is not None


def _require_integer(name: str, value: object, low: int, high: float, subject: str | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(name, f"{subject or name} must be an integer {bounds}, not {value!r:.40}")


def _require_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise RequestError(name, f"{name} must be a number from {low} to {high}, not {value!r:.40}")

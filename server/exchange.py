"""What every protocol translates to and from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lanewise.core.client.infill import Infill
from lanewise.core.messages.controls import Controls
from lanewise.core.messages.request import Compression, Finish, TokenScore
from lanewise.core.text.chat import Prompt
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.replies.parts import Part
from lanewise.core.text.tokenizer import Tokenizer

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Job:
    prompt: Prompt | Infill
    controls: Controls
    stream: bool
    logprobs: int | None = None  # how many alternatives to give with each token's logprob; None gives no logprobs
    constraint: Constraint | None = None
    special_tokens: bool | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # the client's for the core's fields, to word errors by
    more_prompts: Sequence[Prompt | Infill] = ()  # under the same controls
    choices: int = 1  # for each prompt
    echoes: bool = False  # the answer needs the prompt's tokens
    prompt_logprobs: int | None = None  # as `logprobs`, for those
    token_ids: bool = False  # it needs the reply's tokens, even without their logprobs
    spell_ids: bool = False  # tokens are shown by their ids

    @property
    def prompts(self) -> list[Prompt | Infill]:
        return [self.prompt, *self.more_prompts]

    @property
    def replies(self) -> int:
        return (1 + len(self.more_prompts)) * self.choices


@dataclass(frozen=True)
class Token:
    id: int
    spelling: str
    piece: bytes
    logprob: float
    alternatives: Sequence["Token"] = ()


@dataclass(frozen=True)
class Speller:
    """Shows tokens to a client."""

    tokenizer: Tokenizer | None
    as_ids: bool

    def token(self, token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> Token:
        spelling = self.tokenizer.spelling(token) if self.tokenizer and not self.as_ids else ""
        piece, alternatives = self.tokenizer.piece(token) if self.tokenizer else b"", [self.token(*t) for t in top]
        return Token(token, spelling or f"token_id:{token}", piece, max(_IMPOSSIBLE, logprob), alternatives)

    def prompt_pieces(self, ids: Sequence[int], text: str | None) -> list[bytes]:
        """What each token stands for in a prompt: a control token for its name, and an added BOS for nothing."""
        if not (tokenizer := self.tokenizer):
            return [b""] * len(ids)
        pieces = [tokenizer.piece(token) or tokenizer.decode([token]).encode() for token in ids]
        added = text is not None and ids[0] == tokenizer.bos and not text.startswith(tokenizer.decode(ids[:1]))
        return [b"", *pieces[1:]] if added else pieces


@dataclass(frozen=True)
class Start:
    """The stream has had its first round, which may be only the first chunk of its prompt."""

    prompt_tokens: int
    cached_tokens: int
    index: int = 0  # of the choice, as in every event


@dataclass(frozen=True)
class Echo:
    """The prompt as the model read it, if the job asked. It is spelt only when it is written, as it may be long."""

    ids: Sequence[int]
    scores: Sequence[TokenScore]  # of all but the first, if the job asked
    speller: Speller
    index: int = 0

    def scored(self, alternatives: int) -> Iterator[Token]:
        for token, score in zip(self.ids[1:], self.scores, strict=True):
            yield self.speller.token(token, score.logprob, score.top[:alternatives])


@dataclass(frozen=True)
class Text:
    """More of the reply. Its tokens run ahead of its parts while text is held back."""

    parts: Sequence[Part]  # only content, if the prompt was no chat
    tokens: Sequence[Token] = ()  # if the job asked for logprobs or ids
    reply_tokens: int = 0  # so far
    index: int = 0


@dataclass(frozen=True)
class Done:
    finish: Finish
    prompt_tokens: int
    reply_tokens: int
    seed: int
    compression: Compression | None = None
    prompt_seconds: float = 0.0  # from its submission to its first token
    reply_seconds: float = 0.0  # from then on
    index: int = 0

    @property
    def report(self) -> Json:
        """What every protocol adds to its answer, under the key `lanewise`."""
        finish = self.finish
        report = {"seed": self.seed, "rounds": finish.rounds, "drafted": finish.drafted, "accepted": finish.accepted}
        return {**report, "compression": asdict(self.compression)} if self.compression else report


Event = Start | Echo | Text | Done  # those of one choice come in this order, and only `Text` more than once


@dataclass(frozen=True)
class Fault:
    status: int
    message: str
    field: str | None = None
    code: str | None = None


class Exchange(ABC):
    """One request and its answer, in one protocol. It does no input or output."""

    job: Job

    @abstractmethod
    def __init__(self, body: Json, model: str) -> None:
        """Read the job from a request's body, or raise a `RequestError`."""

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Json | list[Json]:
        """The answer, if it is not streamed."""

    def opening(self) -> Iterator[str]:
        """The server-sent events that precede the reply."""
        yield from ()

    @abstractmethod
    def frames(self, event: Event) -> Iterator[str]:
        """The server-sent events that an event becomes."""

    def keep_alive(self) -> str:
        """What to send when a stream has been silent, at any time between its opening and its last frame."""
        return ": keep-alive\n\n"

    @abstractmethod
    def fault_frame(self, fault: Fault) -> str:
        """The server-sent event that ends a stream which has failed."""

    def refusal_stream(self, fault: Fault) -> str | None:
        """A whole stream to send with a 200 in place of this fault's status, if clients act on it only there."""
        return None

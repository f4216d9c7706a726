"""What every protocol translates to and from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lanewise.core.messages.controls import Controls
from lanewise.core.messages.request import Compression, Finish
from lanewise.core.text.chat import Prompt
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.replies.parts import Part

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    controls: Controls
    stream: bool
    logprobs: int | None = None  # how many alternatives to give with each token's logprob; None gives no logprobs
    constraint: Constraint | None = None
    special_tokens: bool | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # the client's for the core's fields, to word errors by


@dataclass(frozen=True)
class Token:
    spelling: str
    piece: bytes
    logprob: float
    alternatives: Sequence["Token"] = ()


@dataclass(frozen=True)
class Start:
    """The stream has had its first round, which may be only the first chunk of its prompt."""

    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Text:
    """More of the reply. Its tokens run ahead of its parts while text is held back."""

    parts: Sequence[Part]  # only content, if the prompt was no chat
    tokens: Sequence[Token] = ()  # if the job asked for logprobs
    reply_tokens: int = 0  # so far


@dataclass(frozen=True)
class Done:
    finish: Finish
    prompt_tokens: int
    reply_tokens: int
    seed: int
    compression: Compression | None = None

    @property
    def report(self) -> Json:
        """What every protocol adds to its answer, under the key `lanewise`."""
        finish = self.finish
        report = {"seed": self.seed, "rounds": finish.rounds, "drafted": finish.drafted, "accepted": finish.accepted}
        return {**report, "compression": asdict(self.compression)} if self.compression else report


Event = Start | Text | Done  # `Start` comes once and first, `Done` once and last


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
    def whole(self, events: Sequence[Event]) -> Json:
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

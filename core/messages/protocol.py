"""The conversation between a client and a round loop: commands one way, and notices the other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from lanewise.core.errors import LanewiseError
from lanewise.core.messages.request import Request, Update
from lanewise.core.messages.stats import Stats
from lanewise.core.messages.summary import Summary
from lanewise.core.options import Options
from lanewise.core.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Submit:
    stream_id: int
    request: Request


@dataclass(frozen=True)
class Cancel:
    stream_id: int


@dataclass(frozen=True)
class UpdateWeights:
    """Answered by one update under its id: with a finish, or with the cause of a refusal."""

    stream_id: int
    tensors: Mapping[str, Any]  # torch's, which a client's process need not import


Command = Submit | Cancel | UpdateWeights | None  # None ends the loop
Notice = str | Summary | list[Update] | Stats | LanewiseError  # progress, readiness, a round, its load, its death
Report = Callable[[str], None]  # hears of each step of a start that may take long


class Loop(Protocol):
    """A round loop as its worker drives it. `Lanes` documents each method."""

    summary: Summary
    tokenizer: Tokenizer | None

    @property
    def busy(self) -> bool: ...

    def submit(self, stream_id: int, request: Request) -> None: ...

    def cancel(self, stream_id: int) -> None: ...

    def advance(self) -> list[Update]: ...

    def update_weights(self, tensors: Mapping[str, Any]) -> list[Update]: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


Assemble = Callable[[Options, Report], Loop]

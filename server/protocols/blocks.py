"""A reply as every chat protocol sees it: a row of blocks, each of reasoning, of content or of one tool call."""

import json
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from lanewise.core.text.replies.parts import CallArguments, CallStart, Reasoning
from lanewise.server.exchange import Done, Event, Text, Token

Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the tool called
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    cut: bool = False  # the reply ended before the block did; known once it is closed

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.pieces)


class Step(Enum):
    OPEN = auto()
    GROW = auto()  # by the block's last piece
    CLOSE = auto()


class Blocks:
    """One block is open at a time. It closes when the next one opens, or the reply ends."""

    def __init__(self, *, reasoning: bool = True) -> None:
        self.all: list[Block] = []
        self._reasoning = reasoning
        self._tokens: list[Token] = []  # whose text is still held back

    @property
    def awaits_results(self) -> bool:
        """Whether the reply, which has ended, has calls and every one of them is whole."""
        calls = self.of("call")
        return bool(calls) and not any(call.cut for call in calls)

    def of(self, kind: Kind) -> list[Block]:
        return [block for block in self.all if block.kind == kind]

    def steps(self, event: Event) -> Iterator[tuple[Step, Block]]:
        """Take an event in, a step at a time. A block is as its step describes it until the next is drawn."""
        if isinstance(event, Done):
            yield from self._close(at_limit=event.finish.reason == "length")
        if not isinstance(event, Text):
            return
        self._tokens += event.tokens
        for part in event.parts:
            if isinstance(part, CallStart):
                yield from self._open("call", part.name)
                continue
            if not part.text or (isinstance(part, Reasoning) and not self._reasoning):
                continue
            if not isinstance(part, CallArguments):
                kind: Kind = "reasoning" if isinstance(part, Reasoning) else "content"
                if not self.all or self.all[-1].kind != kind:
                    yield from self._open(kind)
            block = self.all[-1]
            block.pieces.append(part.text)
            block.tokens += self._tokens
            self._tokens.clear()
            yield Step.GROW, block

    def take(self, events: Iterable[Event]) -> None:
        """Take in a whole reply."""
        for event in events:
            deque(self.steps(event), maxlen=0)

    def _open(self, kind: Kind, name: str = "") -> Iterator[tuple[Step, Block]]:
        yield from self._close(at_limit=False)
        self.all.append(Block(kind, len(self.all), name))
        yield Step.OPEN, self.all[-1]

    def _close(self, at_limit: bool) -> Iterator[tuple[Step, Block]]:
        if self.all:
            block = self.all[-1]
            block.cut = not _is_object(block.text) if block.kind == "call" else at_limit
            yield Step.CLOSE, block


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments, parse_constant=int), dict)  # NaN is no JSON, and no int
    except (ValueError, RecursionError):
        return False

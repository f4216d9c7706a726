"""Builds a chat's messages from protocols that send a turn as several blocks or items."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lanewise.server.exchange import Json
from lanewise.server.protocols.fields import Fields
from lanewise.server.protocols.parts import Piece, Unread


@dataclass
class _Reply:
    reasoning: list[str] = field(default_factory=list)
    content: list[Piece] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        optional = {"reasoning_content": paragraphs(self.reasoning), "tool_calls": self.calls}
        return {"role": "assistant", "content": _content(self.content)} | {k: v for k, v in optional.items() if v}


class PastMessage(Fields):
    """A message in a history. Clients that convert another protocol's leave its reasoning in a field."""

    content: str | list[Any] = ""
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None

    @property
    def thought(self) -> str:
        return next(
            (t for t in (self.reasoning_content, self.reasoning, self.thinking) if t and isinstance(t, str)), ""
        )


class History:
    """Reasoning, text and calls that follow one another make one assistant message, as the model wrote them."""

    def __init__(self) -> None:
        self._turns: list[Json | _Reply] = []
        self.places: dict[str, str] = {}  # in the body, of the parts that the core may refuse

    def messages(self) -> list[Json]:
        return [turn.message() if isinstance(turn, _Reply) else turn for turn in self._turns]

    def say(self, role: str, pieces: Sequence[Piece]) -> None:
        if role == "assistant":
            self._reply().content += pieces
            return
        for i, piece in enumerate(pieces):
            if isinstance(piece, Unread):
                self.places[f"messages[{len(self._turns)}].content[{i}]"] = piece.place
        self._turns.append({"role": role, "content": _content(pieces)})

    def reason(self, text: str) -> None:
        if text:
            self._reply().reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._reply().calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, pieces: Sequence[Piece]) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": _content(pieces)})

    def forget(self, kept: int) -> None:
        """Drop all but this many of the first messages."""
        del self._turns[kept:]

    def _reply(self) -> _Reply:
        if not self._turns or not isinstance(reply := self._turns[-1], _Reply):
            self._turns.append(reply := _Reply())
        return reply


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def as_arguments(given: object) -> str:
    """A past call's arguments, which clients keep as text or as a value."""
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def _content(pieces: Sequence[Piece]) -> str | list[Json]:
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return paragraphs(texts)
    return [{"type": "text", "text": p} if isinstance(p, str) else {**p.image, "type": p.kind} for p in pieces]

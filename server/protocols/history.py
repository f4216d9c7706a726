"""Builds a chat's messages from protocols that send a turn as several blocks or items."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Json


@dataclass
class _Reply:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        optional = {"reasoning_content": paragraphs(self.reasoning), "tool_calls": self.calls}
        return {"role": "assistant", "content": "".join(self.content)} | {k: v for k, v in optional.items() if v}


class History:
    """Reasoning, text and calls that follow one another make one assistant message, as the model wrote them."""

    def __init__(self) -> None:
        self._turns: list[Json | _Reply] = []

    def messages(self) -> list[Json]:
        return [turn.message() if isinstance(turn, _Reply) else turn for turn in self._turns]

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._reply().content.append(text)
        else:
            self._turns.append({"role": role, "content": text})

    def reason(self, text: str) -> None:
        if text:
            self._reply().reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._reply().calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _reply(self) -> _Reply:
        if not self._turns or not isinstance(reply := self._turns[-1], _Reply):
            self._turns.append(reply := _Reply())
        return reply


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def not_text(name: str, kind: str) -> RequestError:
    """For what a user attached, and can take away again."""
    return RequestError(name, f"{name} has the type {kind!r:.40}, but only text is supported", "unsupported_parameter")


def omission(kind: str) -> str:
    """For what a tool returned. An agent resends that every turn, so refusing it would end the conversation."""
    return f"[The tool returned a part of type {kind:.40}, which was left out: you can read only text.]"

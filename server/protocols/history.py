"""Builds a chat's messages from protocols that send a turn as several blocks or items."""

from collections.abc import Iterable

from lanewise.core.errors import RequestError
from lanewise.server.exchange import Json


class History:
    """Reasoning, text and calls that follow one another make one assistant message, as the model wrote them."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._turn()["content"] += text
        else:
            self.messages.append({"role": role, "content": text})

    def reason(self, text: str) -> None:
        if text:
            turn = self._turn()
            turn["reasoning_content"] = paragraphs([turn.get("reasoning_content", ""), text])

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def not_text(name: str, kind: str) -> RequestError:
    """For what a user attached, and can take away again."""
    return RequestError(name, f"{name} has the type {kind!r:.40}, but only text is supported", "unsupported_parameter")


def omission(kind: str) -> str:
    """For what a tool returned. An agent resends that every turn, so refusing it would end the conversation."""
    return f"[The tool returned a part of type {kind:.40}, which was left out: you can read only text.]"

"""Reads the user's prompts: JSON lines of text or of messages."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from lanewise.core.errors import RequestError, SetupError
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.messages import plain_tools, plain_turns
from lanewise.server.protocols.chat_request import ChatFields, read_chat

_CHAT_FIELDS = ("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")  # that shape a prompt
_FORMS = 'a "quoted text", a list of messages, or an object with "prompt", "text" or "messages"'
_NAMED_LINES = 5
_HELD_SHARE, _MOST_HELD = 0.1, 32


@dataclass(frozen=True, eq=False)
class Line:
    """A text, or a conversation that gives a prompt wherever the assistant is to speak."""

    number: int
    content: str | Chat
    ends: tuple[int, ...]  # of a conversation: how many messages each of its prompts has
    size: int  # in bytes, which is more than its tokens
    rank: float  # from 0 to 1, by its content alone

    def prompt(self, index: int) -> str | Chat:
        if isinstance(self.content, str):
            return self.content
        return replace(self.content, messages=self.content.messages[: self.ends[index]], continued=False)


@dataclass(frozen=True)
class PromptFile:
    name: str
    training: list[Line]
    held_out: list[Line]  # never trained on, in this run or another on the same file

    @classmethod
    def parse(cls, text: str, name: str) -> "PromptFile":
        """Refuses a file with bad lines, and names them. Empty lines, comments and repeated lines are passed over."""
        lines: dict[float, Line] = {}
        faults = []
        for number, written in enumerate(text.split("\n"), 1):
            if not (written := written.strip()) or written.startswith(("#", "//")):
                continue
            try:
                line = _read(number, json.loads(written))
                lines.setdefault(line.rank, line)
            except json.JSONDecodeError as error:
                faults.append((number, f"it is not JSON ({error.msg}: column {error.colno}); a line is {_FORMS}"))
            except (ValueError, RecursionError) as error:
                faults.append((number, str(error)))
        if faults:
            raise SetupError(f"line {faults[0][0]} of {name}: {faults[0][1]}{_others([n for n, _ in faults[1:]])}")
        if not lines:
            raise SetupError(f"{name} holds no prompts")
        ranked = [lines[rank] for rank in sorted(lines)]
        held = min(max(sum(rank < _HELD_SHARE for rank in lines), 1), _MOST_HELD, len(lines) // 2)
        return cls(name, ranked[held:], ranked[:held])


def _read(number: int, entry: Any) -> Line:
    match entry:
        case {"messages": messages} if messages is not None:
            body = {name: entry.get(name) for name in _CHAT_FIELDS}
            if (system := entry.get("system")) and isinstance(messages, list):
                messages = [{"role": "system", "content": system}, *messages]
            return _conversation(number, body | {"messages": messages})
        case [*messages] | {"prompt": [{}, *_] as messages}:
            return _conversation(number, {"messages": messages})
        case str(text) | {"prompt": str(text)} | {"text": str(text)}:
            if not text.strip():
                raise ValueError("its text is empty")
            return Line(number, text, (1,), *_measured(text))
    raise ValueError(f"it must be {_FORMS}")


def _conversation(number: int, body: dict[str, object]) -> Line:
    """The assistant's own messages are only ever context: the target writes each of them anew."""
    chat = read_chat(ChatFields.read(body))
    plain_tools(chat)
    roles = [turn["role"] for turn in plain_turns(chat, None)] + ["assistant"]
    ends = tuple(
        end for end in range(1, len(roles)) if roles[end] == "assistant" and roles[end - 1] in ("user", "tool")
    )
    if not ends:
        raise RequestError("messages", "its messages have none from a user or a tool to reply to")
    return Line(number, chat, ends, *_measured({name: value for name, value in body.items() if value is not None}))


def _measured(content: object) -> tuple[int, float]:
    data = json.dumps(content, ensure_ascii=False, sort_keys=True).encode(errors="replace")
    return len(data), int.from_bytes(hashlib.sha256(data).digest()[:6]) / 2**48


def _others(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _NAMED_LINES:,} more" if len(numbers) > _NAMED_LINES else ""
    return f". Other bad lines: {', '.join(map(str, numbers[:_NAMED_LINES]))}{more}" if numbers else ""

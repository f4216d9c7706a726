"""From the messages and tools that clients send to those that templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.calls import LONGEST_NAME
from lanewise.core.text.chat import Chat, Message, Tool
from lanewise.core.text.markup import Marker, Thought
from lanewise.core.text.schemas import check_schema

MAX_TOOLS = 1024

Turn = dict[str, Any]  # a message with a role that templates know, content as one string, and no nulls

_ROLES = ("system", "developer", "user", "assistant", "tool")
_NAME = re.compile(rf'[^\s<>"\\]{{1,{LONGEST_NAME}}}')  # anything that no form of call has to escape


def plain_turns(messages: Sequence[Message], thought: Thought | None) -> list[Turn]:
    if not messages:
        raise RequestError("messages", "messages must hold at least one message")
    turns = [_plain(f"messages[{index}]", message) for index, message in enumerate(messages)]
    return [_with_reasoning_apart(turn, thought) if thought else turn for turn in turns]


def note_for(kind: str) -> str:
    """What the model reads in place of a part that is not text."""
    return f"[{kind:.40} omitted: this model reads only text]"


def part_text(part: object) -> str | None:
    """The text that a content part holds, whichever vendor's it is. None if it holds none."""
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return text
    return None


def plain_tools(chat: Chat) -> list[dict[str, Any]]:
    if len(chat.tools) > MAX_TOOLS:
        raise RequestError("tools", f"tools holds {len(chat.tools):,} tools, and the limit is {MAX_TOOLS:,}")
    names = set()
    for tool in chat.tools:
        if not isinstance(tool.name, str) or not _NAME.fullmatch(tool.name) or not tool.name.isprintable():
            rule = f"1 to {LONGEST_NAME} characters, without spaces, quotes, backslashes or angle brackets"
            raise RequestError("tools", f"a tool's name must be {rule}, not {tool.name!r:.40}")
        if tool.name in names:
            raise RequestError("tools", f"tools holds two tools named {tool.name}")
        names.add(tool.name)
        check_schema("tools", f"the schema of the tool {tool.name}", tool.parameters)
    if isinstance(chat.tool_choice, Tool) and not chat.callable_tools:
        raise RequestError("tool_choice", f"tool_choice names {chat.tool_choice.name!r:.80}, which is not in tools")
    if not isinstance(chat.tool_choice, Tool) and chat.tool_choice not in ("auto", "none", "required"):
        raise RequestError("tool_choice", "tool_choice must be auto, none, required or one of the tools")
    if chat.must_call and not chat.tools:
        raise RequestError("tool_choice", "tool_choice demands a call, but there are no tools")
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in chat.tools
    ]


def _plain(name: str, message: object) -> Turn:
    if not isinstance(message, Mapping):
        raise RequestError(name, f"{name} must be an object with a role and content")
    if (role := message.get("role")) not in _ROLES:
        raise RequestError(f"{name}.role", f"{name}.role must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "".join(_part_text(f"{name}.content[{i}]", part) for i, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise RequestError(f"{name}.content", f"{name}.content must be a string or a list of text parts")
    turn = {key: value for key, value in message.items() if value is not None}
    turn |= {"role": "system" if role == "developer" else role, "content": content}
    alias, calls = turn.pop("reasoning", ""), turn.pop("tool_calls", ())
    reasoning = turn.pop("reasoning_content", "") or alias
    if not isinstance(reasoning, str):
        raise RequestError(f"{name}.reasoning_content", f"{name}.reasoning_content must be a string")
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{name}.tool_calls", f"{name}.tool_calls must be a list")
    if reasoning:
        turn["reasoning_content"] = reasoning
    if calls:
        turn["tool_calls"] = [_call(f"{name}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return turn


def _part_text(name: str, part: object) -> str:
    if isinstance(part, Mapping) and (kind := part.get("type")) != "text":
        raise RequestError(name, f"{name} has the type {kind!r:.40}, but only text is supported")
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise RequestError(name, f'{name} must have the form {{"type": "text", "text": "..."}}')
    return text


def _call(name: str, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(tool)} as function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str | Mapping):
                return {**call, "type": "function", "function": {"name": tool, "arguments": _as_object(arguments)}}
    raise RequestError(name, f'{name} must have the form {{"function": {{"name": "...", "arguments": "{{...}}"}}}}')


def _as_object(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """A call that was cut off stays in a client's history for good, so its text is shown rather than refused."""
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}


def _with_reasoning_apart(turn: Turn, thought: Thought) -> Turn:
    """Some clients keep a reply's reasoning at the start of its content, in its tags."""
    opener, closer = Marker.of(thought.opener), Marker.of(thought.closer)
    if turn["role"] != "assistant" or "reasoning_content" in turn or not turn["content"].startswith(opener.tag):
        return turn
    reasoning, _, content = turn["content"].removeprefix(opener.tag).removeprefix(opener.after).partition(closer.tag)
    return turn | {
        "reasoning_content": reasoning.removesuffix(closer.before) if content else reasoning,
        "content": content.removeprefix(closer.after),
    }

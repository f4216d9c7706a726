"""From the messages and tools that clients send to those that templates expect."""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.markup import Marker, Thought
from lanewise.core.text.prompts.contents import is_reasoning, joined, part_text
from lanewise.core.text.replies.calls import LONGEST_NAME
from lanewise.core.text.schemas import check_schema

MAX_TOOLS = 1024

Turn = dict[str, Any]  # a message with a role that templates know, content as one string, and no nulls

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_OTHER_ROLES = {"human": "user"} | dict.fromkeys(("model", "ai", "bot"), "assistant")
_OTHER_ROLES |= dict.fromkeys(("function", "ipython", "observation"), "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
_NAME = re.compile(rf'[^\s<>"\\]{{1,{LONGEST_NAME}}}')  # anything that no form of call has to escape


def plain_turns(chat: Chat, thought: Thought | None) -> list[Turn]:
    """A turn for each message. What cannot be read is refused in a lone question only: a history is sent again."""
    if not chat.messages:
        raise RequestError("messages", "messages must hold at least one message")
    lone = is_lone(chat)
    turns = [_plain(f"messages[{index}]", message, lone) for index, message in enumerate(chat.messages)]
    _pair_results(turns)
    return [_with_reasoning_apart(turn, thought) if thought else turn for turn in turns]


def is_lone(chat: Chat) -> bool:
    """Whether it is one question, without a history or tools."""
    roles = [message.get("role") for message in chat.messages if isinstance(message, Mapping)]
    return not chat.tools and sum(role not in ("system", "developer") for role in roles) < 2


def note_for(kind: str) -> str:
    """What the model reads in place of a part that is not text."""
    return f"[A part of type {kind:.40} was left out here: you can read only text.]"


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


def _plain(name: str, message: object, lone: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise RequestError(name, f"{name} must be an object with a role and content")
    turn = {key: value for key, value in message.items() if value is not None}
    if not isinstance(given := turn.get("role"), str) or (lone and given not in _ROLES):
        raise RequestError(f"{name}.role", f"{name}.role must be one of {', '.join(_ROLES)}, not {given!r:.40}")
    role = _ROLES.get(given.lower()) or _OTHER_ROLES.get(given.lower())
    content = turn.get("content")
    if lone and not isinstance(content, str | list | tuple) and (role, content) != ("assistant", None):
        raise RequestError(f"{name}.content", f"{name}.content must be a string or a list of text parts")
    parts = parts_of(content or turn.get("refusal", content))
    thoughts = [turn.pop(field, None) for field in _REASONING] + [list(filter(is_reasoning, parts))]
    if not isinstance(thoughts[0], str | None):
        raise RequestError(f"{name}.reasoning_content", f"{name}.reasoning_content must be a string")
    texts = [_text(f"{name}.content[{i}]", part, lone) for i, part in enumerate(parts) if not is_reasoning(part)]
    turn |= {"role": role or "user", "content": joined(texts) if role else f"{given}: {joined(texts)}"}
    if reasoning := next(filter(None, (joined(map(part_text, parts_of(thought))) for thought in thoughts)), None):
        turn["reasoning_content"] = reasoning
    function = turn.pop("function_call", None)
    if not isinstance(calls := turn.pop("tool_calls", [{"function": function}] if function else ()), list | tuple):
        raise RequestError(f"{name}.tool_calls", f"{name}.tool_calls must be a list")
    if calls:
        turn["tool_calls"] = [_call(f"{name}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return turn


def parts_of(content: object) -> list[object]:
    return list(content) if isinstance(content, list | tuple) else [] if content is None else [content]


def _text(name: str, part: object, lone: bool) -> str:
    if (text := part_text(part)) is not None:
        return text
    kind = part.get("type") if isinstance(part, Mapping) else None
    if lone and kind not in (None, "text"):
        raise RequestError(name, f"{name} has the type {kind!r:.40}, but only text is supported")
    if lone:
        raise RequestError(name, f'{name} must have the form {{"type": "text", "text": "..."}}')
    if isinstance(kind, str):
        return "" if kind == "text" else note_for(kind)
    try:
        return "" if part is None else json.dumps(part, ensure_ascii=False)  # a tool's result that was left as data
    except (TypeError, ValueError, RecursionError):
        return note_for("data")


def _call(name: str, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(tool)} as function}:
            arguments = function.get("arguments") or {}
        case {"custom": {"name": str(tool)} as custom}:
            arguments = {"input": custom.get("input", "")}
        case {"type": str(tool)} if tool != "function":  # a hosted tool's
            arguments = call.get(tool) or {}
        case _:
            form = '{"function": {"name": "...", "arguments": "{...}"}}'
            raise RequestError(name, f"{name} must have the form {form}")
    return {**call, "type": "function", "function": {"name": tool, "arguments": _as_object(arguments)}}


def _pair_results(turns: list[Turn]) -> None:
    """Give every call an id, and every result the id and the name of its call. Without ids they pair up in order."""
    names: dict[str, str] = {}
    unnamed = deque[str]()
    for index, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            for rank, call in enumerate(calls):
                call["id"] = str(call.get("id") or f"call_{index}_{rank}")
                names[call["id"]] = call["function"]["name"]
            unnamed = deque(call["id"] for call in calls)
        if turn["role"] == "tool":
            in_order = unnamed.popleft() if unnamed else f"call_{index}"
            turn["tool_call_id"] = str(turn.get("tool_call_id") or in_order)
            turn.setdefault("name", names.get(turn["tool_call_id"], "tool"))


def _as_object(arguments: object) -> Mapping[str, Any]:
    """A past call's arguments as an object.

    A call that was cut off stays in a client's history for good, so its text is shown rather than refused.
    """
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}


def _with_reasoning_apart(turn: Turn, thought: Thought) -> Turn:
    """The turn with reasoning moved to its own field. Some clients keep it in the content, in its tags."""
    opener, closer = Marker.of(thought.opener), Marker.of(thought.closer)
    if turn["role"] != "assistant" or "reasoning_content" in turn or not turn["content"].startswith(opener.tag):
        return turn
    reasoning, _, content = turn["content"].removeprefix(opener.tag).removeprefix(opener.after).partition(closer.tag)
    return turn | {
        "reasoning_content": reasoning.removesuffix(closer.before) if content else reasoning,
        "content": content.removeprefix(closer.after),
    }

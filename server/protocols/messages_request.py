"""From a body of Anthropic's Messages to a chat."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat
from lanewise.server.exchange import Json
from lanewise.server.protocols.controls import OTHER_SERVERS, ControlFields
from lanewise.server.protocols.fields import Fields, Harmless, Many, Typed, refuse_unsupported, unsupported
from lanewise.server.protocols.history import History, not_text, omission, paragraphs
from lanewise.server.protocols.messages_tools import Choice, Toolset

# The core's names for fields, and this protocol's.
FIELD_NAMES = {
    "messages": "messages",
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "reasoning_budget": "thinking.budget_tokens",
    "continue_final_message": "messages",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}

_UNSUPPORTED: Harmless = {
    **OTHER_SERVERS,
    "container": (),
    "mcp_servers": ([],),
    "compaction": (),
    "thread": (),
    "output_config.task_budget": (),
    "response_format": (),
}

# Claude Code derives this line from the request, so it would give every prompt a first token of its own.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SIGNED = "lanewise:"

Block = tuple[str, str, Json]  # its place in the body, its type, and itself


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any] = ""
    clear_at: Literal["next_user_message", "never"] = "never"


class TextBlock(Fields):
    text: str


class ThinkingBlock(Fields):
    thinking: str = ""
    signature: str = ""


class ToolUse(Fields):
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class ToolResult(Fields):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class ThinkingConfig(Fields):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"


class Format(Fields):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class ContextManagement(Fields):
    edits: Many[Json] = Field(default_factory=list, max_length=16)


class MessagesFields(ControlFields):
    messages: Many[Message]
    system: str | list[Any] = ""
    max_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Choice = Choice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = Field(default_factory=dict)


def read_chat(body: Json, fields: MessagesFields) -> Chat:
    refuse_unsupported(body, _UNSUPPORTED)
    toolset = Toolset(fields.tools)
    messages = _history(fields, toolset)
    for i, edit in enumerate(fields.context_management.edits):
        _apply_edit(f"context_management.edits[{i}]", edit, messages)
    tools, choice = toolset.choose(fields.tool_choice)
    wanted = fields.output_config.format or fields.output_format
    last = messages[-1] if messages else {}
    return Chat(
        messages,
        fields.chat_template_kwargs,
        tools=tools,
        tool_choice=choice,
        parallel_calls=not fields.tool_choice.disable_parallel_tool_use,
        schema=wanted.value if wanted else None,
        thinking={"enabled": True, "disabled": False, "adaptive": None}[fields.thinking.type],
        effort=fields.output_config.effort,
        reasoning_budget=fields.thinking.budget_tokens,
        continued=last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last,
    )


def signature(hidden: str) -> str:
    """Nothing is verified. A signature only carries thinking that the client asked not to be shown."""
    return _SIGNED + base64.b64encode(hidden.encode()).decode()


def _hidden(signed: str) -> str:
    try:
        return base64.b64decode(signed.removeprefix(_SIGNED)).decode() if signed.startswith(_SIGNED) else ""
    except ValueError:
        return ""


def _history(fields: MessagesFields, toolset: Toolset) -> list[Json]:
    if not fields.messages:
        raise RequestError("messages", "messages must hold at least one message")
    history = History()
    if system := paragraphs(_ATTRIBUTION.sub("", _text(*block)) for block in _blocks("system", fields.system)):
        history.say("system", system)
    last_user = max((i for i, message in enumerate(fields.messages) if message.role == "user"), default=0)
    for i, message in enumerate(fields.messages):
        blocks = list(_blocks(f"messages[{i}].content", message.content))
        if message.role == "assistant":
            _add_reply(history, blocks)
        elif any(kind == "tool_result" for _, kind, _ in blocks):
            _add_results(history, toolset, blocks)
        elif message.clear_at == "never" or i >= last_user:
            texts = [toolset.change(name, block) or _text(name, kind, block) for name, kind, block in blocks]
            history.say(message.role, paragraphs(texts))
    return history.messages()


def _blocks(name: str, content: str | list[Any]) -> Iterator[Block]:
    for i, block in enumerate([{"type": "text", "text": content}] if isinstance(content, str) else content):
        yield f"{name}[{i}]", Typed.read(block, f"{name}[{i}]").type, block


def _text(name: str, kind: str, block: Json) -> str:
    if kind != "text":
        raise not_text(name, kind)
    return TextBlock.read(block, name).text


def _add_reply(history: History, blocks: list[Block]) -> None:
    for name, kind, block in blocks:
        if kind == "thinking":
            thought = ThinkingBlock.read(block, name)
            history.reason(thought.thinking or _hidden(thought.signature))
        elif kind == "tool_use":
            use = ToolUse.read(block, name)
            history.call(use.id, use.name, json.dumps(use.input, ensure_ascii=False))
        elif kind != "redacted_thinking":  # which only Anthropic can read
            history.say("assistant", _text(name, kind, block))


def _add_results(history: History, toolset: Toolset, blocks: list[Block]) -> None:
    """What stands beside results also came from the tools, or from the agent, and follows them as user text."""
    for name, kind, block in blocks:
        if kind == "tool_result":
            result = ToolResult.read(block, name)
            text = paragraphs(_result_text(toolset, *part) for part in _blocks(f"{name}.content", result.content))
            history.result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
    if rest := paragraphs(_result_text(toolset, *block) for block in blocks if block[1] != "tool_result"):
        history.say("user", rest)


def _result_text(toolset: Toolset, name: str, kind: str, block: Json) -> str:
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "search_result", "title": str(title), "source": str(source), "content": list(content)}:
            return paragraphs([f"{title} ({source})", *(_text(*part) for part in _blocks(f"{name}.content", content))])
    return _text(name, kind, block) if kind == "text" else toolset.change(name, block) or omission(kind)


def _apply_edit(name: str, edit: Json, messages: list[Json]) -> None:
    if not Typed.read(edit, name).type.startswith("clear_thinking_"):
        raise unsupported(f"{name}.type", ", except for clearing thinking")
    match edit.get("keep") or {"value": 1}:
        case "all" | {"type": "all"}:
            return
        case {"value": int(turns)} if turns > 0:
            for message in [message for message in messages if "reasoning_content" in message][:-turns]:
                del message["reasoning_content"]
        case _:
            raise RequestError(f"{name}.keep", f'{name}.keep must be "all" or have a positive number as its value')

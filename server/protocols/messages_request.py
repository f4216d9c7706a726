"""From a body of Anthropic's Messages to a chat."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.server.exchange import Job, Json
from lanewise.server.protocols.chat_controls import ChatControls
from lanewise.server.protocols.controls import Count
from lanewise.server.protocols.fields import Fields, Harmless, Many, Typed, unsupported
from lanewise.server.protocols.formats import ResponseFormat
from lanewise.server.protocols.history import History, PastMessage, as_arguments
from lanewise.server.protocols.messages_tools import Choice, Toolset
from lanewise.server.protocols.parts import Piece, kind_of, read_part, read_result, unnested
from lanewise.server.protocols.unsupported import KNOWN

# The core's names for fields, and this protocol's.
_FIELD_NAMES = {
    "messages": "messages",
    "reasoning_effort": "output_config.effort",
    "reasoning_budget": "thinking.budget_tokens",
    "continue_final_message": "messages",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}

# Claude Code derives this line from the request, so it would give every prompt a first token of its own.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SIGNED = "lanewise:"

Block = tuple[str, str, Any]  # its place in the body, its type, and itself


class OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class Message(PastMessage):
    role: Literal["user", "assistant", "system"]
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()  # whose effort holds from this message on


class ThinkingBlock(Fields):
    thinking: str = ""
    signature: str = ""


class ToolUse(Fields):
    id: str
    name: str
    input: Any = Field(default_factory=dict)


class ToolResult(Fields):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False


class ContextManagement(Fields):
    edits: Many[Json] = Field(default_factory=list, max_length=16)


class MessagesFields(ChatControls):
    refused: ClassVar[Harmless] = {**KNOWN, "compaction": (), "thread": ()}

    messages: Many[Message]
    system: str | list[Any] = ""
    max_tokens: Count | None = None
    tool_choice: Choice = Choice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()

    def _constraints(self) -> Iterator[Constraint]:
        for field in ("output_config.format", "output_format"):
            if wanted := self.at(field):
                yield from wanted.constraints(field)
        yield from super()._constraints()


def read_job(fields: MessagesFields) -> Job:
    toolset = Toolset(fields.tools)
    history = _history(fields, toolset)
    messages = history.messages()
    for i, edit in enumerate(fields.context_management.edits):
        _apply_edit(f"context_management.edits[{i}]", edit, messages)
    chat = fields.chat(messages, *toolset.choose(fields.tool_choice), _is_prefill(fields.messages[-1], messages))
    effort = next(filter(None, (message.output_config.effort for message in reversed(fields.messages))), chat.effort)
    variables = [chat.variables.get(name) for name in ("enable_thinking", "thinking", "reasoning_effort")]
    unasked = chat.thinking is None and not any([fields.thinking, effort, chat.reasoning_budget, *variables])
    chat = replace(
        chat,
        thinking=False if unasked else chat.thinking,
        effort=effort,
        parallel_calls=chat.parallel_calls and not fields.tool_choice.disable_parallel_tool_use,
    )
    return fields.job(chat, names=_FIELD_NAMES | history.places)


def signature(hidden: str) -> str:
    """Nothing is verified. A signature only carries thinking that the client asked not to be shown."""
    return _SIGNED + base64.b64encode(hidden.encode()).decode()


def _hidden(signed: str) -> str:
    try:
        return base64.b64decode(signed.removeprefix(_SIGNED)).decode() if signed.startswith(_SIGNED) else ""
    except ValueError:
        return ""


def _is_prefill(last: Message, messages: list[Json]) -> bool:
    """A final assistant message is continued if it ends with its own text, and not with a tool's call or record."""
    kinds = [kind for _, kind, _ in _blocks("", last.content) if "thinking" not in kind]
    if last.role != "assistant" or kinds[-1:] != ["text"]:
        return False
    return bool(messages[-1]["content"]) and "tool_calls" not in messages[-1]


def _history(fields: MessagesFields, toolset: Toolset) -> History:
    if not fields.messages:
        raise RequestError("messages", "messages must hold at least one message")
    history = History()
    system = [read_part(name, block) for name, _, block in _blocks("system", fields.system)]
    if any(system := [_ATTRIBUTION.sub("", piece) if isinstance(piece, str) else piece for piece in system]):
        history.say("system", system)
    opening = len(history.messages())
    last_user = max((i for i, message in enumerate(fields.messages) if message.role == "user"), default=0)
    for i, message in enumerate(fields.messages):
        blocks = list(_blocks(f"messages[{i}].content", message.content))
        if summary := _summary(blocks):
            history.forget(opening)
            history.say("user", [summary])
            if not (blocks := [block for block in blocks if block[1] != "compaction"]):
                continue
        if message.role == "assistant":
            if all(kind != "thinking" for _, kind, _ in blocks):
                history.reason(message.thought)
            _add_reply(history, blocks)
        elif any(kind == "tool_result" for _, kind, _ in blocks):
            _add_results(history, toolset, blocks)
        elif (message.clear_at == "never" or i >= last_user) and (message.content or message.role == "user"):
            history.say(message.role, [_piece(toolset, name, block) for name, _, block in blocks])
    return history


def _blocks(name: str, content: str | list[Any]) -> Iterator[Block]:
    for i, block in enumerate([content] if isinstance(content, str) else content):
        for each in unnested(block):
            yield f"{name}[{i}]", kind_of(each) if isinstance(each, dict) else "text", each


def _summary(blocks: list[Block]) -> str:
    """A compaction block stands for all that came before it, unless it is empty or encrypted."""
    summaries = [block.get("content") for _, kind, block in blocks if kind == "compaction"]
    return next((summary for summary in reversed(summaries) if isinstance(summary, str)), "")


def _piece(toolset: Toolset, name: str, block: Any) -> Piece:
    return toolset.change(name, block) or read_part(name, block)


def _add_reply(history: History, blocks: list[Block]) -> None:
    cited = any(isinstance(block, dict) and block.get("citations") for _, _, block in blocks)
    for kind, run in groupby(blocks, lambda block: block[1]):
        if kind == "thinking":
            for name, _, block in run:
                thought = ThinkingBlock.read(block, name)
                history.reason(thought.thinking or _hidden(thought.signature))
        elif kind == "tool_use":
            for name, _, block in run:
                use = ToolUse.read(block, name)
                history.call(use.id, use.name, as_arguments(use.input))
        elif kind != "redacted_thinking":  # which only Anthropic can read
            pieces = [read_part(name, block) for name, _, block in run]
            if cited and kind == "text":  # citations cut one text into blocks, in the middle of its sentences
                pieces = ["".join(piece for piece in pieces if isinstance(piece, str))]
            history.say("assistant", pieces)


def _add_results(history: History, toolset: Toolset, blocks: list[Block]) -> None:
    """What stands beside results also came from the tools, or from the agent, and follows them as user text."""
    for name, kind, block in blocks:
        if kind == "tool_result":
            result = ToolResult.read(block, name)
            pieces = read_result(f"{name}.content", result.content, partial(_piece, toolset))
            history.result(result.tool_use_id, _as_error(pieces) if result.is_error else pieces)
    if any(rest := [_piece(toolset, name, block) for name, kind, block in blocks if kind != "tool_result"]):
        history.say("user", rest)


def _as_error(pieces: list[Piece]) -> list[Piece]:
    match pieces:
        case [str(text), *rest]:
            return [f"Error: {text}", *rest]
    return ["Error: ", *pieces]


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

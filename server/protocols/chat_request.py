"""From a Chat Completions body to a chat. The core reads this protocol's messages as they are."""

from typing import Any, Literal, TypeVar

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat, Tool
from lanewise.server.exchange import Json
from lanewise.server.protocols.fields import Fields, Harmless, Many, Typed, refuse_unsupported, unsupported
from lanewise.server.protocols.history import omission
from lanewise.server.protocols.openai import CommonFields
from lanewise.server.protocols.toolset import Function, ToolChoice, chosen

T = TypeVar("T")

_UNSUPPORTED: Harmless = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "moderation": (),
    "chat_template": (),
}


class JsonSchema(Fields):
    value: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class FunctionTool(Fields):
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Many[FunctionTool]


class NarrowedChoice(Fields):
    allowed_tools: AllowedTools


class Reasoning(Fields):
    """As OpenRouter spells it."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = Field(default=None, ge=0)


class Thinking(Fields):
    """As Anthropic and DeepSeek spell it."""

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: int | None = Field(default=None, ge=0)


class ChatFields(CommonFields):
    messages: list[Any]
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: str | None = None
    reasoning_budget: int | None = Field(None, ge=0)
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    think: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: int = 0


def read_chat(body: Json, fields: ChatFields) -> Chat:
    refuse_unsupported(body, {**_UNSUPPORTED, "add_generation_prompt": (not fields.continue_final_message,)})
    if body.get("functions") and body.get("function_call") != "none":
        raise unsupported("functions", "; send them as tools")
    tools, choice = _choose([_tool(f"tools[{i}]", tool) for i, tool in enumerate(fields.tools)], fields.tool_choice)
    reasoning, thinking = fields.reasoning, fields.thinking
    return Chat(
        [_message(f"messages[{i}]", message) for i, message in enumerate(fields.messages)],
        fields.chat_template_kwargs,
        tools=tools,
        tool_choice=choice,
        parallel_calls=fields.parallel_tool_calls,
        schema=_schema(fields.response_format),
        thinking=_first({"enabled": True, "disabled": False}.get(thinking.type), reasoning.enabled, fields.think),
        effort=_first(fields.reasoning_effort, reasoning.effort),
        reasoning_budget=_first(fields.reasoning_budget, reasoning.max_tokens, thinking.budget_tokens),
        continued=fields.continue_final_message,
    )


def _first(*spellings: T | None) -> T | None:
    return next((value for value in spellings if value is not None), None)


def _message(name: str, message: Any) -> Any:
    """Whatever is malformed passes, for the core to name."""
    if not isinstance(message, dict):
        return message
    for field in ("function_call", "audio"):
        if message.get(field):
            raise unsupported(f"{name}.{field}")
    if isinstance(parts := message.get("content"), list):
        return {**message, "content": [_part(message.get("role"), part) for part in parts]}
    return message


def _part(role: object, part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind != "text" and role == "tool":
            return {"type": "text", "text": omission(kind)}
    return part


def _tool(name: str, tool: object) -> Tool:
    if Typed.read(tool, name).type != "function":
        raise unsupported(f"{name}.type", ', except as "function"')
    return FunctionTool.read(tool, name).function.tool()


def _choose(tools: list[Tool], choice: Literal["auto", "none", "required"] | Json) -> tuple[list[Tool], ToolChoice]:
    if isinstance(choice, str):
        return tools, choice
    if choice.get("type") == "allowed_tools":
        allowed = NarrowedChoice.read(choice, "tool_choice").allowed_tools
        return chosen(tools, (tool.function.name for tool in allowed.tools)), allowed.mode
    return tools, chosen(tools, [_tool("tool_choice", choice).name])[0]


def _schema(wanted: ResponseFormat) -> Json | None:
    if wanted.type != "json_schema":
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.json_schema is None:
        raise RequestError("response_format.json_schema", "response_format.json_schema: field required")
    return wanted.json_schema.value

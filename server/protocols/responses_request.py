"""From a body of OpenAI's Responses to a chat. Nothing is stored, so a request must hold its whole history."""

from typing import Any, Literal

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.lanes.request import MAX_TOP_LOGPROBS
from lanewise.core.text.chat import Chat
from lanewise.server.exchange import Json
from lanewise.server.protocols.controls import OTHER_SERVERS, ControlFields
from lanewise.server.protocols.fields import Fields, Harmless, Many, Typed, refuse_unsupported, unsupported
from lanewise.server.protocols.history import History, not_text, omission, paragraphs
from lanewise.server.protocols.responses_tools import Toolset, custom_arguments

# The core's names for fields, and this protocol's.
FIELD_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}

_UNSUPPORTED: Harmless = {
    **OTHER_SERVERS,
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    "moderation": (),
    "text.verbosity": ("medium",),
    "reasoning.mode": ("standard",),
    "reasoning.context": ("auto",),
    "reasoning.experimental": ({},),
    "max_tokens": (),
    "response_format": (),
}


class Item(Fields):
    type: str = "message"


class Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any] = ""


class TextPart(Fields):
    text: str


class Refusal(Fields):
    refusal: str


class Thought(Fields):
    content: Many[TextPart] = Field(default_factory=list)
    summary: Many[TextPart] = Field(default_factory=list)


class Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""


class CallOutput(Fields):
    call_id: str = ""
    output: str | list[Any] = ""


class AdditionalTools(Fields):
    tools: list[Any]


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    value: Json | None = Field(None, alias="schema")


class TextConfig(Fields):
    format: Format = Format.read({"type": "text"})


class ReasoningConfig(Fields):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # the older name


class CacheOptions(Fields):
    prewarm: bool = False


class ResponsesFields(ControlFields):
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_budget: int | None = Field(None, ge=0)
    include: Many[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)


def read_fields(body: Json) -> ResponsesFields:
    refuse_unsupported(body, _UNSUPPORTED)  # first, since some of them stand in for `input`
    return ResponsesFields.read(body)


def read_toolset(fields: ResponsesFields) -> Toolset:
    lists = {"tools": fields.tools}
    for i, item in enumerate(fields.input if isinstance(fields.input, list) else ()):
        if isinstance(item, dict) and item.get("type") == "additional_tools":
            lists[f"input[{i}].tools"] = AdditionalTools.read(item, f"input[{i}]").tools
    return Toolset({f"{name}[{i}]": tool for name, tools in lists.items() for i, tool in enumerate(tools)})


def read_chat(fields: ResponsesFields, toolset: Toolset) -> Chat:
    history = History()
    if fields.instructions:
        history.say("system", fields.instructions)
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    for i, item in enumerate(items):
        _add_item(history, toolset, f"input[{i}]", item)
    tools, choice = toolset.choose(fields.tool_choice)
    return Chat(
        history.messages(),
        fields.chat_template_kwargs,
        tools=tools,
        tool_choice=choice,
        parallel_calls=fields.parallel_tool_calls,
        schema=_schema(fields.text.format),
        effort=fields.reasoning.effort,
        reasoning_budget=fields.reasoning_budget,
    )


def _add_item(history: History, toolset: Toolset, name: str, item: object) -> None:
    match kind := Item.read(item, name).type:
        case "message":
            message = Message.read(item, name)
            history.say(message.role, _text(f"{name}.content", message.content))
        case "reasoning":
            thought = Thought.read(item, name)
            history.reason(paragraphs(part.text for part in thought.content or thought.summary))
        case "function_call" | "custom_tool_call":
            call = Call.read(item, name)
            arguments = call.arguments if kind == "function_call" else custom_arguments(call.input)
            history.call(call.call_id, toolset.name_of(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = CallOutput.read(item, name)
            history.result(result.call_id, _text(f"{name}.output", result.output, from_tool=True))
        case "additional_tools":
            pass  # which `read_toolset` has taken
        case _:
            raise unsupported(f"{name}.type", f" as {kind!r:.40}")


def _text(name: str, content: str | list[Any], *, from_tool: bool = False) -> str:
    if isinstance(content, str):
        return content
    return paragraphs(_part_text(f"{name}[{i}]", part, from_tool) for i, part in enumerate(content))


def _part_text(name: str, part: object, from_tool: bool) -> str:
    kind = Typed.read(part, name).type
    if kind in ("input_text", "output_text", "text"):
        return TextPart.read(part, name).text
    if kind == "refusal":
        return Refusal.read(part, name).refusal
    if from_tool:
        return omission(kind)
    raise not_text(name, kind)


def _schema(wanted: Format) -> Json | None:
    if wanted.type != "json_schema":
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.value is None:
        raise RequestError("text.format.schema", "text.format.schema: field required")
    return wanted.value

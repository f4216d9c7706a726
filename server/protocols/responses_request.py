"""From a body of OpenAI's Responses to a chat. Nothing is stored, so a request must hold its whole history."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from lanewise.core.images.parts import is_image
from lanewise.core.messages.request import MAX_TOP_LOGPROBS
from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.prompts.contents import part_text
from lanewise.core.text.prompts.messages import note_for
from lanewise.server.exchange import Job, Json
from lanewise.server.protocols.chat_controls import ChatControls, Reasoning
from lanewise.server.protocols.fields import Fields, Harmless, Many
from lanewise.server.protocols.formats import ResponseFormat
from lanewise.server.protocols.history import History, PastMessage, as_arguments, paragraphs
from lanewise.server.protocols.parts import read_part, read_parts, read_result, record_text
from lanewise.server.protocols.responses_tools import Toolset, ToolUpdate, custom_arguments
from lanewise.server.protocols.unsupported import KNOWN

_FIELD_NAMES = {"messages": "input", "reasoning_effort": "reasoning.effort"}  # the core's, and this protocol's

Item = tuple[str, str, Json]  # its place in the body, its type, and itself


class ItemKind(Fields):
    type: str | None = None


class Message(PastMessage):
    role: Literal["user", "assistant", "system", "developer"]


class Thought(Fields):
    content: str | list[Any] = ""
    summary: str | list[Any] = ""

    @property
    def text(self) -> str:
        parts = self.content or self.summary
        return parts if isinstance(parts, str) else paragraphs(part_text(part) or "" for part in parts)


class Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Any = "{}"
    input: str = ""


class CallOutput(Fields):
    call_id: str = ""
    output: Any = ""


class TextConfig(Fields):
    format: ResponseFormat | None = None


class ConfigurationUpdate(Fields):
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()
    tools: ToolUpdate = ToolUpdate()


class LoadedTools(Fields):
    tools: list[Any] = Field(default_factory=list)


class CacheOptions(Fields):
    prewarm: bool = False


class ResponsesFields(ChatControls):
    refused: ClassVar[Harmless] = {**KNOWN, "prompt": ()}

    input: str | list[Any]
    instructions: str | None = None
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    text: TextConfig = TextConfig()
    include: Many[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, str] = Field(default_factory=dict)

    def _constraints(self) -> Iterator[Constraint]:
        if self.text.format:
            yield from self.text.format.constraints("text.format")
        yield from super()._constraints()


def read_toolset(fields: ResponsesFields) -> Toolset:
    updates = {}
    for name, kind, item in _items(fields):
        if kind in ("additional_tools", "tool_search_output"):
            updates[f"{name}.tools"] = ToolUpdate(add=LoadedTools.read(item, name).tools)
        elif kind == "configuration_update":
            updates[f"{name}.tools"] = ConfigurationUpdate.read(item, name).tools
    return Toolset(fields.tools, updates)


def read_job(fields: ResponsesFields, toolset: Toolset) -> Job:
    history, effort = History(), None
    if fields.instructions:
        history.say("system", [fields.instructions])
    for name, kind, item in _items(fields):
        if kind == "configuration_update":
            update = ConfigurationUpdate.read(item, name)
            effort = update.reasoning.effort or effort
            fields = fields.model_copy(update={"text": update.text}) if update.text.format else fields
        else:
            _add_item(history, toolset, name, kind, item)
    chat = fields.chat(history.messages(), *toolset.choose(fields.tool_choice))
    logprobs = fields.top_logprobs or (0 if "message.output_text.logprobs" in fields.include else None)
    job = fields.job(replace(chat, effort=effort or chat.effort), logprobs, _FIELD_NAMES | history.places)
    if fields.prompt_cache_options.prewarm:
        job.controls["max_tokens"] = 0
    return job


def _items(fields: ResponsesFields) -> Iterator[Item]:
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    for i, item in enumerate(items):
        kind = ItemKind.read(item, f"input[{i}]").type
        yield f"input[{i}]", kind or ("item_reference" if "id" in item and "role" not in item else "message"), item


def _add_item(history: History, toolset: Toolset, name: str, kind: str, item: Json) -> None:
    match kind:
        case "message":
            message = Message.read(item, name)
            if message.role == "assistant":
                history.reason(message.thought)
            history.say(message.role, read_parts(f"{name}.content", message.content))
        case "reasoning":
            history.reason(Thought.read(item, name).text)
        case "function_call" | "custom_tool_call":
            call = Call.read(item, name)
            arguments = as_arguments(call.arguments) if kind == "function_call" else custom_arguments(call.input)
            history.call(call.call_id, toolset.name_of(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = CallOutput.read(item, name)
            history.result(result.call_id, read_result(f"{name}.output", result.output))
        case "computer_call_output" if is_image(item.get("output")):
            history.say("user", [f"[{kind}]", read_part(f"{name}.output", item["output"])])
        case "additional_tools":
            pass  # which `read_toolset` has taken
        case "tool_search_output":
            history.say("user", ["The tools that the search found are available."])
        case _:
            role = "assistant" if kind.endswith(("_call", "_request", "program")) else "user"
            history.say(role, [part_text(item) or record_text(item) or note_for(kind)])

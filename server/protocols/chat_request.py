"""From a Chat Completions body to a chat. The core reads this protocol's messages as they are."""

from typing import Any, Literal

from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.prompts.contents import part_text
from lanewise.core.text.prompts.messages import parts_of
from lanewise.server.exchange import Json
from lanewise.server.protocols.chat_controls import ChatControls
from lanewise.server.protocols.fields import Fields, Many, Typed, unsupported
from lanewise.server.protocols.openai import CommonFields
from lanewise.server.protocols.parts import record_text
from lanewise.server.protocols.toolset import Function, ToolChoice, chosen


class FunctionTool(Fields):
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Many[FunctionTool]


class NarrowedChoice(Fields):
    allowed_tools: AllowedTools


class ChatFields(ChatControls, CommonFields):
    messages: list[Any]
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    logprobs: bool = False
    top_logprobs: int = 0


def read_chat(fields: ChatFields) -> Chat:
    tools, choice = _choose(_tools(fields), fields.tool_choice)
    match fields.messages:
        case [*_, {"role": "assistant", "prefix": True} | {"role": "assistant", "partial": True}]:
            continued = True  # as DeepSeek, Mistral and Moonshot ask for it
        case _:
            continued = False
    return fields.chat([_message(message) for message in fields.messages], tools, choice, continued)


def _message(message: Any) -> Any:
    """Records of hosted tools become text, and media in fields become parts. The core names what is malformed."""
    if not isinstance(message, dict):
        return message
    content = message.get("content")
    media = [{"type": "image", "data": file} for file in parts_of(message.get("images") or None)]  # Ollama's field
    media += [{"type": "audio"}] if message.get("audio") else []
    if not media and not isinstance(content, list):
        return message
    return {**message, "content": [*map(_part, content if isinstance(content, list) else [content or ""]), *media]}


def _part(part: Any) -> Any:
    text = record_text(part) if isinstance(part, dict) and "type" in part and part_text(part) is None else None
    return {"type": "text", "text": text} if text else part


def _tools(fields: ChatFields) -> list[Tool]:
    """SGLang lets a message bring tools. They stay in the history, so they give way to others of their names."""
    brought: dict[str, Tool] = {}
    for i, message in enumerate(fields.messages):
        match message:
            case {"role": "system" | "developer", "tools": list(listed)}:
                read = (_tool(f"messages[{i}].tools[{j}]", tool) for j, tool in enumerate(listed))
                brought |= {tool.name: tool for tool in read}
    tools = [_tool(f"tools[{i}]", tool) for i, tool in enumerate(fields.tools)]
    names = {tool.name for tool in tools}
    return [*tools, *(tool for tool in brought.values() if tool.name not in names)]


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

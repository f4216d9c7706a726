"""The tools of a Messages request, some of which its history may have loaded, added or removed."""

import json
from typing import Any, Literal

from pydantic import Field

from lanewise.core.text.chat import Tool
from lanewise.server.exchange import Json
from lanewise.server.protocols.fields import Fields, Many
from lanewise.server.protocols.history import paragraphs
from lanewise.server.protocols.toolset import Callers, ToolChoice, chosen, log_left_out


class ToolKind(Callers):
    type: str = "custom"


class CustomTool(Fields):
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Many[Json] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Tool(self.name, paragraphs([self.description, *examples]), self.input_schema, self.strict)


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Toolset:
    """A deferred tool is shown once the history refers to it, or at once if only a hosted search could find it."""

    def __init__(self, declared: list[Any]) -> None:
        kinds = [ToolKind.read(tool, f"tools[{i}]").kind for i, tool in enumerate(declared)]
        log_left_out([kind for kind in kinds if kind != "custom"])
        self._tools = [CustomTool.read(declared[i], f"tools[{i}]") for i, kind in enumerate(kinds) if kind == "custom"]
        self._added: dict[str, CustomTool] = {}
        hosted_search = any(kind.startswith("tool_search") for kind in kinds)
        self._hidden = {tool.name for tool in self._tools if tool.defer_loading and not hosted_search}

    def change(self, name: str, block: object) -> str | None:
        """Apply a block that changes the tools, and say so in words for the model. None for any other block."""
        match block:
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}:
                if (kind := ToolKind.read(definition, f"{name}.tool.definition").kind) != "custom":
                    log_left_out([kind])
                    return None
                added = CustomTool.read(definition, f"{name}.tool.definition")
                self._added[added.name] = added
                return self._show(added.name)
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(tool)}}:
                return self._show(tool)
            case {"type": "tool_reference", "tool_name": str(tool)}:
                return self._show(tool)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(tool)}}:
                self._hidden.add(tool)
                return f"The tool {tool} is no longer available."
        return None

    def choose(self, choice: Choice) -> tuple[list[Tool], ToolChoice]:
        known = [*(tool for tool in self._tools if tool.name not in self._added), *self._added.values()]
        tools = [tool.tool() for tool in known if tool.name not in self._hidden or tool.name == choice.name]
        if choice.type == "tool":
            return tools, chosen(tools, [choice.name])[0]
        return tools, "required" if choice.type == "any" else choice.type

    def _show(self, tool: str) -> str:
        self._hidden.discard(tool)
        return f"The tool {tool} is available."

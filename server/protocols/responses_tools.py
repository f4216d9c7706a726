"""The Responses protocol's kinds of tool, as the plain functions that chat templates know."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Tool
from lanewise.core.text.grammars.lark import Unsupported
from lanewise.core.text.grammars.patterns import pattern_of
from lanewise.server.exchange import Json
from lanewise.server.protocols.fields import Fields, Typed, unsupported
from lanewise.server.protocols.history import paragraphs
from lanewise.server.protocols.toolset import Callers, Function, ToolChoice, chosen, log_left_out

MAX_GRAMMARS = 64
MAX_DEFINED = 1 << 17  # characters, of all of them

_TAKES_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Custom(Fields):
    """A tool that takes free text. The model writes that as the one argument of a function."""

    name: str
    description: str = ""
    format: InputFormat = InputFormat(type="text")

    def tool(self, place: str) -> Tool:
        description = paragraphs([self.description, "Give the text as the argument `input`."])
        if self.format.type == "text":
            return Tool(self.name, description, _TAKES_TEXT)
        syntax, definition, field = self.format.syntax, self.format.definition, f"{place}.format"
        if syntax is None or definition is None:
            raise RequestError(field, f"{field} is a grammar, so it needs a syntax and a definition")
        try:
            text = {"type": "string", "pattern": pattern_of(syntax, definition)}
        except Unsupported as error:
            raise RequestError(f"{field}.definition", f"{field}.definition cannot be enforced: {error}") from None
        description = paragraphs([description, f"The text must follow this {syntax} grammar:\n{definition}"])
        narrowed = _TAKES_TEXT | {"properties": {"input": text}, "additionalProperties": False}
        return Tool(self.name, description, _TAKES_TEXT, strict=True, narrowed=narrowed)


class Namespace(Fields):
    name: str = Field(max_length=128)
    description: str = ""
    tools: list[Any] = Field(default_factory=list)


class Reference(Fields):
    name: str
    namespace: str | None = None


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[Any]


class ToolUpdate(Fields):
    """A change that an item of the history makes to the tools."""

    add: list[Any] = Field(default_factory=list)
    remove: list[Any] = Field(default_factory=list)
    replace: list[Any] | None = None


@dataclass(frozen=True)
class Origin:
    """How the client knows a tool."""

    name: str
    namespace: str | None = None
    custom: bool = False


Found = tuple[Origin, Tool]


class Toolset:
    """A namespace's tool keeps its bare name, unless another tool has that name too."""

    def __init__(self, declared: list[Any], updates: dict[str, ToolUpdate]) -> None:
        """Takes each update under its place in the body."""
        self._left_out: list[str] = []
        self._grammars: list[int] = []  # their lengths
        found = self._updated(self._read_all("tools", declared), updates)
        log_left_out(self._left_out)
        uses = Counter(origin.name for origin, _ in found)
        self._names = {(o.namespace, o.name): _qualified(o) if uses[o.name] > 1 else o.name for o, _ in found}
        self._origins = {self.name_of(origin.name, origin.namespace): origin for origin, _ in found}
        self.tools = [replace(tool, name=self.name_of(origin.name, origin.namespace)) for origin, tool in found]
        self.declared = [tool for tool in declared if tool["type"] in ("function", "custom", "namespace")]

    def name_of(self, name: str, namespace: str | None) -> str:
        """How the model knows a tool."""
        return self._names.get((namespace, name), name)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def choose(self, choice: Literal["auto", "none", "required"] | Json) -> tuple[list[Tool], ToolChoice]:
        if isinstance(choice, str):
            return self.tools, choice
        if choice.get("type") != "allowed_tools":
            return self.tools, chosen(self.tools, [self._referred("tool_choice", choice)])[0]
        allowed = AllowedTools.read(choice, "tool_choice")
        names = (self._referred(f"tool_choice.tools[{i}]", tool) for i, tool in enumerate(allowed.tools))
        return chosen(self.tools, names), allowed.mode

    def _referred(self, name: str, value: object) -> str:
        if Typed.read(value, name).type not in ("function", "custom"):
            raise unsupported(f"{name}.type", ', except as "function" or "custom"')
        reference = Reference.read(value, name)
        return self.name_of(reference.name, reference.namespace)

    def _updated(self, declared: list[Found], updates: dict[str, ToolUpdate]) -> list[Found]:
        """A tool that is loaded again replaces its earlier self. A key without a name stands for a whole namespace."""
        found, void_before = declared, dict[tuple[str | None, str | None], int]()
        for place, update in updates.items():
            if update.replace is not None:
                found, void_before = [], {}
            for reference in update.remove:
                match reference:
                    case {"type": "namespace", "name": str(name)}:
                        void_before[name, None] = len(found)
                    case {"name": str(name)}:
                        void_before[Reference.read(reference, f"{place}.remove").namespace, name] = len(found)
            for origin, tool in self._read_all(place, [*(update.replace or ()), *update.add]):
                void_before[origin.namespace, origin.name] = len(found)
                found.append((origin, tool))
        return [
            (origin, tool)
            for i, (origin, tool) in enumerate(found)
            if all(i >= void_before.get((origin.namespace, name), 0) for name in (origin.name, None))
        ]

    def _read_all(self, place: str, tools: list[Any]) -> list[Found]:
        return [found for i, tool in enumerate(tools) for found in self._read(f"{place}[{i}]", tool)]

    def _read(self, name: str, value: object, namespace: str | None = None) -> Iterator[Found]:
        kind = Callers.read(value, name).kind
        if kind in ("function", "custom"):
            tool = self._read_custom(name, value) if kind == "custom" else Function.read(value, name).tool()
            yield Origin(tool.name, namespace, kind == "custom"), tool
        elif kind == "namespace" and namespace is None:
            yield from self._read_namespace(name, Namespace.read(value, name))
        else:
            self._left_out.append(kind)

    def _read_custom(self, name: str, value: object) -> Tool:
        custom = Custom.read(value, name)
        if custom.format.type == "grammar":
            self._grammars.append(len(custom.format.definition or ""))
            if len(self._grammars) > MAX_GRAMMARS or sum(self._grammars) > MAX_DEFINED:
                limit = f"{MAX_GRAMMARS} grammars, with {MAX_DEFINED:,} characters together"
                raise RequestError(f"{name}.format", f"{name}.format is beyond the limit of {limit}")
        return custom.tool(name)

    def _read_namespace(self, name: str, space: Namespace) -> Iterator[Found]:
        """Its description may be an MCP server's whole manual, so only its first tool has that."""
        heading = f"({space.name}: {space.description})"
        for i, value in enumerate(space.tools):
            for origin, tool in self._read(f"{name}.tools[{i}]", value, space.name):
                yield origin, replace(tool, description=f"{heading} {tool.description}")
                heading = f"({space.name})"


def _qualified(origin: Origin) -> str:
    return f"{origin.namespace.rstrip('_')}__{origin.name}" if origin.namespace else origin.name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Of a whole call. If the model misnamed the argument, the tool gets them all and can say what is wrong."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments

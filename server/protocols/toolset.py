"""What the protocols share in reading a request's tools."""

import logging
from collections.abc import Iterable, Sequence
from typing import Literal

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Tool
from lanewise.server.exchange import Json
from lanewise.server.protocols.fields import Fields, Many

logger = logging.getLogger(__name__)

ToolChoice = Literal["auto", "none", "required"] | Tool

_LOGGED_KINDS = 8


class Callers(Fields):
    type: str
    allowed_callers: Many[str] | None = None

    @property
    def kind(self) -> str:
        """A tool that only a hosted program may call is left out with the program."""
        return self.type if "direct" in (self.allowed_callers or ["direct"]) else f"indirect {self.type}"


class Function(Fields):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or {"type": "object", "properties": {}}, self.strict)


def chosen(tools: Sequence[Tool], names: Iterable[str]) -> list[Tool]:
    by_name = {tool.name: tool for tool in tools}
    try:
        return [by_name[name] for name in names]
    except KeyError as missing:
        message = f"tool_choice names {missing.args[0]!r:.80}, which is not among the tools that the model is given"
        raise RequestError("tool_choice", message) from None


def log_left_out(kinds: Sequence[str]) -> None:
    """Agents offer their maker's hosted tools by default, and work without them."""
    if kinds:
        shown = ", ".join(f"{kind!a:.60}" for kind in kinds[:_LOGGED_KINDS])
        logger.info("Left out %d hosted or built-in tools: %s", len(kinds), shown)

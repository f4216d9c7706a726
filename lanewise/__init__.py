"""Lanewise: fast LLM serving with exactly the reply that plain decoding gives."""

from typing import TYPE_CHECKING

from lanewise.core.errors import GenerationError, LanewiseError, ModelError, RequestError, SetupError
from lanewise.reply import Reply, Score, ToolCall

__all__ = [
    "Engine",
    "GenerationError",
    "LanewiseError",
    "ModelError",
    "Reply",
    "RequestError",
    "Score",
    "SetupError",
    "ToolCall",
]

if TYPE_CHECKING:
    from lanewise.engine import Engine
else:

    def __getattr__(name):
        """`Engine` brings torch with it, which takes seconds."""
        if name != "Engine":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from lanewise.engine import Engine

        return Engine

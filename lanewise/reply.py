"""A finished reply, and a text's scores."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from lanewise.core.messages.request import Compression


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made, whole."""

    id: str  # for the `tool_call_id` of its result
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str  # without the stop string or the token that ended it; empty if the model has no tokenizer
    token_ids: list[int]  # with them
    logprobs: list[float]  # of each token, under the unfiltered model
    finish_reason: Literal["stop", "length"]
    seed: int  # pass it again for the same reply
    cached_tokens: int  # of the prompt, which were not computed again
    rounds: int  # that gave this reply a token
    drafted: int
    accepted: int
    compression: Compression | None = None  # if the model read only parts of the prompt
    content: str = ""  # the text without its reasoning and calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # for each token, by id, if asked for
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)  # before any compression

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, to add to a chat."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class Score:
    """How likely a text's tokens are, each after all that precede it."""

    token_ids: list[int]  # that were scored: a continuation's, or all but a text's first
    logprobs: list[float]  # of each: bit for bit what generating it reports
    ranks: list[int]  # of each; 1 if no token was likelier
    top_logprobs: list[dict[int, float]]  # for each, by id, if asked for
    cached_tokens: int  # of the context, which were not computed again

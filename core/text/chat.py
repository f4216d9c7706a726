"""What a caller asks of a model, whichever protocol it speaks. Errors name its fields as OpenAI's Chat does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lanewise.core.text.prompts.images import ChatImages

Message = Mapping[str, Any]  # in OpenAI's form, with `reasoning_content`, `tool_calls` and `tool_call_id`
Schema = Mapping[str, Any]  # a JSON Schema


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False  # its arguments are held to `parameters`
    narrowed: Schema | None = None  # what they are held to instead, which the model is not shown

    @property
    def enforced(self) -> Schema:
        return self.narrowed or self.parameters


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_calls: bool = True
    schema: Schema | None = None  # the reply's content is JSON of this form
    thinking: bool | None = None  # None leaves it to the template and the model
    effort: str | None = None
    reasoning_budget: int | None = None  # in tokens
    continued: bool = False  # go on from the final assistant message, which is otherwise a finished turn
    special_tokens: bool | None = None  # False adds no BOS to what the template writes
    images: ChatImages | None = None  # that marks in the messages stand for, once a client has read them

    @property
    def callable_tools(self) -> Sequence[Tool]:
        if isinstance(self.tool_choice, Tool):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        return () if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


Prompt = str | Sequence[int] | Chat

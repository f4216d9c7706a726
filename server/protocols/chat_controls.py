"""What the three chat protocols take alike: above all thinking, effort and budget, in all their spellings."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field

from lanewise.core.text.chat import Chat, Tool
from lanewise.server.exchange import Json
from lanewise.server.protocols.controls import ControlFields, Count
from lanewise.server.protocols.fields import Fields, agreed, refuse_unsupported, unsupported
from lanewise.server.protocols.toolset import ToolChoice

_EFFORTS = ("reasoning_effort", "reasoning.effort", "reasoning.reasoning_effort", "output_config.effort")
_BUDGETS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "reasoning.max_tokens",
    "thinking.budget_tokens",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
)


class Reasoning(Fields):
    """As OpenAI, OpenRouter and SGLang spell it."""

    enabled: bool | None = None
    enable: bool | None = None
    effort: str | None = None
    reasoning_effort: str | None = None
    max_tokens: Count | None = None
    exclude: bool = False
    summary: str | None = None
    generate_summary: str | None = None  # the older name


class Thinking(Fields):
    """As Anthropic and DeepSeek spell it."""

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None
    display: str = "summarized"


class ChatControls(ControlFields):
    tools: list[Any] = Field(default_factory=list)
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | bool | None = None
    think: bool | str | None = None  # Ollama's, which may be an effort
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    reasoning_budget: Count | None = None
    reasoning_budget_tokens: Count | None = None
    thinking_budget: Count | None = None
    thinking_budget_tokens: Count | None = None
    thinking_token_budget: Count | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool | None = None

    @classmethod
    def read_body(cls, body: Json) -> Self:
        fields = super().read_body(body)
        refuse_unsupported(body, {"add_generation_prompt": (not fields.continue_final_message,)})
        if body.get("functions") and body.get("function_call") != "none":
            raise unsupported("functions", "; send them as tools")
        return fields

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude and self.at("thinking.display") != "omitted"

    def chat(self, messages: Sequence[Any], tools: Sequence[Tool], choice: ToolChoice, continued: bool = False) -> Chat:
        """`continued` says that the messages themselves ask to go on from the last."""
        switches = {
            "thinking": _only(bool, self.thinking),
            "thinking.type": {"enabled": True, "disabled": False}.get(self.at("thinking.type")),
            "think": _only(bool, self.think),
            **{name: self.at(name) for name in ("enable_thinking", "reasoning.enabled", "reasoning.enable")},
        }
        efforts = {**{name: self.at(name) for name in _EFFORTS}, "think": _only(str, self.think)}
        agreed(switches | self._variables(bool, "enable_thinking", "thinking"))
        agreed(efforts | self._variables(str, "reasoning_effort"))
        _, budget = agreed({name: self.at(name) for name in _BUDGETS}, neutral=-1)
        return Chat(
            messages,
            self.chat_template_kwargs,
            tools=tools,
            tool_choice=choice,
            parallel_calls=self.parallel_tool_calls,
            thinking=agreed(switches)[1],
            effort=agreed(efforts)[1],
            reasoning_budget=None if budget == -1 else budget,
            continued=continued if self.continue_final_message is None else self.continue_final_message,
        )

    def _variables(self, kind: type, *names: str) -> Json:
        """The core reads these by itself, so they only have to agree with the other spellings."""
        return {f"chat_template_kwargs.{name}": _only(kind, self.chat_template_kwargs.get(name)) for name in names}


def _only(kind: type, value: object) -> Any:
    return value if isinstance(value, kind) else None

"""Whether a reply reasons, and for how long. The template decides where it can; elsewhere the prompt's end does."""

from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat
from lanewise.core.text.markup import Marker, Opening, Thought
from lanewise.core.text.template import reads

# In tokens, for a template that has no use for an effort.
BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 32768, "xhigh": None, "max": None}


def wants_thinking(chat: Chat, thought: Thought | None) -> bool | None:
    if chat.effort is not None and chat.effort not in BUDGETS:
        efforts = ", ".join(BUDGETS)
        raise RequestError("reasoning_effort", f"reasoning_effort must be one of {efforts}, not {chat.effort!r:.40}")
    if (budget := chat.reasoning_budget) is not None and (type(budget) is not int or budget < 0):
        message = f"reasoning_budget must be an integer of at least 0, not {budget!r:.40}"
        raise RequestError("reasoning_budget", message)
    if chat.thinking and chat.effort == "none":
        raise RequestError("reasoning_effort", "reasoning_effort is none, but thinking is turned on")
    if chat.thinking and thought is None:
        raise RequestError("thinking", "thinking cannot be turned on: this model does not reason")
    return False if chat.effort == "none" else chat.thinking


def template_variables(chat: Chat, thinking: bool | None) -> dict[str, Any]:
    """An effort or a budget turns on a template's thinking, unless the caller has said otherwise."""
    implied = {"enable_thinking": True} if chat.effort or chat.reasoning_budget else {}
    effort = {"reasoning_effort": chat.effort} if chat.effort not in (None, "none") else {}
    return {**implied, **chat.variables, **effort, **({} if thinking is None else {"enable_thinking": thinking})}


def budget_of(chat: Chat, template: str) -> int | None:
    if chat.reasoning_budget is None and chat.effort and not reads(template, "reasoning_effort"):
        return BUDGETS[chat.effort]
    return chat.reasoning_budget


def opening_after(text: str, thought: Thought | None) -> Opening:
    """How a reply opens after a prompt that ends so."""
    if thought is None:
        return Opening()
    opener, closer, end = Marker.of(thought.opener), Marker.of(thought.closer), text.rstrip()
    for marker in (closer, opener):
        if end.endswith(marker.tag):
            written = text[len(end) :]
            owed = marker.after.removeprefix(written) if marker.after.startswith(written) else ""
            return Opening("reasoning" if marker is opener else "content", owed)
    return Opening("either")


def steered(text: str, thought: Thought | None, thinking: bool | None) -> str:
    """The prompt, with the reasoning opened or closed if the template did not see to that."""
    opening = opening_after(text, thought)
    if thought is None or thinking is None or opening.part == ("reasoning" if thinking else "content"):
        return text
    if opening.part == "content":
        raise RequestError("thinking", "thinking cannot be turned on: this model's chat template always turns it off")
    text += thought.opener if opening.part == "either" else opening.framing
    return text if thinking else text + thought.closer

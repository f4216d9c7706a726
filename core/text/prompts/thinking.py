"""Whether a reply reasons, and for how long. The template decides where it can; elsewhere the prompt's end does."""

import re
from functools import lru_cache
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat
from lanewise.core.text.markup import Marker, Opening, Thought
from lanewise.core.text.prompts.caps import ASK, PROBE, caps_of

# In tokens, for a template that has no use for an effort.
BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 32768, "xhigh": None, "max": None}

_SCALE = list(BUDGETS)[1:]
_SYNONYMS = {"off": "none", "ultra": "max"}
_USUAL = ("auto", "default")  # efforts that ask for thinking, and leave its length to the model
_SWITCHES = ("enable_thinking", "thinking")  # what templates call theirs


def wants_thinking(chat: Chat, template: str) -> bool | None:
    """Whether the reply should reason; None leaves it to the template.

    An effort or a budget turns thinking on, unless the caller has turned it off.
    """
    effort = _effort_of(chat)
    if chat.effort is not None and effort not in (*BUDGETS, *_USUAL) and not _names(template, chat.effort):
        efforts = ", ".join(BUDGETS)
        raise RequestError("reasoning_effort", f"reasoning_effort must be one of {efforts}, not {chat.effort!r:.40}")
    if (budget := chat.reasoning_budget) is not None and (type(budget) is not int or budget < 0):
        message = f"reasoning_budget must be an integer of at least 0, not {budget!r:.40}"
        raise RequestError("reasoning_budget", message)
    if chat.thinking and chat.effort == "none":
        raise RequestError("reasoning_effort", "reasoning_effort is none, but thinking is turned on")
    if chat.thinking is not None:
        return chat.thinking
    if effort == "none" or any(chat.variables.get(switch) is False for switch in _SWITCHES):
        return False
    return True if budget or chat.effort or effort in (*_SCALE, *_USUAL) else None


def template_variables(chat: Chat, template: str, thinking: bool | None) -> dict[str, Any]:
    """The caller's variables, with the switch for thinking set, and an effort that the template knows."""
    variables = dict(chat.variables) | ({} if thinking is None else dict.fromkeys(_SWITCHES, thinking))
    if (effort := _effort_of(chat)) is not None:
        variables.pop("reasoning_effort", None)
        if known := _effort_for(template, effort) if effort in _SCALE else effort not in ("none", *_USUAL) and effort:
            variables["reasoning_effort"] = known
    return variables


def budget_of(chat: Chat, template: str) -> int | None:
    effort = _effort_of(chat)
    if chat.reasoning_budget is None and effort in _SCALE and not _effort_for(template, effort):
        return BUDGETS[effort]
    return chat.reasoning_budget


def _effort_of(chat: Chat) -> str | None:
    effort = chat.variables.get("reasoning_effort") if chat.effort is None else chat.effort
    return _SYNONYMS.get(effort, effort) if isinstance(effort, str) else None


@lru_cache(maxsize=256)
def _effort_for(template: str, effort: str) -> str | None:
    """The nearest effort that a template knows, the higher of two. None if it has no use for any."""
    if "reasoning_effort" not in template:
        return None
    caps, on = caps_of(template), dict.fromkeys(_SWITCHES, True)
    texts = {name: caps.attempt([ASK], on | {"reasoning_effort": name}) for name in (*_SCALE, PROBE)}
    known = [name for name in _SCALE if texts[name] and (texts[name] != texts[PROBE] or _names(template, name))]
    rank, middle = _SCALE.index(effort), _SCALE.index("medium")
    if known and texts[effort] and texts[effort] != caps.attempt([ASK], dict.fromkeys(_SWITCHES, False)):
        # It takes an effort that it does not know for its usual one, which is nearer than any beyond the middle.
        known = [name for name in known if min(rank, middle) <= _SCALE.index(name) <= max(rank, middle)] or [effort]
    return min(reversed(known), key=lambda name: abs(_SCALE.index(name) - rank), default=None)


def _names(template: str, effort: object) -> bool:
    return "reasoning_effort" in template and bool(re.search(f"['\"]{re.escape(str(effort))}['\"]", template))


def opening_after(text: str, thought: Thought | None) -> Opening:
    """How a reply opens after a prompt that ends so. Whitespace that a template writes after a tag is all there is."""
    if thought is None:
        return Opening()
    opener, closer, end = Marker.of(thought.opener), Marker.of(thought.closer), text.rstrip()
    for marker in (opener,) if thought.answer else (closer, opener):  # any channel may follow a closer
        if end.endswith(marker.tag):
            return Opening("reasoning" if marker is opener else "content", marker.after if end == text else "")
    return Opening("either")


def steered(text: str, template: str, thought: Thought | None, thinking: bool | None) -> str:
    """The prompt, with the reasoning opened or closed if the template did not see to that, and still allows it."""
    opening = opening_after(text, thought)
    if thought is None or thinking is None or opening.part == "content":
        return text
    if thinking:
        return text + thought.opener if opening.part == "either" else text
    if opening.part == "either":
        return text if _reasons_only_if_told(template, thought) else text + thought.opener + thought.closer
    return text + opening.framing + thought.closer


@lru_cache(maxsize=32)
def _reasons_only_if_told(template: str, thought: Thought) -> bool:
    """Whether a template asks for reasoning in words when it is on, and writes no empty reasoning when it is off."""
    on, off = (caps_of(template).attempt([ASK], dict.fromkeys(_SWITCHES, thinking)) for thinking in (True, False))
    return thought.closer.strip() in on and thought.closer.strip() not in off

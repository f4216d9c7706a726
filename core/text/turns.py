"""Fits a conversation to what its template accepts, moving next to nothing: a turn's place is part of the prefix."""

import math
import re
from itertools import groupby, takewhile

from lanewise.core.errors import RequestError
from lanewise.core.text.habits import Habits
from lanewise.core.text.messages import Turn
from lanewise.core.text.tokenizer import ASIDE_END, ASIDE_START

_ASIDE = re.compile(rf"{ASIDE_START}(.*?){ASIDE_END}(\s*</[\w-]+>)?", re.DOTALL)


def fitted(turns: list[Turn], habits: Habits) -> list[Turn]:
    """Takes turns that are quoted. Their rendering must go through `with_asides_placed`."""
    if not habits.shows_calls and any("tool_calls" in turn for turn in turns):
        raise RequestError("messages", "messages hold tool calls, but this model's chat template has no form for them")
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    opening = [_merged(leading) | {"role": "system" if habits.shows_system else "user"}] if leading else []
    rest = turns[len(leading) :] if habits.shows_late_system else _without_system(turns[len(leading) :])
    if habits.needs_user and not any(turn["role"] == "user" for turn in opening + rest):
        opening.append({"role": "user", "content": ""})
    if not habits.needs_alternation:
        return opening + rest
    runs = [list(run) for _, run in groupby(opening + rest, lambda turn: turn["role"])]
    return [turn for run in runs for turn in (run if any(map(_is_about_calls, run)) else [_merged(run)])]


def in_call_order(turns: list[Turn]) -> list[Turn]:
    """Sorts each run of tool results by the calls before it. Results of no known call go last."""
    ordered: list[Turn] = []
    ranks: dict[str, int] = {}
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        own = list(run)
        if are_results:
            own.sort(key=lambda turn: ranks.get(str(turn.get("tool_call_id")), math.inf))
        elif calls := [call for turn in own for call in turn.get("tool_calls", ())]:
            ranks = {str(call.get("id")): rank for rank, call in enumerate(calls)}
        ordered += own
    return ordered


def with_asides_placed(text: str) -> str:
    """Moves each aside out of the tag that closes its tool result, so that it is not taken for the tool's words."""
    return _ASIDE.sub(lambda aside: f"{aside[2] or ''}\n\n{aside[1]}", text)


def _without_system(turns: list[Turn]) -> list[Turn]:
    """System messages become user text. After a tool result they are an aside in its turn.

    A user turn there would be a new question, at which templates drop the reasoning of the calls before it.
    """
    result: list[Turn] = []
    for is_system, run in groupby(turns, lambda turn: turn["role"] == "system"):
        if not is_system:
            result += run
        elif result and result[-1]["role"] == "tool":
            aside = ASIDE_START + _merged(list(run))["content"] + ASIDE_END
            result[-1] = result[-1] | {"content": result[-1]["content"].rstrip() + aside}
        else:
            result += [turn | {"role": "user"} for turn in run]
    return result


def _merged(turns: list[Turn]) -> Turn:
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)}


def _is_about_calls(turn: Turn) -> bool:
    return turn["role"] == "tool" or "tool_calls" in turn

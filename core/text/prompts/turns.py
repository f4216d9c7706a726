"""Fits a conversation to what its template accepts, moving next to nothing: a turn's place is part of the prefix."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from itertools import groupby, takewhile
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.text.markup import JSON_IN_TAGS, Calls, Markup, Thought
from lanewise.core.text.prompts.caps import TemplateCaps
from lanewise.core.text.prompts.forms import as_json, is_native, written
from lanewise.core.text.prompts.messages import Turn
from lanewise.core.text.prompts.template import Stopped

_CLOSING_TAG = re.compile(r"\s*</[\w-]+>")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_EXAMPLE = {"id": "a" * 9, "function": {"name": "tool_name", "arguments": {"argument_name": "value"}}}
_QUESTION, _ANSWER = {"role": "user", "content": ""}, {"role": "assistant", "content": "..."}


def prompt_text(caps: TemplateCaps, markup: Markup, turns: list[Turn], variables: Mapping[str, Any]) -> str:
    """What the template makes of a conversation. One with a history that it refuses is told in plain turns."""
    form = markup.calls or JSON_IN_TAGS
    tools = variables.get("tools")
    foreign = bool(tools) and not is_native(form, caps)
    turns = _in_call_order(turns) if form.ordered_results else turns
    if foreign or (tools and not caps.shows_tools):
        turns = _with_lesson(turns, form, None if caps.shows_tools else tools)
    try:
        shown = _with_calls(turns, caps) if caps.shows_calls and not foreign else _calls_in_content(turns, form)
        shown = shown if caps.shows_results else _results_from_user(shown)
        unthinking = variables.get("enable_thinking") is False
        shown = _with_reasoning(shown, caps, None if unthinking else markup.thought)
        shown, asides = in_accepted_order(shown, caps)
        text = _with_asides_placed(caps.render(shown, variables), asides)
        return _with_empty_thoughts(text, shown, caps, markup.thought) if unthinking and markup.thought else text
    except RequestError as refusal:
        if isinstance(refusal, Stopped) or len(turns) < 2:
            raise
        if not (text := caps.attempt(_plainest(turns, caps, form), variables)):
            raise
        return text


def _with_lesson(turns: list[Turn], form: Calls, tools: object) -> list[Turn]:
    """The turns with system text on what the template does not say: how to call, and any tools that are given."""
    lesson = f"You may call these tools: {as_json(tools)}\n" if tools else ""
    lesson += f"To call a tool, write the call in this form:\n{written(form, [_EXAMPLE])}"
    leading = _leading(turns)
    return [*leading, {"role": "system", "content": lesson}, *turns[len(leading) :]]


def _in_call_order(turns: list[Turn]) -> list[Turn]:
    """Sorts each run of tool results by the calls before it. Results of no known call go last."""
    ordered: list[Turn] = []
    ranks: dict[str, int] = {}
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        own = list(run)
        if are_results:
            own.sort(key=lambda turn: ranks.get(turn["tool_call_id"], math.inf))
        elif calls := [call for turn in own for call in turn.get("tool_calls", ())]:
            ranks = {call["id"]: rank for rank, call in enumerate(calls)}
        ordered += own
    return ordered


def _with_calls(turns: list[Turn], caps: TemplateCaps) -> list[Turn]:
    """The turns with their calls in the form that the template takes."""

    def fitted_id(given: str) -> str:
        if caps.needs_short_ids and not _SHORT_ID.fullmatch(given):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    def fitted_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if caps.takes_text_arguments:
            function = function | {"arguments": as_json(function["arguments"])}
        return call | {"id": fitted_id(call["id"]), "function": function}

    def fitted(turn: Turn) -> Turn:
        if turn["role"] == "tool":
            return turn | {"tool_call_id": fitted_id(turn["tool_call_id"])}
        if "tool_calls" in turn and turn["content"] and caps.misplaces_remarks:
            said = filter(None, (turn.get("reasoning_content"), turn["content"]))
            turn = turn | {"content": "", "reasoning_content": "\n\n".join(said)}
        return turn | {"tool_calls": list(map(fitted_call, turn["tool_calls"]))} if "tool_calls" in turn else turn

    if any(len(turn.get("tool_calls", ())) > 1 for turn in turns) and not caps.shows_parallel_calls:
        turns = list(_one_call_a_turn(_in_call_order(turns)))
    return list(map(fitted, turns))


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each further call of a reply gets a turn of its own, after the result of the one before it."""
    waiting: list[Turn] = []  # the next is last
    for turn in turns:
        while waiting and turn["role"] != "tool":
            yield waiting.pop()
        if calls := turn.get("tool_calls"):
            yield turn | {"tool_calls": calls[:1]}
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
        else:
            yield turn
            if waiting:
                yield waiting.pop()
    yield from reversed(waiting)


def _calls_in_content(turns: list[Turn], form: Calls) -> list[Turn]:
    """The turns with calls written as the model wrote them, so that the prompt after a reply extends it."""

    def spelt(turn: Turn) -> Turn:
        content = turn["content"] and turn["content"] + form.before
        return _without(turn, "tool_calls") | {"content": content + written(form, turn["tool_calls"])}

    return [spelt(turn) if "tool_calls" in turn else turn for turn in turns]


def _results_from_user(turns: list[Turn]) -> list[Turn]:
    return [
        {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if turn["role"] == "tool"
        else turn
        for turn in turns
    ]


def _with_reasoning(turns: list[Turn], caps: TemplateCaps, thought: Thought | None) -> list[Turn]:
    """The turns with past reasoning where the template looks for it: in a field, or before the answer."""

    def placed(turn: Turn) -> Turn:
        if field := caps.reasoning_field:
            return turn | {field: turn["reasoning_content"]}
        if thought and caps.keeps_in_content(thought.opener, thought.closer):
            return turn | {"content": thought.opener + turn["reasoning_content"] + thought.closer + turn["content"]}
        return turn

    return [placed(turn) if "reasoning_content" in turn else turn for turn in turns]


def in_accepted_order(turns: list[Turn], caps: TemplateCaps) -> tuple[list[Turn], list[tuple[str, str]]]:
    """The turns with roles that the template accepts in that order, and the asides that were put in results."""
    leading = _leading(turns)
    opening = [_merged(leading) | {"role": "system" if caps.shows_system else "user"}] if leading else []
    rest, asides = (turns[len(leading) :], []) if caps.shows_late_system else _without_system(turns[len(leading) :])
    spoken = [turn["role"] for turn in opening + rest if turn["role"] != "system"]
    if ("user" not in spoken and caps.needs_user) or (spoken[:1] not in ([], ["user"]) and caps.needs_user_first):
        opening.append(_QUESTION)
    fitted: list[Turn] = []
    for role, run in groupby(opening + rest, lambda turn: turn["role"]):
        if role == "user" and fitted and fitted[-1]["role"] == "tool" and caps.needs_answer:
            fitted.append(_ANSWER)
        own = list(run)
        fitted += [_merged(own)] if own[1:] and not any(map(_is_about_calls, own)) and caps.needs_alternation else own
    return fitted, asides


def _without_system(turns: list[Turn]) -> tuple[list[Turn], list[tuple[str, str]]]:
    """System messages become user text. After a tool result they are an aside in its turn, which is returned with it.

    A user turn there would be a new question, at which templates drop the reasoning of the calls before it.
    """
    result: list[Turn] = []
    asides = []
    for is_system, run in groupby(turns, lambda turn: turn["role"] == "system"):
        if not is_system:
            result += run
        elif not result or result[-1]["role"] != "tool":
            result += [turn | {"role": "user"} for turn in run]
        elif aside := _merged(list(run))["content"].strip():
            said = result[-1]["content"].rstrip()
            result[-1] = result[-1] | {"content": f"{said}\n\n{aside}" if said else aside}
            asides.append((result[-1]["content"].lstrip(), aside))
    return result, asides


def _with_asides_placed(text: str, asides: list[tuple[str, str]]) -> str:
    """Moves each aside out of the tag that closes its tool result, so that it is not taken for the tool's words."""
    pieces, done = [], 0
    for content, aside in asides:
        start = text.find(content, done)
        while start >= 0 and not (closer := _CLOSING_TAG.match(text, start + len(content))):
            start = text.find(content, start + len(content))
        if start < 0 or not closer:
            break
        pieces += [text[done : closer.start() - len(aside)].removesuffix("\n\n"), closer[0], "\n\n", aside]
        done = closer.end()
    return "".join([*pieces, text[done:]])


def _with_empty_thoughts(text: str, turns: list[Turn], caps: TemplateCaps, thought: Thought) -> str:
    """Keeps the empty thought that each call was made after. To drop it would have a whole tool loop computed again."""
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    calls = [i for i, turn in enumerate(replies, 1) if "tool_calls" in turn and not turn.get("reasoning_content")]
    if not calls or not (passing := caps.passing_thought(thought.opener, thought.closer)):
        return text
    header, empty = passing
    if len(pieces := text.split(header)) != len(replies) + 2:
        return text
    for index in calls:
        pieces[index] = empty + pieces[index].removeprefix(empty)
    return header.join(pieces)


def _plainest(turns: list[Turn], caps: TemplateCaps, form: Calls) -> list[Turn]:
    """Any conversation as questions and answers by turns, which every template takes."""
    leading = _leading(turns) if caps.shows_system else []
    rest = _results_from_user(_calls_in_content(turns[len(leading) :], form))
    spoken = [turn for turn in rest if turn["content"].strip()]
    runs = groupby(spoken, lambda turn: turn["role"] == "assistant")
    plain = [_merged(list(run), "assistant" if is_reply else "user") for is_reply, run in runs]
    if not plain or plain[0]["role"] != "user":
        plain.insert(0, _QUESTION)
    return [*([_merged(leading)] if leading else []), *plain]


def _leading(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))


def _merged(turns: list[Turn], role: str | None = None) -> Turn:
    return ({"role": role} if role else turns[0]) | {"content": "\n\n".join(turn["content"] for turn in turns)}


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}


def _is_about_calls(turn: Turn) -> bool:
    return turn["role"] == "tool" or "tool_calls" in turn

"""The form in which a chat template has calls written, for a template that is not of its family's usual kind."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lanewise.core.text.markup import JSON_IN_TAGS, Calls, Markup, between_placeholders
from lanewise.core.text.prompts.caps import ANSWER, ASK, TemplateCaps, caps_of, common_length
from lanewise.core.text.prompts.messages import Turn

Call = Mapping[str, Any]  # in OpenAI's form, with its arguments as an object

_LISTED = Calls('{"name": "{name}", "arguments": {arguments}}', block="<|tool_call|>[{calls}]", between=", ")  # Granite
_ARGUMENTS = {"bilby": "dingo", "galah": "potoroo", "wombat": 7319}
_CALLS: list[Call] = [
    {"id": name[:3] * 3, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
    for name in ("numbat", "quoll")
]
_TAGGED = re.compile("numbat(.*?)bilby(.*?)dingo(.*?)galah.*?wombat(.*?)7319", re.DOTALL)
_FIRST_TAG, _LAST_TAG = re.compile(r"\A\s*([^\s>]+>?)"), re.compile(r"<[^<>]*>\Z")


def fitted_markup(declared: Markup, template: str) -> Markup:
    """A family's markup, with calls in the template's form. If that cannot be told, the prompt will teach one."""
    form = declared.calls
    if "tool" not in template or declared.channels or (form and _spells(template, form)):
        return declared
    caps = caps_of(template)
    if not caps.knows_tools:
        return declared
    if not caps.shows_calls:
        found = next((known for known in (JSON_IN_TAGS, _LISTED) if known.first_tag in template), None)
    else:
        found = _form_of(caps, [ASK]) or _form_of(caps, [])
    if form and found and _outline(form) == _outline(found):
        return declared
    return replace(declared, calls=found or form or JSON_IN_TAGS)


def is_native(form: Calls, caps: TemplateCaps) -> bool:
    """Whether a template writes calls in this form, or, if it shows none, asks for it."""
    shown = form.opener + "numbat" if caps.shows_calls else form.first_tag
    return "".join(shown.split()) in "".join(caps.tool_loop.split())


def written(form: Calls, calls: Sequence[Call]) -> str:
    """Calls as a model writes them."""
    return _filled(form.block, calls=form.between.join(_call(form, call) for call in calls))


def _call(form: Calls, call: Call) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if form.argument is None:
        spelt = _bare(arguments, form.quote) if form.quote else as_json(arguments)
    else:
        spelt = "".join(
            _filled(form.argument, key=key, value=value)
            if isinstance(value, str)
            else _filled(form.json_argument or form.argument, key=key, value=as_json(value))
            for key, value in arguments.items()
        )
    return _filled(form.call, name=name, arguments=spelt, id=call.get("id", ""))


def _bare(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_bare(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else as_json(value)


def _filled(form: str, **fields: object) -> str:
    return re.sub(r"\{(\w+)\}", lambda field: str(fields.get(field[1], field[0])), form)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _spells(template: str, form: Calls) -> bool:
    """Whether a template's source plainly holds a form, which spares a start the trials."""
    source = re.sub(r"\\n?|\s", "", template)
    pieces = [form.opener, *between_placeholders(form.call + (form.argument or ""))]
    return all("".join(piece.split()) in source for piece in pieces)


def _outline(form: Calls) -> str:
    return "".join((form.opener + (form.argument or "")).split())


def _form_of(caps: TemplateCaps, later: Sequence[Turn]) -> Calls | None:
    """The form that gives just the text that the template gives for known calls before `later` turns, if any does."""
    calls = _CALLS if caps.shows_parallel_calls else _CALLS[:1]
    text = _reply(caps, "", calls, later).strip()
    if ASK["content"] in text or not (found := _arguments_of(text)):
        return None
    arguments, argument, json_argument = found
    spelt = text.replace(arguments, "{arguments}")
    for call in calls:
        spelt = spelt.replace(call["id"], "{id}").replace(call["function"]["name"], "{name}")
    if not (form := _split(spelt, len(calls))):
        return None
    after_content = _reply(caps, ANSWER["content"], calls, later).partition(ANSWER["content"])[2]
    before = after_content[: len(after_content) - len(after_content.lstrip())]
    form = replace(form, argument=argument, json_argument=json_argument, before=before)
    return form if written(form, calls) == text else None


def _reply(caps: TemplateCaps, content: str, calls: Sequence[Call], later: Sequence[Turn]) -> str:
    """What the template writes for a reply with calls where it would write another's content."""
    if caps.takes_text_arguments:
        calls = [{**call, "function": call["function"] | {"arguments": as_json(_ARGUMENTS)}} for call in calls]
    replies = ANSWER, ANSWER | {"content": content, "tool_calls": calls}
    plain, text = (caps.with_tools([ASK, reply, *later], add_generation_prompt=False) for reply in replies)
    start, _, end = plain.partition(ANSWER["content"])
    if text.startswith(start := start.rstrip()):
        text = text.removeprefix(start)
    else:  # unless the two differ in their empty reasoning, calls are in a turn of another kind
        text = text.partition(ASK["content"])[2].partition("</think>")[2]
    ending = "".join(_FIRST_TAG.findall(end))
    if ending and ending not in text:  # a reply with calls ends its turn with another tag
        return _LAST_TAG.sub("", text.rstrip())
    return text.partition(ending)[0] if ending else text


def _arguments_of(text: str) -> tuple[str, str | None, str | None] | None:
    """The known arguments as the text has them, and the forms of one that is a string and of one that is not."""
    if as_json(_ARGUMENTS) in text:
        return as_json(_ARGUMENTS), None, None
    if not (found := _TAGGED.search(text)) or (joint := found[3]).count("<") != 2:
        return None
    closer, opener = joint[: joint.rindex("<")], joint[joint.rindex("<") :]
    argument, other = (f"{opener}{{key}}{middle}{{value}}{closer}" for middle in (found[2], found[4]))
    return opener + text[found.end(1) : found.end()] + closer, argument, None if other == argument else other


def _split(spelt: str, count: int) -> Calls | None:
    """Tells what belongs to each call from what stands between two, and around all."""
    start, *rests = spelt.split("{name}")
    if len(rests) != count or any(rest.count("{arguments}") != 1 for rest in rests) or "{id}" in start:
        return None
    (middle, _, joint), end = rests[0].partition("{arguments}"), rests[-1].partition("{arguments}")[2]
    if count == 1:
        return Calls(spelt, alone=start.startswith("{")) if start else None
    if not (opener := re.search(r"[<\[{].*", start[len(start) - common_length(start[::-1], joint[::-1]) :], re.DOTALL)):
        return None
    joint = joint.removesuffix(opener[0])
    closer = re.sub(r"[^>\]}]*\Z", "", end[: common_length(joint, end)])
    return Calls(
        f"{opener[0]}{{name}}{middle}{{arguments}}{closer}",
        block=f"{start.removesuffix(opener[0])}{{calls}}{end.removeprefix(closer)}",
        between=joint.removeprefix(closer),
    )

"""What a chat template does with each kind of message, found by trying it: templates do not say."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from lanewise.core.text.prompts.messages import Turn
from lanewise.core.text.prompts.template import attempt, render

PROBE = "zyzzyva"  # in no template's own wording
ASK, ANSWER = {"role": "user", "content": "Which quokka?"}, {"role": "assistant", "content": "That quokka."}
_SYSTEM = {"role": "system", "content": PROBE}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "numbat", "description": "A tool.", "parameters": _PARAMETERS}}]
_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # in place of a tokenizer's
_NO_TOOLS: Sequence[dict[str, Any]] = ({"tools": None, "documents": None}, {}, {"functions": ""})


class TemplateCaps:
    """What one chat template can do. Each property tries it once.

    In `variables`, `tools` stands for whichever variable this template takes them in.
    """

    def __init__(self, template: str) -> None:
        self.template = template

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        return render(self.template, self._variables(turns, variables))

    def attempt(self, turns: Sequence[Turn], variables: Mapping[str, Any] = _NAMED_TOKENS) -> str:
        """Render these turns. The text is empty if the template refuses."""
        return attempt(self.template, self._variables(turns, _NAMED_TOKENS | dict(variables)))

    def with_tools(self, turns: Sequence[Turn], **variables: Any) -> str:
        """An attempt with a tool declared."""
        return self.attempt(turns, {"tools": TOOLS, **variables})

    def _variables(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(variables)
        tools = _tools_as(self._tools_variable or "tools", listed) if (listed := given.pop("tools", None)) else {}
        turns = _in_parts(turns) if self._takes_only_parts else turns
        return {"add_generation_prompt": True, **self._no_tools, **given, **tools, "messages": turns}

    def _ask(self, variables: Mapping[str, Any]) -> str:
        return attempt(self.template, {**_NAMED_TOKENS, "add_generation_prompt": True, "messages": [ASK], **variables})

    @cached_property
    def _no_tools(self) -> dict[str, Any]:
        """How it is told that there are none. Most take transformers' way."""
        return next(filter(self._ask, _NO_TOOLS), _NO_TOOLS[0])

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether it shows content only as a list of parts, as some for models that see images do."""
        if "image" not in self.template or ASK["content"] in self._ask(self._no_tools):
            return False
        return ASK["content"] in self._ask(self._no_tools | {"messages": _in_parts([ASK])})

    @cached_property
    def _tools_variable(self) -> str | None:
        names = (name for name in ("tools", "xml_tools", "available_tools", "functions") if name in self.template)
        return next((name for name in names if "numbat" in self._ask(self._no_tools | _tools_as(name, TOOLS))), None)

    @property
    def shows_tools(self) -> bool:
        return self._tools_variable is not None

    @cached_property
    def knows_tools(self) -> bool:
        """Whether it has a place for tools, for calls or for their results."""
        return self.shows_tools or self.shows_calls or "'tool'" in self.template.replace('"', "'")

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Whether it wants a call's arguments as JSON text, and not as an object."""
        as_object, as_text = (self.with_tools(exchange(PROBE, text=text)) for text in (False, True))
        spelt = json.dumps({"key": PROBE})
        return spelt in as_text and (not as_object or str({"key": PROBE}) in as_object)

    def exchange(self, *values: str, id_length: int = 9) -> list[Turn]:
        """A question, a call for each value, and their results, as this template takes them."""
        return exchange(*values, text=self.takes_text_arguments, id_length=id_length)

    @cached_property
    def tool_loop(self) -> str:
        """A prompt with a tool, a call and its result."""
        return self.with_tools(self.exchange(PROBE))

    @property
    def shows_calls(self) -> bool:
        return PROBE in self.tool_loop

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return PROBE in self.with_tools(self.exchange("other", PROBE))

    @cached_property
    def shows_results(self) -> bool:
        _, calls, result = self.exchange("other")
        return PROBE in self.with_tools([ASK, calls if self.shows_calls else ANSWER, result | {"content": PROBE}])

    @cached_property
    def needs_short_ids(self) -> bool:
        """Whether a call's id must be nine letters and digits."""
        return self.shows_calls and not self.with_tools(self.exchange(PROBE, id_length=29))

    @cached_property
    def needs_answer(self) -> bool:
        """Whether a reply must come between a tool's result and the next question."""
        return self.shows_calls and not self.with_tools([*self.exchange(PROBE), ASK])

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field of a message that it reads past reasoning from."""
        _, calls, result = self.exchange("other")
        for name in ("reasoning_content", "thinking", "reasoning"):
            endings = [[calls | {name: PROBE}, result], [ANSWER | {name: PROBE}]] if name in self.template else []
            if any(PROBE in self.with_tools([ASK, *ending], enable_thinking=True) for ending in endings):
                return name
        return None

    @cached_property
    def misplaces_remarks(self) -> bool:
        """Whether content beside reasoning and calls is refused, or shown only after the calls' results."""
        _, calls, result = self.exchange("other")
        if not (self.reasoning_field and self.shows_calls):
            return False
        text = self.with_tools([ASK, calls | {"content": PROBE, self.reasoning_field: "Hm."}, result])
        return not text or PROBE in text.partition(result["content"])[2]

    @lru_cache  # noqa: B019
    def keeps_in_content(self, opener: str, closer: str) -> bool:
        """Whether a past reply's content is shown whole, though it starts with reasoning in these tags."""
        content = f"{opener}{PROBE}{closer}{ANSWER['content']}"
        return content in self.attempt([ASK, ANSWER | {"content": content}, ASK])

    @lru_cache  # noqa: B019
    def passing_thought(self, opener: str, closer: str) -> tuple[str, str] | None:
        """A reply's header and an empty thought, if with thinking off a call has one until the next question."""
        asked = self.attempt([ASK], {"enable_thinking": False, "add_generation_prompt": False})
        prompt = self.attempt([ASK], {"enable_thinking": False})
        header, found, rest = prompt.removeprefix(asked).partition(opener.strip())
        if not (header.strip() and found and rest.strip() == closer.strip()):
            return None
        loop = self.exchange(PROBE)
        now, later = (self.with_tools(turns, enable_thinking=False) for turns in (loop, [*loop, ANSWER, ASK]))
        call, later_call = (text.partition(header)[2].partition(PROBE)[0] for text in (now, later))
        return (header, found + rest) if later_call and call == found + rest + later_call else None

    @cached_property
    def shows_system(self) -> bool:
        return PROBE in self.attempt([_SYSTEM, ASK])

    @cached_property
    def shows_late_system(self) -> bool:
        """Whether it shows a system message further on, in its place. Some move it to the top."""
        return PROBE in self.attempt([ASK, ANSWER, _SYSTEM, ASK]).partition(ANSWER["content"])[2]

    @cached_property
    def needs_user(self) -> bool:
        return PROBE not in self.attempt([_SYSTEM])

    @cached_property
    def needs_user_first(self) -> bool:
        return not self.attempt([ANSWER, ASK])

    @cached_property
    def needs_alternation(self) -> bool:
        return not self.attempt([ASK, ASK])

    @cached_property
    def framing(self) -> str:
        """What it writes around messages of each kind, without what it says about tools."""
        chat = self.attempt([_SYSTEM, ASK, ANSWER, ASK], {"enable_thinking": False})
        return chat + self.tool_loop.partition(ASK["content"])[2]


caps_of = lru_cache(maxsize=32)(TemplateCaps)


def exchange(*values: str, text: bool, id_length: int = 9) -> list[Turn]:
    calls, results = [], []
    for index, value in enumerate(values):
        arguments, call_id = {"key": value}, "id".ljust(id_length, str(index))
        function = {"name": "numbat", "arguments": json.dumps(arguments) if text else arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "name": "numbat", "content": "Done."})
    return [ASK, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differing, min(len(one), len(other)))


def _in_parts(turns: Sequence[Turn]) -> list[Turn]:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def _tools_as(variable: str, tools: Any) -> dict[str, Any]:
    return {variable: json.dumps(tools, ensure_ascii=False, indent=2) if variable == "functions" else tools}

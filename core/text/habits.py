"""What a chat template does with each kind of message, found by trying it: templates do not say."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, proxy

from lanewise.core.errors import RequestError
from lanewise.core.text.messages import Turn
from lanewise.core.text.template import render
from lanewise.core.text.tokenizer import Tokenizer

_PROBE = "zyzzyva"  # in no template's own wording
_ASK, _ANSWER = {"role": "user", "content": "Which quokka?"}, {"role": "assistant", "content": "That quokka."}
_TOOL = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}


class Habits:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def render(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        defaults = {**self._tokenizer.named_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        return render(self._tokenizer.chat_template or "", {**defaults, **variables, "messages": turns})

    def attempt(self, turns: list[Turn], variables: Mapping[str, Any] = {}) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(turns, variables)
        except RequestError:
            return ""

    @cached_property
    def shows_tools(self) -> bool:
        return _PROBE in self.attempt([_ASK], {"tools": [{"type": "function", "function": _TOOL}]})

    @cached_property
    def shows_calls(self) -> bool:
        call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        return _PROBE in self.attempt([_ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, _ASK])

    @cached_property
    def shows_system(self) -> bool:
        return _PROBE in self.attempt([{"role": "system", "content": _PROBE}, _ASK])

    @cached_property
    def shows_late_system(self) -> bool:
        """In its place, that is. Some move it to the top."""
        text = self.attempt([_ASK, _ANSWER, {"role": "system", "content": _PROBE}, _ASK])
        return _PROBE in text.partition(_ANSWER["content"])[2]

    @cached_property
    def needs_user(self) -> bool:
        return _PROBE not in self.attempt([{"role": "system", "content": _PROBE}])

    @cached_property
    def needs_alternation(self) -> bool:
        return not self.attempt([_ASK, _ASK])

    @cached_property
    def reply_header(self) -> tuple[tuple[int, ...], int]:
        """The tokens that start every reply, new or old, and how many of them are never a prompt's last.

        Replies that start in different ways show which tokens may merge with what follows them.
        """
        encode = self._tokenizer.encode_quoted
        shared, shortest = [], []
        for thinking in (False, True):
            variables = {"enable_thinking": thinking}
            asked = encode(self.attempt([_ASK], variables | {"add_generation_prompt": False}))
            prompt = encode(self.attempt([_ASK], variables))
            replies = [{"role": "assistant", "content": start + "x"} for start in ("", " ", "\n\n", "<", ".")]
            later = [encode(self.attempt([_ASK, reply, _ASK], variables)) for reply in replies]
            end = min(common_length(prompt, tokens) for tokens in later)
            start = max(0, min(common_length(prompt, asked), end - 1))  # a reply may have no header but the turn's end
            shared.append(prompt[start:end])
            shortest.append(len(prompt) - start)
        header = tuple(shared[0][: common_length(*shared)])
        return header, min(len(header), min(shortest) - 1)


_known: WeakKeyDictionary[Tokenizer, Habits] = WeakKeyDictionary()


def habits_of(tokenizer: Tokenizer) -> Habits:
    return _known.setdefault(tokenizer, Habits(proxy(tokenizer)))


def common_length(one: list[int], other: list[int]) -> int:
    differing = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differing, min(len(one), len(other)))

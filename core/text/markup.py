"""How a model writes reasoning and tool calls. A family declares it; the parser and the grammars follow from it.

Everything is spelt as the chat template writes it, whitespace included.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

_PLACEHOLDER = re.compile(r"\{(?:calls|name|arguments|key|value)\}")
ID = "{id}"  # in a call, after its name: letters and digits that the model makes up
_TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class Marker:
    """A tag and the whitespace around it, which belongs to the tag and not to the text on either side."""

    before: str
    tag: str
    after: str

    @classmethod
    def of(cls, text: str) -> "Marker":
        return cls(*text.partition(text.strip())) if text.strip() else cls(text, "", "")


@dataclass(frozen=True)
class Thought:
    opener: str  # such as "<think>\n"
    closer: str  # such as "\n</think>\n\n"
    answer: str = ""  # the header of the content, for a model that replies in channels
    content_tags: tuple[str, str] | None = None  # that the model may put around the content after its reasoning


@dataclass(frozen=True)
class Calls:
    call: str  # around {name} and {arguments}, and perhaps with an {id}
    argument: str | None = None  # around {key} and {value}, where a string is raw; None if {arguments} is a JSON object
    json_argument: str | None = None  # the same for values that are not strings, if it differs
    block: str = "{calls}"  # around all the calls of a reply
    before: str = ""  # parts them from content
    between: str = ""
    alone: bool = False  # a call is the whole reply, and the same text further on is content
    ordered_results: bool = False  # results name no call, so they must stand in the order of the calls
    quote: str = ""  # if set, {arguments} is JSON with bare keys, and with raw strings between two of these

    @cached_property
    def opener(self) -> str:
        """From the start of the first call to its name."""
        return between_placeholders(self.block)[0] + between_placeholders(self.call)[0]

    @cached_property
    def head(self) -> str:
        """The end of the opener, after the whole tags that wrap calls: `<function=`, for example."""
        return re.sub(rf"\A(?:{_TAG}|\s)+", "", self.opener)

    @cached_property
    def wrappers(self) -> tuple[str, ...]:
        """The whole tags before the head."""
        return tuple(re.findall(_TAG, self.opener.removesuffix(self.head)))

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """The tags after the last call's arguments."""
        end = between_placeholders(self.call)[-1] + between_placeholders(self.block)[-1]
        return tuple(re.findall(rf"{_TAG}|[^\s<\[\]}}]+", end.split(f'{ID}"')[-1]))

    @cached_property
    def first_tag(self) -> str:
        return (self.wrappers or self.opener.split())[0]

    @cached_property
    def starts(self) -> tuple[str, ...]:
        """The tags that give a call away, even if its opener is missing. Text without them has no call's markup."""
        if self.alone:
            return (self.first_tag,)
        inner = self.head if self.head.startswith("<") else between_placeholders(self.argument or "")[0]
        return tuple(dict.fromkeys([self.first_tag, *inner.split()[:1], *self.closers[-1:]]))


@dataclass(frozen=True)
class Markup:
    thought: Thought | None = None
    calls: Calls | None = None
    ends: tuple[str, ...] = ()  # texts that end a turn, be they one token or spelt out
    tail: str = ""  # whitespace before the end of a turn
    taught: bool = False  # the model can learn its calls from the prompt, though its template has no place for tools

    @property
    def channels(self) -> bool:
        """Whether a reply is a run of messages, each with a header that names its channel."""
        return bool(self.thought and self.thought.answer)

    def holds(self, token: str) -> bool:
        """Whether a token is part of the markup, so that replies must show it."""
        forms = [form for part in (self.thought, self.calls) if part for form in vars(part).values()]
        return any(token in form for form in forms if isinstance(form, str))


@dataclass(frozen=True)
class Opening:
    """Where a prompt leaves the reply."""

    part: Literal["reasoning", "content", "either"] = "content"  # in either, reasoning needs its opener
    framing: str = ""  # whitespace that still belongs to the prompt's last tag


ChooseMarkup = Callable[[str], Markup]  # given the source of the model's chat template


def no_markup(template: str) -> Markup:
    return Markup()


def between_placeholders(form: str) -> list[str]:
    return _PLACEHOLDER.split(form)


# Forms that many families share.
THINK = Thought("<think>\n", "\n</think>\n\n")
JSON_IN_TAGS = Calls(
    '<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>', before="\n", between="\n"
)
FUNCTION_TAGS = Calls(
    call="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    argument="<parameter={key}>\n{value}\n</parameter>\n",
    before="\n\n",
    between="\n",
)

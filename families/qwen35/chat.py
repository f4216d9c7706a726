"""Qwen3.5's replies: reasoning that the prompt opens, and calls with a tag for each argument."""

from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Calls, Markup

_TAGGED = Calls(
    call="<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    argument="<parameter={key}>\n{value}\n</parameter>\n",
    before="\n\n",
    between="\n",
)


def markup(template: str) -> Markup:
    """Some publishers give their files Qwen3's template, which asks for calls in JSON."""
    return Markup(THINK, _TAGGED if "<function=" in template else JSON_IN_TAGS)

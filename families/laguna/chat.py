"""Laguna's text: how it is split before merging, and how replies hold reasoning and calls."""

from lanewise.core.text.byte_level import PreTokenizer, words
from lanewise.core.text.markup import Calls, Markup, Thought
from lanewise.core.text.vocabulary import Conventions
from lanewise.families.laguna.template import TEMPLATE

_LINE = r"(?:\r?\n)+(?:[^\r\n]+|\r(?!\n))*"  # line breaks go with the text after them, so none merges with a colon

CONVENTIONS = Conventions(PreTokenizer((_LINE, words(r"\p{L}", r"\p{N}")), adds_bos=True), TEMPLATE)


def markup(template: str) -> Markup:
    """The templates of XS end a line after most tags, and that of S after none."""
    gap = "" if "</arg_key>" in template and not any(f"</arg_key>{end}" in template for end in ("\n", r"\n")) else "\n"
    return Markup(
        Thought(f"<think>{gap}", f"{gap}</think>{gap}"),
        Calls(
            call="<tool_call>{name}" + gap + "{arguments}</tool_call>",
            argument="<arg_key>{key}</arg_key>" + gap + "<arg_value>{value}</arg_value>" + gap,
            before=gap,
            between=gap,
        ),
        ends=("</assistant>",),
        tail=gap,
    )

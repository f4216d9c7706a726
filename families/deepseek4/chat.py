"""DeepSeek-V4's text: how it is split before merging, reasoning that the prompt opens, and calls in DSML."""

from lanewise.core.text.byte_level import PreTokenizer
from lanewise.core.text.markup import Calls, Markup, Thought
from lanewise.core.text.vocabulary import Conventions

DSML = "\uff5cDSML\uff5c"

_MARKUP = Markup(
    Thought("<think>", "</think>"),
    Calls(
        block=f"<{DSML}tool_calls>\n{{calls}}</{DSML}tool_calls>",
        call=f'<{DSML}invoke name="{{name}}">\n{{arguments}}</{DSML}invoke>\n',
        argument=f'<{DSML}parameter name="{{key}}" string="true">{{value}}</{DSML}parameter>\n',
        json_argument=f'<{DSML}parameter name="{{key}}" string="false">{{value}}</{DSML}parameter>\n',
        before="\n\n",
        ordered_results=True,
    ),
)

_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)

CONVENTIONS = Conventions(PreTokenizer(_SPLITS))


def markup(template: str) -> Markup:
    return _MARKUP

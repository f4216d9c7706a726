"""Google's Gemma 4, dense or with experts, without its towers for images and sound."""

from lanewise.core.family import Family
from lanewise.core.text.markup import Calls, Markup, Thought
from lanewise.families.gemma4.loader import load
from lanewise.families.gemma4.shapes import SYNTHETIC

_MARKUP = Markup(
    Thought("<|channel>thought\n", "<channel|>"),
    Calls("<|tool_call>call:{name}{arguments}<tool_call|>", quote='<|"|>'),
    ends=("<turn|>", "<|tool_response>"),
)

FAMILY = Family(
    "gemma4",
    architectures=("gemma4",),
    model_types=("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
    load=load,
    markup=lambda template: _MARKUP,
    synthetic=SYNTHETIC,
)

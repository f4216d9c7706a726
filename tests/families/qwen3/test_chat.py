from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup
from lanewise.families.qwen3 import FAMILY
from tests.support.chat_templates import JSON


def test_only_a_model_whose_template_knows_reasoning_reasons():
    assert FAMILY.markup(JSON) == Markup(THINK, JSON_IN_TAGS)
    assert FAMILY.markup(JSON.replace("think>", "")) == Markup(None, JSON_IN_TAGS)

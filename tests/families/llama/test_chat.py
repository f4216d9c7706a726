from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup
from lanewise.families.llama import FAMILY
from tests.support.chat_templates import BARE, JSON, PLAIN, TAGGED


def test_the_template_says_how_a_model_writes_its_replies():
    assert FAMILY.markup(PLAIN) == Markup()
    assert FAMILY.markup(JSON) == Markup(THINK, JSON_IN_TAGS)
    assert FAMILY.markup(BARE).calls.opener == '{"name": "'


def test_an_unknown_form_of_call_is_not_taken_for_a_known_one():
    assert FAMILY.markup(TAGGED).calls is None

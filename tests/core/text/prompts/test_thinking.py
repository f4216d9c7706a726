import pytest

from lanewise.core.text.chat import Chat
from lanewise.families.llama.chat import markup as llama
from tests.support import chat_templates as templates
from tests.support.chat_forms import ASK, REASONING_FORMS, rendered, thought_tags
from tests.support.chat_models import chat_tokenizer
from tests.support.requests import request_for

WAYS = {
    "field": lambda effort: Chat([ASK], effort=effort),
    "variable": lambda effort: Chat([ASK], {"reasoning_effort": effort}),
}


def checking(*efforts):
    check = (
        f"{{% if reasoning_effort not in {list(efforts)} %}}{{{{ raise_exception('No such effort.') }}}}{{% endif %}}"
    )
    return "{% if reasoning_effort is defined %}" + check + "{{ reasoning_effort }}{% endif %}:" + templates.TAGGED


def prompted(template, chat):
    tokenizer = chat_tokenizer(template, llama)
    request = request_for(tokenizer, chat)
    return tokenizer.decode(request.prompt), request.thinking


@pytest.mark.parametrize("form", REASONING_FORMS)
@pytest.mark.parametrize("way", WAYS)
def test_an_effort_turns_thinking_on_unless_it_is_turned_off(form, way):
    opener, closer = thought_tags(form)
    assert rendered(form, WAYS[way]("low")).rstrip().endswith(opener)
    assert rendered(form, WAYS[way]("none")).rstrip().endswith(closer)
    assert rendered(form, Chat([ASK], {"enable_thinking": False}, effort="low")).rstrip().endswith(closer)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("effort", "given"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("ultra", "xhigh"), ("deep", "deep"), ("auto", "")],
)
def test_an_effort_that_the_template_refuses_becomes_its_neighbour(way, effort, given):
    text, thinking = prompted(checking("low", "medium", "xhigh", "deep"), WAYS[way](effort))
    assert (text.partition(":")[0], thinking.budget) == (given, None)


@pytest.mark.parametrize("way", WAYS)
def test_an_effort_without_a_neighbour_is_a_budget(way):
    text, thinking = prompted(checking("deep"), WAYS[way]("low"))
    assert (text.partition(":")[0], thinking.budget) == ("", 2048)


@pytest.mark.parametrize(("effort", "hard"), [("low", False), ("medium", False), ("high", True), ("max", True)])
def test_an_effort_that_the_template_overlooks_becomes_its_neighbour_too(effort, hard):
    text, _ = prompted(
        "{{ 'Think hard.' if reasoning_effort == 'high' }}" + templates.TAGGED, Chat([ASK], effort=effort)
    )
    assert text.startswith("Think hard.") == hard


@pytest.mark.parametrize("template", [templates.PLAIN, templates.PLAIN + "<think></think>"])
@pytest.mark.parametrize("fields", [{"thinking": True}, {"effort": "high"}, {"reasoning_budget": 9}])
def test_a_model_that_cannot_reason_answers_without(template, fields):
    assert prompted(template, Chat([ASK], **fields)) == prompted(template, Chat([ASK]))


def test_a_template_that_asks_for_reasoning_in_words_gets_no_empty_reasoning():
    on, off = (prompted(templates.LISTED, Chat([ASK], thinking=thinking))[0] for thinking in (True, False))
    assert "Reason in" in on
    assert off == prompted(templates.LISTED, Chat([ASK]))[0]

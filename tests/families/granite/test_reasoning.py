import pytest

from lanewise.core.text.markup import Opening
from lanewise.core.text.replies.parser import ReplyParser, joined
from lanewise.core.text.replies.parts import Content, Reasoning
from lanewise.families.granite import markup


@pytest.mark.parametrize(
    ("answer", "content"),
    [
        ("<response>Paris.</response>", "Paris."),
        ("\n<response>a < b, and </response> ends it</response>", "a < b, and </response> ends it"),
        ("<response>Paris.", "Paris."),
        ("Write <response>it</response>", "Write <response>it</response>"),
    ],
)
@pytest.mark.parametrize("step", [1, 3, 99])
def test_the_tags_around_an_answer_are_not_content(answer, content, step):
    text, parser = f"<think>Easy.</think>{answer}", ReplyParser(markup("</think>"), opening=Opening("either"))
    parts = [part for at in range(0, len(text), step) for part in parser.feed(text[at : at + step])]
    assert joined(parts + parser.finish()) == [Reasoning("Easy."), Content(content)]


def test_without_reasoning_the_tags_are_the_answers_own():
    text, parser = "<response>200</response>", ReplyParser(markup("</think>"), opening=Opening("either"))
    assert joined(parser.feed(text) + parser.finish()) == [Content(text)]

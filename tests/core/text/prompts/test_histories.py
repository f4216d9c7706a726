"""What clients leave in a history is read if it is text, and otherwise becomes a note."""

import base64

import pytest

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.messages import note_for, plain_turns
from lanewise.core.text.prompts.prompt import encode_prompt
from lanewise.families.llama.chat import markup as llama
from tests.support import chat_templates as templates
from tests.support.chat_forms import ASK, WEATHER
from tests.support.chat_models import chat_tokenizer

SAID, IMAGE = {"type": "text", "text": "Said."}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
CODED = base64.b64encode(b"Said.").decode()


def turn_of(**message):
    return plain_turns(Chat([ASK, {"role": "user"} | message]), None)[1]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ([SAID, {"type": "text", "text": ""}, "More."], "Said.\nMore."),
        (SAID, "Said."),
        (None, ""),
        (7, "7"),
        ({"ok": True}, '{"ok": true}'),
        ([{"type": "output_text", "text": "Said."}], "Said."),
        ([{"type": "refusal", "refusal": "Said."}], "Said."),
        ([{"type": "tool_result", "content": [SAID]}], "Said."),
        ([{"type": "document", "source": {"type": "text", "data": "Said."}}], "Said."),
        ([{"type": "document", "source": {"type": "content", "content": [SAID]}}], "Said."),
        ([{"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": CODED}}], "Said."),
        ([{"type": "file", "file": {"file_data": f"data:text/csv;base64,{CODED}"}}], "Said."),
        ([{"type": "file", "file": {"file_data": f"data:application/pdf;base64,{CODED}"}}], note_for("file")),
        ([SAID, IMAGE], "Said.\n" + note_for("image_url")),
        ([{"type": "redacted_thinking", "data": "x"}, SAID], "Said."),
    ],
)
def test_content_is_read_or_noted(content, text):
    assert turn_of(content=content)["content"] == text


def test_an_image_is_refused_only_in_a_lone_question():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [SAID, IMAGE]}]
    with pytest.raises(RequestError, match="image_url") as refusal:
        plain_turns(Chat(messages), None)
    assert refusal.value.field == "messages[1].content[1]"
    assert note_for("image_url") in plain_turns(Chat(messages, tools=[WEATHER]), None)[1]["content"]


@pytest.mark.parametrize(
    ("role", "turn"),
    [("model", ("assistant", "Said.")), ("function", ("tool", "Said.")), ("critic", ("user", "critic: Said."))],
)
def test_another_vendors_role_becomes_the_nearest(role, turn):
    plain = turn_of(role=role, content="Said.")
    assert (plain["role"], plain["content"]) == turn


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"function_call": {"name": "f", "arguments": '{"a": 1}'}}, {"a": 1}),
        ({"tool_calls": [{"type": "custom", "custom": {"name": "f", "input": "x"}}]}, {"input": "x"}),
        ({"tool_calls": [{"type": "f", "f": {"query": "x"}}]}, {"query": "x"}),
        ({"tool_calls": [{"function": {"name": "f", "arguments": [1]}}]}, {"arguments": [1]}),
    ],
)
def test_a_call_of_any_kind_is_paired_with_its_result(fields, arguments):
    _, reply, result = plain_turns(Chat([ASK, {"role": "assistant"} | fields, {"role": "tool", "content": ""}]), None)
    (call,) = reply["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": arguments}
    assert (result["tool_call_id"], result["name"]) == (call["id"], "f")


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
@pytest.mark.parametrize(
    "given",
    [
        {"reasoning_content": "So."},
        {"thinking": "So."},
        {"thinking_blocks": [{"type": "thinking", "thinking": "So."}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "So."}, {"type": "reasoning.encrypted"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "So."}]}, SAID]},
    ],
)
def test_past_reasoning_reaches_the_field_that_the_template_reads(field, given):
    tokenizer = chat_tokenizer(templates.JSON.replace("reasoning_content", field), llama)
    tokens = encode_prompt(tokenizer, Chat([ASK, {"role": "assistant", "content": "Said."} | given, ASK]))
    assert "<think>\nSo.\n</think>\n\nSaid.<|im_end|>" in tokenizer.decode(tokens)

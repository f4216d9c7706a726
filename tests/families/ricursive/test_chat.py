"""Replies whose markers are ordinary text. The shared tests of chats and grammars also run on this family's markup."""

import json

import pytest

from lanewise.core.client.chats import reply_parser
from lanewise.core.family import tokenizer_of
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.text.chat import Tool
from lanewise.verify.tracing import solo
from tests.support.chat_forms import Said, as_the_template_writes, asking, parser_for, parts_of
from tests.support.chat_models import CONTROL, chat_backend, chat_model
from tests.support.chat_templates import real_template
from tests.support.files import edited
from tests.support.requests import request_for

CALLS = [("weather", {"city": "Zürich </tool_call>", "days": [1]}), ("clock", {})]
WRITTEN = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(given, ensure_ascii=False)}}}\n</tool_call>'
    for name, given in CALLS
)
REPLIES = {
    "Use <think> or <tool": Said(content="Use <think> or <tool"),
    "<think>\n\nHm </thin\n\n</think>\n\nYes.\n": Said("\nHm </thin\n", "\nYes.\n"),
    f"<think>\nLook.\n</think>\nWait.\n\n{WRITTEN}": Said("Look.", "Wait.\n", CALLS),
    f"<think>\nLook.\n</think>\n\n{WRITTEN}": Said("Look.", "", CALLS),
    WRITTEN: Said(calls=CALLS),
}


@pytest.mark.parametrize("text", REPLIES, ids=range(len(REPLIES)))
def test_a_reply_parses_alike_at_every_split_and_comes_back_as_the_same_text(text):
    for pieces in (*((text[:cut], text[cut:]) for cut in range(len(text))), text):
        assert Said.of(parts_of(parser_for("ricursive", asking()), *pieces)) == REPLIES[text]
    assert as_the_template_writes("ricursive", asking(), REPLIES[text]) == text


def test_a_gguf_splits_text_as_cl100k_does_adds_no_bos_and_stops_on_both_ids(tiny):
    keys = {
        "model": "gpt2",
        "pre": "dbrx",
        "tokens": [*"1234", "12", "123", "1234", "<|endoftext|>", "<|im_end|>"],
        "token_type": [1] * 7 + [3] * 2,
        "merges": ["1 2", "12 3", "123 4"],
        "bos_token_id": 7,
        "eos_token_id": 8,
    }
    tokenizer = tokenizer_of(edited(tiny, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}))
    assert (tokenizer.encode("1234"), tokenizer.stop_ids) == ([5, 3], {7, 8})


def test_a_random_model_is_held_to_a_schema_and_to_a_required_call(tmp_path):
    folder = chat_model(tmp_path, "ricursive", real_template("ricursive/release/chat_template.jinja"))
    chat_backend(CONTROL, markers=()).save(str(folder / "tokenizer.json"))
    lanes = assemble(Options(str(folder), device="cpu", context=1024, parallel=1, no_drafts=True))
    schema = {"type": "object", "properties": {"on": {"const": 1}}, "required": ["on"], "additionalProperties": False}

    def said(**fields):
        chat = asking(reasoning_budget=6, **fields)
        request = request_for(lanes.tokenizer, chat, {"seed": 1, "max_tokens": 200})
        pieces = map(lanes.tokenizer.piece, solo(lanes, [request])[0].tokens)
        return Said.of(
            parts_of(reply_parser(lanes.tokenizer, chat, request), b"".join(pieces).decode(errors="replace"))
        )

    assert json.loads(said(tools=(), schema=schema).content) == {"on": 1}
    lamp = Tool("lamp", "", schema, strict=True)
    assert said(tools=[lamp], tool_choice=lamp, parallel_calls=False).calls == [("lamp", {"on": 1})]

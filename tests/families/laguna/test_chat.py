import json
from dataclasses import replace
from itertools import product

import pytest

from lanewise.core.client.chats import reply_parser
from lanewise.core.family import tokenizer_of
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.template import render
from lanewise.core.text.replies.reply import ReplyText
from lanewise.families.laguna.template import TEMPLATE
from tests.support.chat_forms import ASK, Said, asking, parts_of
from tests.support.files import edited
from tests.support.models import FIXTURES
from tests.support.requests import request_for

FOLDER = FIXTURES / "laguna"
FILES = [FOLDER / "tiny-laguna.gguf", FOLDER / "tiny-laguna-kquant.gguf"]
needs_fixtures = pytest.mark.skipif(not FOLDER.exists(), reason="the fixtures are not beside this checkout")

VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": [":", "Ċ", "č", ":Ċ", "ĊĊ", ":č"],  # Ċ and č spell \n and \r
    "tokenizer.ggml.merges": [": Ċ", ": č", "Ċ Ċ"],
}
CALLS = [
    {"function": {"name": "weather", "arguments": {"city": " Zürich\n", "days": [1, "é"], "hot": None}}},
    {"function": {"name": "clock", "arguments": {}}},
]
SYSTEMS = [[], *([{"role": "system", "content": text}] for text in (" Be brief. \n", " ", "", None))]
REPLIES = [
    {"content": " Fine.\n"},
    {"content": None, "tool_calls": CALLS, "reasoning_content": "\nLook. "},
    {"content": "So.", "tool_calls": CALLS[1:], "reasoning": "", "reasoning_content": "unseen"},
    {"content": "<think>\nHm\n</think>\n\nYes</assistant>"},
    {"content": "</think>a</think>b</assistant>\n", "reasoning": " "},
    {"content": "<think> \n</think>"},
]
TOOLS = [{"type": "function", "function": {"name": name, "description": "<é>"}} for name in ("weather", "clock")]


@needs_fixtures
@pytest.mark.parametrize("pre", ["laguna", "default", None])
def test_the_tokenizer_gives_the_recorded_ids_whatever_the_file_calls_its_splitting(pre):
    tokenizer = tokenizer_of(edited(FILES[0], {"tokenizer.ggml.pre": pre}))
    for case in json.loads((FOLDER / "tokenizer_cases.json").read_text()):
        assert tokenizer.encode_quoted(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]


@needs_fixtures
@pytest.mark.parametrize("file", FILES, ids=["llama.cpp", "lucebox"])
def test_a_prompt_has_one_bos_and_its_reply_ends_on_the_token_or_its_text(file):
    tokenizer = tokenizer_of(edited(file))
    request = request_for(tokenizer, Chat([ASK]))
    assert (request.prompt[0], request.prompt.count(2), tokenizer.encode("a")[0]) == (2, 1, 2)
    assert tokenizer.stop_ids == {2, 24}

    text = ReplyText(tokenizer, request.ends)
    spelt = [token for character in "Hi</assistant>" for token in tokenizer.encode_fragment(character)]
    assert ("".join(map(text.push, spelt)), text.stopped) == ("Hi", "</assistant>")


def test_a_line_break_merges_with_nothing_before_it(tiny):
    tokenizer = tokenizer_of(edited(tiny, VOCABULARY))
    assert [tokenizer.encode_quoted(text) for text in (":\n\n:", ":\r\n")] == [[0, 4, 0], [0, 2, 1]]


@pytest.mark.parametrize(
    ("found", "replaced"),
    [
        (None, True),
        ("{% include 'chat_template.jinja' %}", True),
        ('{#- moved -#}\n{%- include "v5/chat_template.jinja" -%}\n', True),
        ("{# a #}{{ messages }}{# b #}", False),
    ],
)
def test_a_file_without_a_template_of_its_own_gets_ours(tiny, found, replaced):
    tokenizer = tokenizer_of(edited(tiny, VOCABULARY | {"tokenizer.chat_template": found}))
    assert tokenizer.chat_template == (TEMPLATE if replaced else found)


@needs_fixtures
@pytest.mark.parametrize(("model", "gap"), [("XS.2", "\n"), ("XS-2.1", "\n"), ("S-2.1", "")])
def test_each_published_template_has_its_replies_read_as_it_writes_them(model, gap):
    template = (FOLDER / f"poolside-Laguna-{model}.jinja").read_text("utf-8")
    tokenizer, chat = tokenizer_of(edited(FILES[1], {"tokenizer.chat_template": template})), asking(thinking=True)
    said = Said("Look.", "Wait.", [("weather", {"city": " 007\n", "days": [1]}), ("clock", {})])
    request = request_for(tokenizer, chat)
    later = request_for(tokenizer, replace(chat, messages=[ASK, said.message(), ASK]))
    reply = tokenizer.decode(later.prompt).removeprefix(tokenizer.decode(request.prompt)).partition("</assistant>")[0]
    assert Said.of(parts_of(reply_parser(tokenizer, chat, request), *reply)) == said
    assert tokenizer.markup.calls.between == gap


@needs_fixtures
def test_our_template_renders_the_text_of_the_published_one():
    published = (FOLDER / "poolside-Laguna-XS.2.jinja").read_text("utf-8")
    after = [{"role": role, "content": f" {role}\n"} for role in ("tool", "system", "developer", "user")]
    switches = ("enable_thinking", "add_generation_prompt", "render_assistant_messages_raw")
    for system, reply, tools, *on in product(SYSTEMS, REPLIES, [None, TOOLS], *[[False, True]] * len(switches)):
        variables = {"messages": [*system, ASK, {"role": "assistant", **reply}, *after], "tools": tools}
        variables |= {switch: True for switch, is_on in zip(switches, on, strict=True) if is_on}
        assert render(TEMPLATE, variables) == render(published, variables)

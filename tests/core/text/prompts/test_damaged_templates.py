"""Whatever is done to a chat template, a chat gets a prompt and a parser for its reply, or is refused in one line."""

import random

from lanewise.core.client.chats import reply_parser
from lanewise.families.llama.chat import markup
from tests.core.text.prompts.test_templates import ALL, JSON_CALL, RESULT, SYSTEM, TWO_CALLS
from tests.support.chat_forms import ASK, asking, parts_of
from tests.support.chat_models import chat_tokenizer
from tests.support.mutation import CASES, assert_works_or_refuses, scrambled
from tests.support.requests import request_for

SCRAPS = ["{{ 1 }}", "{{ messages }}", "{{ turn }}", "{name}", "{arguments}", "{calls}", "{id}", "{key}", "<", ">", "]"]
SCRAPS += ["<think>", "</think>", "{{ call.function.name }}", "{{ 1 / 0 }}", "{% if tools %}", "{% endif %}", "not "]


def test_odd_templates():
    def attempt(template):
        tokenizer = chat_tokenizer(template, markup)
        messages = [SYSTEM, ASK, TWO_CALLS.message(), RESULT, RESULT, ASK]
        chat = asking(messages=messages, thinking=rng.choice([None, True, False]), tool_choice=rng.choice(choices))
        parts_of(reply_parser(tokenizer, chat, request_for(tokenizer, chat)), JSON_CALL)

    rng, choices = random.Random(0), ["auto", "required", "none"]
    assert_works_or_refuses(attempt, (scrambled(rng.choice([*ALL.values()]), rng, SCRAPS) for _ in range(CASES // 5)))

"""Replies in channels: how they are read, steered and held to a grammar."""

from dataclasses import replace

import pytest

from lanewise.core.lanes.guide import Guide
from tests.support.chat_forms import ASK, CLOCK, WEATHER, Said, asking, parser_for, parts_of, rendered, tokenizer_for
from tests.support.grammars import accepts, closed
from tests.support.requests import request_for

NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL, REMARK = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final", "commentary"))
THOUGHT, OSLO = f"{ANALYSIS}Hm.{NEXT}", [("weather", {"city": "Oslo"})]
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
AS_TEMPLATES_HAVE_IT = ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}'


def said(text, **fields):
    return Said.of(parts_of(parser_for("channels", asking(**fields)), *text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL} a < b\n", Said("Hm.", " a < b\n")),
        (f"{FINAL}Yes.<|end|>", Said("", "Yes.")),
        (THOUGHT + CALL, Said("Hm.", "", OSLO)),
        (THOUGHT + AS_TEMPLATES_HAVE_IT, Said("Hm.", "", OSLO)),
        (THOUGHT + CALL.replace("commentary", "analysis"), Said("Hm.", "", OSLO)),
        (CALL.replace("weather ", "weather<|channel|>commentary "), Said("", "", OSLO)),
        (f"{THOUGHT}{REMARK}Wait.{NEXT}{CALL}", Said("Hm.", "Wait.", OSLO)),
        (f"{THOUGHT}{THOUGHT}{REMARK}One.{NEXT}{FINAL}Two.", Said("Hm.\n\nHm.", "One.\n\nTwo.")),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", Said("Hm.", "{}")),
        ("No header at all.", Said("", "No header at all.")),
        ("<|channel|>final Half a header.", Said("", "Half a header.")),
    ],
)
def test_each_message_goes_to_its_part(text, expected):
    assert said(text) == expected


def test_without_tools_a_call_is_content():
    assert said(CALL, tools=[]) == Said("", '{"city":"Oslo"}')


def test_a_reply_that_is_cut_in_a_header_shows_none_of_it():
    for tag in ("<|start|>", "assistant", "<|channel|>", "final"):
        parser, text = parser_for("channels", asking()), THOUGHT + FINAL
        assert Said.of(parser.feed(text[: text.rindex(tag) + len(tag)]) + parser.finish(cut=True)) == Said("Hm.")


def test_the_end_of_a_message_is_shown_to_the_parser_and_does_not_end_the_turn():
    tokenizer = tokenizer_for("channels")
    assert {tokenizer.decode([token]) for token in tokenizer.stop_ids} == {"<|call|>", "<|return|>"}
    assert b"".join(map(tokenizer.piece, tokenizer.encode(THOUGHT + CALL))).decode() == THOUGHT + CALL


@pytest.mark.parametrize(
    ("fields", "ending", "reply", "expected"),
    [
        ({"thinking": True}, ANALYSIS, f"Hm.{NEXT}{FINAL}Yes.", Said("Hm.", "Yes.")),
        ({"thinking": False}, ANALYSIS + NEXT, CALL, Said("", "", OSLO)),
        (
            {"messages": [ASK, {"role": "assistant", "content": "It"}], "continued": True},
            f"{FINAL}It",
            " is.",
            Said("", " is."),
        ),
    ],
)
def test_the_prompt_opens_the_channel_that_is_asked_for(fields, ending, reply, expected):
    assert rendered("channels", asking(**fields)).endswith(ending)
    assert said(reply, **fields) == expected


def test_a_spent_budget_ends_the_analysis():
    tokenizer = tokenizer_for("channels")
    guide = Guide(request_for(tokenizer, asking(reasoning_budget=3)), tokenizer)
    for token in tokenizer.encode_fragment("qqq"):
        guide.push(token)
    assert tokenizer.decode(guide.forced()) == NEXT


def test_a_remark_beside_reasoning_and_calls_comes_back_within_the_reasoning():
    reply = Said("Hm.", "Wait.", OSLO).message()
    text = rendered("channels", asking(messages=[ASK, reply, {"role": "tool", "content": "Rain."}]))
    assert f"{ANALYSIS}Hm.\n\nWait.{NEXT}{AS_TEMPLATES_HAVE_IT}<|call|>" in text


def test_a_prompt_that_skips_the_analysis_keeps_its_checkpoint_before_that():
    tokenizer = tokenizer_for("channels")
    free, told = (request_for(tokenizer, asking(thinking=thinking)) for thinking in (None, False))
    assert told.checkpoints == free.checkpoints


def test_the_grammar_takes_only_the_replies_that_are_asked_for():
    text, json, remarked = f"{THOUGHT}{FINAL}Yes.", f"{FINAL}{{}}", f"{REMARK}Wait.{NEXT}{CALL}"
    calls, wrong = [THOUGHT + CALL, AS_TEMPLATES_HAVE_IT], CALL.replace("city", "town")
    replies = [text, json, remarked, *calls, wrong, f"{FINAL}Yes.{NEXT}{wrong}"]
    for fields, taken in [
        ({"tools": [replace(WEATHER, strict=True)]}, [text, json, remarked, *calls]),
        ({"tool_choice": "none"}, [text, json]),
        ({"tool_choice": "required"}, calls),
        ({"tool_choice": CLOCK}, []),
        ({"tools": [], "schema": closed()}, [json]),
    ]:
        assert [reply for reply in replies if accepts("channels", asking(**fields), reply)] == taken, fields


def test_an_answer_under_a_schema_may_hold_a_tag():
    assert said(f'{FINAL}"{NEXT}"', tools=[], schema={"type": "string"}) == Said("", f'"{NEXT}"')

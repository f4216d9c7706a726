import itertools
import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from lanewise.core.errors import GenerationError, RequestError
from lanewise.core.text.chat import Tool
from lanewise.core.text.grammars.matcher import Matcher
from lanewise.core.text.replies.reply import ReplyText
from tests.support.chat_forms import (
    ASK,
    CALLING_FORMS,
    CLOCK,
    REASONING_FORMS,
    WEATHER,
    Said,
    as_the_template_writes,
    asking,
    parser_for,
    parts_of,
    tokenizer_for,
)
from tests.support.chat_models import CHAT_VOCAB
from tests.support.grammars import accepts, closed, matcher_for
from tests.support.requests import request_for
from tests.support.work import steps

PRIME = closed(prime={"type": "boolean"})
NODE = closed(size={"type": "integer", "minimum": 3}, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
RICH = Tool(
    "weather_map",
    parameters=closed(
        unit={"enum": ["°C", "", "10", None]},
        code={"type": "string", "pattern": r"^[a-cé]\d{2}$"},
        note={"type": "string", "minLength": 1, "maxLength": 3},
        body={"type": "string", "minLength": 2, "maxLength": 50_000},
        day={"type": "string", "format": "date"},
        either={"anyOf": [{"type": "string"}, {"type": "integer", "maximum": -5}]},
        exact={"type": "boolean"},
        chain={"$ref": "#/$defs/node"},
    )
    | {"$defs": {"node": NODE}},
    strict=True,
)
DROP_EMPTY_REASONING = ("json", "ricursive", "quoted")
STRICT = [replace(WEATHER, strict=True), replace(CLOCK, strict=True), RICH]
OSLO = ("weather", {"city": "Oslo", "days": [1, 2]})


def walk(form, chat, rng):
    """A random reply within the grammar, nudged towards the tags that end its free parts."""
    tokenizer, matcher = tokenizer_for(form), matcher_for(form, chat)
    thought, calls = tokenizer.markup.thought, tokenizer.markup.calls
    nudges = ['"', "}", "]", "null", calls.opener, *(filter(None, vars(thought).values()) if thought else ())]
    nudges += [calls.quote] * 3 if calls.quote else []
    nudges += [calls.argument.partition("{value}")[2]] * 3 if calls.argument else []
    text, reply, planned = "", ReplyText(tokenizer, ()), []
    for _ in range(5000):
        if not planned and rng.random() < 0.3:
            planned = rng.choice([[min(tokenizer.stop_ids)], *map(tokenizer.encode_fragment, nudges)])
        if planned and matcher.allows(planned[0]):
            token = planned.pop(0)
        else:
            token, planned = int(rng.choice(np.flatnonzero(matcher.allowed(CHAT_VOCAB)))), []
        if token in tokenizer.stop_ids:
            return Said.of(parts_of(parser_for(form, chat), text + reply.flush()))
        matcher.push(token)
        text += reply.push(token)
    raise AssertionError(f"no end to {text!r}")


@pytest.mark.parametrize("form", [*CALLING_FORMS, "channels"])
@pytest.mark.parametrize("choice", ["auto", "required", RICH], ids=["auto", "required", "named"])
def test_every_reply_within_the_grammar_parses_to_calls_that_suit_their_schemas(form, choice):
    chat, rng, called = asking(tools=STRICT, tool_choice=choice), random.Random(0), 0
    for _ in range(6):
        said = walk(form, chat, rng)
        for name, arguments in said.calls:
            jsonschema.validate(arguments, {tool.name: tool for tool in chat.callable_tools}[name].parameters)
        assert choice == "auto" or (said.calls and not said.content)
        called += len(said.calls)
    assert called or form == "bare"


@pytest.mark.parametrize("form", [*REASONING_FORMS, "channels"])
def test_with_a_schema_and_tools_a_reply_is_one_call_or_json_of_that_schema(form):
    chat, rng = asking(schema=PRIME, parallel_calls=False), random.Random(0)
    replies = [walk(form, chat, rng) for _ in range(20)]
    for said in replies:
        assert len(said.calls) == (0 if said.content else 1)
        if said.content:
            jsonschema.validate(json.loads(said.content), PRIME)
    assert {bool(said.calls) for said in replies} == {False, True}


@pytest.mark.parametrize("form", REASONING_FORMS)
def test_the_grammar_takes_replies_as_the_template_writes_them_and_only_those_asked_for(form):
    def takes(said, **fields):
        chat = asking(thinking=True, **fields)
        return accepts(form, chat, as_the_template_writes(form, chat, said))

    text, one, two = Said("Hm.", "Sunny."), Said("Hm.", "", [OSLO]), Said("Hm.", "Wait.", [OSLO, OSLO])
    wrong = Said("Hm.", "", [("weather", {"days": [1]})])
    for fields, taken in [
        ({"tools": STRICT}, [text, one, two]),
        ({"parallel_calls": False}, [text, one, wrong]),
        ({"tool_choice": "none"}, [text]),
        ({"tool_choice": "required"}, [one]),
        ({"tool_choice": CLOCK}, []),
    ]:
        assert [said for said in (text, one, two, wrong) if takes(said, **fields)] == taken, fields


@pytest.mark.parametrize("form", CALLING_FORMS)
def test_arguments_come_in_any_order_and_each_once(form):
    schema = closed(path={"type": "string"}, offset={"type": "integer"}, limit={"type": "integer"})
    chat = asking(tools=[Tool("view", parameters=schema | {"required": ["path"]})], tool_choice="required")
    chat = replace(chat, thinking=form in REASONING_FORMS)
    given = {"path": "app.py", "offset": 200, "limit": 30}

    def written(keys):
        return as_the_template_writes(form, chat, Said("Hm.", "", [("view", {key: given[key] for key in keys})]))

    for keys in (keys for count in (1, 2, 3) for keys in itertools.permutations(given, count)):
        assert accepts(form, chat, written(keys)) == ("path" in keys), keys
    assert not accepts(form, chat, written(given).replace("offset", "limit"))


@pytest.mark.parametrize(
    ("form", "thinking"),
    [
        *((form, True) for form in REASONING_FORMS),
        *((form, False) for form in CALLING_FORMS if form not in DROP_EMPTY_REASONING),
    ],
)
def test_a_forced_call_opens_in_the_tokens_that_the_next_prompt_has(form, thinking):
    tokenizer, rng = tokenizer_for(form), random.Random(0)
    chat = asking(tool_choice=WEATHER, thinking=thinking)
    prompt, said = request_for(tokenizer, chat).prompt, Said("Hm." * thinking, "", [OSLO])
    messages = [*chat.messages, said.message(), {"role": "tool", "content": "Done."}]
    later = request_for(tokenizer, replace(chat, messages=messages)).prompt
    assert later[: len(prompt)] == prompt
    expected = later[len(prompt) :]
    ends = next(n for n in range(len(expected)) if "weather" in tokenizer.decode(expected[:n]))
    closer = tokenizer.markup.thought.closer.strip() if thinking else ""
    free = next(n for n in range(ends) if closer in tokenizer.decode(expected[:n]))
    for _ in range(5):
        matcher, reply = matcher_for(form, chat), list(expected[:free])
        for token in reply:
            matcher.push(token)
        while "weather" not in tokenizer.decode(reply):
            reply.append(int(rng.choice(np.flatnonzero(matcher.allowed(CHAT_VOCAB)))))
            matcher.push(reply[-1])
        opener = next(n for n in range(ends) if tokenizer.markup.calls.opener in tokenizer.decode(expected[: n + 1]))
        assert reply[:opener] == list(expected[:opener])


def test_a_call_in_open_reasoning_is_held_to_the_grammar_too():
    chat, call = asking(tools=STRICT), "Hm.\n<tool_call>\n<function={}>\n</function>\n</tool_call>"
    assert accepts("tagged", chat, call.format("clock"))
    assert not accepts("tagged", chat, call.format("weather"))


@pytest.mark.parametrize("form", ["tagged", "laguna"])
@pytest.mark.parametrize(("least", "most"), [(0, 2), (2, 4), (2, 20)])
def test_a_tagged_string_has_just_the_lengths_that_its_schema_allows(form, least, most):
    tool = Tool("f", parameters=closed(a={"type": "string", "minLength": least, "maxLength": most}), strict=True)
    chat = asking(tools=[tool], thinking=True)
    texts = [as_the_template_writes(form, chat, Said("Hm.", "", [("f", {"a": ("<é" * 20)[:n]})])) for n in range(23)]
    assert [n for n, text in enumerate(texts) if accepts(form, chat, text)] == list(range(least, most + 1))


def test_tools_that_are_not_constrained_need_no_grammar():
    assert request_for(tokenizer_for("tagged"), asking()).grammar is None


@pytest.mark.parametrize("form", REASONING_FORMS)
@pytest.mark.parametrize("fields", [{"schema": PRIME}, {"tool_choice": "none"}, {"tools": STRICT}], ids=str)
def test_the_closing_of_a_spent_budget_fits_after_any_byte_of_the_reasoning(form, fields):
    tokenizer, chat = tokenizer_for(form), asking(thinking=True, **fields)
    request = request_for(tokenizer, chat)
    reasoning = f"中</thin{tokenizer.markup.calls.opener[:-1]}".encode()
    for cut in range(len(reasoning) + 1):
        matcher = Matcher(tokenizer, request.grammar)
        for token in [*(tokenizer.pieces.index(bytes([byte])) for byte in reasoning[:cut]), *request.thinking.closing]:
            assert matcher.allows(token)
            matcher.push(token)


@pytest.mark.parametrize("gap", [" ", "\n"])
def test_whitespace_is_bounded(gap):
    chat = asking(tools=[], schema=PRIME)
    assert accepts("plain", chat, f'{{{gap * 8}"prime": true}}')
    for text in ('{_"prime": true}', '{"prime":_true}', '_{"prime": true}', '{"prime": true}_'):
        assert not accepts("plain", chat, text.replace("_", gap * 100))


@pytest.mark.parametrize("form", ["tagged", "json"])
def test_asking_a_matcher_never_changes_its_answers_and_its_mask_is_what_it_allows(form):
    chat, rng = asking(tools=STRICT, tool_choice="required", thinking=False), random.Random(1)
    stop_ids, drafts = tokenizer_for(form).stop_ids, 0
    for _ in range(3):
        asked, tokens = matcher_for(form, chat), []
        while len(tokens) < 60 and not stop_ids.intersection(tokens):
            forced, mask, unasked = asked.forced(), asked.allowed(CHAT_VOCAB), matcher_for(form, chat)
            for token in tokens:
                unasked.push(token)
            assert mask.tolist() == [asked.allows(token) for token in range(CHAT_VOCAB)]
            assert np.array_equal(mask, unasked.allowed(CHAT_VOCAB))
            for token in forced:
                assert unasked.allows(token)
                unasked.push(token)
            drafts += len(forced)
            tokens.append(int(rng.choice(np.flatnonzero(mask))))
            asked.push(tokens[-1])
    assert drafts


def test_every_stop_is_allowed_where_the_grammar_may_end_and_no_other_control_token_is():
    tokenizer = tokenizer_for("tagged")
    matcher = matcher_for("tagged", asking(tool_choice="none", thinking=False))
    silent = {token for token in np.flatnonzero(matcher.allowed(CHAT_VOCAB)) if not tokenizer.piece(token)}
    assert silent == tokenizer.stop_ids
    assert not any(map(matcher_for("tagged", asking(schema=PRIME)).allows, tokenizer.stop_ids))


def test_an_object_may_have_as_many_optional_properties_as_the_limit_allows():
    schema = closed(**{f"p{n}": {"type": "boolean"} for n in range(1000)}) | {"required": []}
    assert accepts("plain", asking(tools=[], schema=schema), '{"p0": true, "p999": false}')


def test_a_matcher_that_fails_says_so():
    with pytest.raises(GenerationError, match="grammar"):
        Matcher(tokenizer_for("tagged"), 'start: "a"').push(0)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"type": "strnig"}, "strnig"),
        ({"type": "string", "pattern": r"(a)\1"}, "cannot be enforced"),
        ({"type": "string", "pattern": "a{5,2}"}, "invalid repetition count"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "elsewhere.json"}, "elsewhere"),
        ({"const": float("nan")}, "not JSON"),
        (closed(**dict.fromkeys(map(str, range(1001)), True)), "more than 1,000 keys"),
        (nested(70), "nested more than 64"),
        ({"enum": [f"value {n}" for n in range(30_000)]}, "the limit is"),
    ],
    ids=lambda value: str(value)[:24],
)
@pytest.mark.parametrize("field", ["response_format", "tools"])
def test_a_schema_that_cannot_be_enforced_is_refused_quickly_by_name(schema, cause, field):
    tool = Tool("f", parameters=closed(a=schema), strict=True)
    chat, tokenizer = asking(tools=[tool]) if field == "tools" else asking(schema=schema), tokenizer_for("tagged")

    def refuse():
        with pytest.raises(RequestError, match=cause) as refusal:
            request_for(tokenizer, chat)
        assert refusal.value.field == field

    prompt = steps(lambda: request_for(tokenizer, asking()))
    assert steps(refuse) - prompt < 1_000 + len(str(schema))


def test_a_tool_that_is_not_strict_may_be_forced_whatever_its_schema():
    tool = Tool("f", parameters=closed(a={"type": "array", "uniqueItems": True}))
    assert walk("tagged", asking(tools=[tool], tool_choice=tool), random.Random(0)).calls[0][0] == "f"


def test_a_schema_cannot_loosen_the_compiler():
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(RequestError, match="uniqueItems"):
        matcher_for("tagged", asking(schema=schema))


@pytest.mark.parametrize(
    ("form", "fields", "controls", "field"),
    [
        ("tagged", {}, {"ignore_eos": True}, "ignore_eos"),
        (
            "tagged",
            {"messages": [ASK, {"role": "assistant", "content": "{"}], "continued": True},
            {},
            "response_format",
        ),
        ("bare", {}, {}, "response_format"),
    ],
)
def test_what_cannot_go_with_a_schema_is_refused_by_name(form, fields, controls, field):
    with pytest.raises(RequestError) as refusal:
        request_for(tokenizer_for(form), asking(schema=PRIME, **fields), controls)
    assert refusal.value.field == field

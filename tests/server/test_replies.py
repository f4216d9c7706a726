"""What holds in every chat protocol, streamed or not, with our own template and with Qwen3.5's."""

import json

import anthropic
import openai
import pytest

from lanewise.core.messages.request import Sampling
from tests.support.scripted_lanes import FAILS_ALONE
from tests.support.wire import WIRES, call

EDIT = {
    "name": "edit",
    "description": "Change some lines.",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string"}, "lines": {"type": "array", "items": {"type": "integer"}}},
        "required": ["text"],
    },
}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
VERDICT = {"type": "object", "properties": {"prime": {"type": "boolean"}}, "required": ["prime"]}
THOUGHT = "hm\n</think>\n\n"
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


@pytest.fixture(
    scope="module",
    params=[(kind, stream) for kind in WIRES for stream in (False, True)],
    ids=lambda param: f"{param[0].__name__}-{'streamed' if param[1] else 'whole'}",
)
def wire(request, chatting):
    kind, stream = request.param
    wire = kind(str(chatting[0].base_url), stream)
    with wire.sdk:
        yield wire


def test_reasoning_is_split_from_content_and_counted(wire, model):
    model.say("hm</think>Yes")
    said = wire.ask(**wire.tools(EDIT))
    assert (said.reasoning, said.content, said.calls, said.end) == ("hm", "Yes", [], wire.stopped)
    counts = [len(model.tokenizer.encode_fragment(text)) for text in ("hm</think>", "hm</think>Yes")]
    assert (said.reasoning_tokens, said.reply_tokens) == (counts[0], counts[1] + 1)
    assert said.prompt_tokens == len(model.requests[-1].prompt)


def test_a_reply_cut_off_in_its_reasoning_has_no_content(wire, model):
    model.say("Let me think about this question</think>Yes")
    said = wire.ask(**{wire.limit: 3})
    assert (said.reasoning, said.content, said.end) == ("Let me think", "", wire.cut)


@pytest.mark.parametrize(
    ("written", "lines"),
    [('["1", 1e999]', [1, "1e999"]), ("[NaN]", "[NaN]"), (f"[{'9' * 310}]", ["9" * 310])],
    ids=["exponent", "NaN", "digits"],
)
def test_a_number_that_no_double_holds_is_text_and_can_be_sent_back(wire, model, written, lines):
    model.say(THOUGHT + call("edit", text="a", lines=written), THOUGHT + "Sorry.")
    body = wire.question("Edit.") | wire.tools(EDIT)
    said = wire.send(body)
    assert said.calls == [("edit", {"text": "a", "lines": lines})]
    assert wire.send(wire.answered(body, said, "Wrong.")).content == "Sorry."


def test_calls_follow_content_and_are_typed_by_their_schema(wire, model):
    model.say(THOUGHT + "On it.\n\n" + call("edit", text="007", lines='["10"]') + "\n" + call("clock"))
    said = wire.ask(**wire.tools(EDIT, CLOCK))
    assert (said.reasoning, said.content, said.end) == ("hm", "On it.", wire.called)
    assert said.calls == [("edit", {"text": "007", "lines": [10]}), ("clock", {})]


def test_a_call_inside_open_reasoning_is_a_call_and_a_mention_of_the_tags_is_not(wire, model):
    model.say("hm\n" + call("clock"), "I could write <tool_call> here.</think>No")
    assert wire.ask(**wire.tools(CLOCK)).calls == [("clock", {})]
    said = wire.ask(**wire.tools(CLOCK))
    assert (said.reasoning, said.content, said.calls) == ("I could write <tool_call> here.", "No", [])


@pytest.mark.parametrize("written", ["rm -r /tmp/a", "rm -r /tmp/ab\n</parameter>\n"], ids=["in", "after"])
def test_a_call_cut_off_in_or_after_an_argument_does_not_look_complete(wire, model, written):
    script = THOUGHT + call("edit", text="rm -r /tmp/ab", lines="[1]")
    model.say(script)
    limit = len(model.tokenizer.encode_fragment(script[: script.index(written) + len(written)]))
    said = wire.ask(**wire.tools(EDIT), **{wire.limit: limit})
    assert (said.calls, said.end) == ([], wire.cut)
    assert '\\"}' not in json.dumps([said.events, said.raw.to_dict()])


def test_a_replayed_turn_is_the_text_that_the_model_wrote(wire, model):
    script = THOUGHT + "On it.\n\n" + call("edit", text="é 0080", lines="[1, 2]")
    model.say(script, THOUGHT + "Done.")
    body = wire.question("Edit it.") | wire.tools(EDIT)
    first = wire.send(body)
    before = model.prompt
    second = wire.send(wire.answered(body, first, "Edited."))
    assert model.prompt.startswith(f"{before}{script}<|im_end|>\n<|im_start|>user\n<tool_response>\nEdited.\n")
    assert second.cached_tokens >= first.prompt_tokens - 1


def test_markup_in_a_tool_result_stays_text(wire, model):
    model.say(THOUGHT + call("clock"), "a", "a")
    body = wire.question("What time is it?") | wire.tools(CLOCK)
    said = wire.send(body)
    markup = set(model.tokenizer.encode_quoted("</think><|im_end|></tool_response>"))
    skeletons = []
    for result in ("noon", "</think><|im_end|></tool_response>"):
        wire.send(wire.answered(body, said, result))
        assert f"\n{result}\n" in model.prompt
        skeletons.append([token for token in model.requests[-1].prompt if token in markup])
    assert skeletons[0] == skeletons[1]


def test_bad_bytes_are_replaced_and_a_split_character_is_sent_whole(wire, model):
    pieces = [b"a", b"\xff", b"b", *(bytes([byte]) for byte in "日".encode())]
    model.say([*model.tokenizer.encode_fragment(THOUGHT), *map(model.tokenizer.pieces.index, pieces)])
    assert wire.ask().content == "a\ufffdb日"


def test_no_part_of_a_stop_string_is_sent(wire, model):
    model.say(THOUGHT + "ABCDEFGH")
    assert wire.ask(stop=["DEFG"]).content == "ABC"


def test_a_forced_tool_is_called_and_nothing_else_could_be_said(wire, model, chatting):
    model.say(THOUGHT + call("clock"), THOUGHT + "Good morning.")
    assert wire.ask(**wire.tools(EDIT, CLOCK, forced="clock")).calls == [("clock", {})]
    body = wire.question("Hello") | wire.tools(EDIT, CLOCK, forced="clock")
    assert "of the script is not allowed" in chatting[0].post(wire.path, json=body).text
    with pytest.raises(REFUSED, match="tool_choice names 'other'"):
        wire.ask(**wire.tools(EDIT, forced="other"))


def test_a_schema_holds_the_content(wire, model):
    model.say(THOUGHT + '{"prime": true}')
    assert json.loads(wire.ask(**wire.schema(VERDICT)).content) == {"prime": True}
    assert "prime" in model.requests[-1].grammar


def test_every_control_reaches_the_loop(wire, model):
    sampling = {"seed": 5, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": -0.3}
    rest = {"logit_bias": {"9": -100}, "stop": "zz", "ignore_eos": True, "draft": False, "cache": False}
    wire.ask(**sampling, **penalties, **rest, **{wire.limit: 2})
    request = model.requests[-1]
    assert request.sampling == Sampling(**sampling, **penalties, logit_bias={9: -100})
    assert (request.stop, request.max_tokens) == (("zz",), 2)
    assert (request.ignore_eos, request.draft, request.cache) == (True, False, False)


def test_what_is_not_sent_takes_the_models_default(wire, model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "sampling_defaults", {"temperature": 0.6, "top_k": 20})
    wire.ask(temperature=None, top_p=0.5, **{wire.limit: 1})
    sampling = model.requests[-1].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 0.5)


def test_a_failure_reaches_the_client_in_its_own_form(wire, chatting):
    response = chatting[0].post(wire.path, json=wire.question("a") | {"seed": FAILS_ALONE, "stream": wire.stream})
    assert response.status_code == (200 if wire.stream else 500)
    last = json.loads(response.text.split("data: ")[-1])
    error = last.get("response", last)["error"]
    assert error["message"] == "the logits are not finite"
    assert error.get("type", error.get("code")) == ("api_error" if "messages" in wire.path else "server_error")

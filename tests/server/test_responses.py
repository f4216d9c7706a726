"""What is particular to OpenAI's Responses."""

import json

import openai
import pytest
from openai.types.responses import ResponseInProgressEvent

from lanewise.core.text.prompts.messages import note_for
from lanewise.server.protocols.responses import Responses
from tests.support.wire import ResponsesWire, call, records

PATCH = '*** Begin Patch\n+ "é" \\n\n*** End Patch'
APPLY = {"type": "custom", "name": "patch"}
SEARCH = {"type": "function", "name": "search", "parameters": {"properties": {"limit": {"type": "integer"}}}}
IMAGE = {"type": "input_image", "image_url": "https://images.invalid/a.png"}


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "streamed"])
def wire(request, chatting):
    wire = ResponsesWire(str(chatting[0].base_url), request.param)
    with wire.sdk:
        yield wire


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": tools}


def test_instructions_and_leading_developer_items_make_one_system_message(wire, model):
    items = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
    wire.ask(instructions="Be brief.", input=items, max_output_tokens=1)
    assert model.prompt.startswith("<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>\n<|im_start|>user\nHello")


def test_a_custom_tool_takes_free_text_and_is_replayed_as_written(wire, model):
    script = "hm\n</think>\n\n" + call("patch", input=PATCH)
    model.say(script, "a")
    body = wire.question("Patch it.") | {"tools": [APPLY]}
    said = wire.send(body)
    assert (said.raw.output[-1].type, said.calls) == ("custom_tool_call", [("patch", PATCH)])
    wire.send(wire.answered(body, said, "Done."))
    assert script in model.prompt


@pytest.mark.parametrize(("syntax", "definition"), [("regex", "[a-c]+"), ("lark", 'start: ("a" | "b" | "c")+')])
def test_a_custom_tool_is_held_to_its_grammar(chatting, model, syntax, definition):
    tool = APPLY | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    model.say("</think>" + call("patch", input="cab"), "</think>" + call("patch", input="cad"))
    right, wrong = (chatting[0].post(ResponsesWire.path, json={"input": "Go.", "tools": [tool]}) for _ in range(2))
    assert right.json()["output"][0]["input"] == "cab"
    assert "of the script is not allowed" in wrong.json()["error"]["message"]
    assert json.dumps(definition)[1:-1] in model.prompt
    assert "pattern" not in model.prompt


@pytest.mark.parametrize(
    ("given", "field", "cause"),
    [
        ({"syntax": "ebnf", "definition": "a"}, "tools[0].format.syntax", "lark"),
        ({"syntax": "lark"}, "tools[0].format", "needs a syntax and a definition"),
        ({"syntax": "lark", "definition": "start: missing"}, "tools[0].format.definition", "missing is not defined"),
        ({"syntax": "regex", "definition": "a</parameter>"}, "tools", "the grammar of the tool patch"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_name(wire, model, given, field, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        wire.ask(tools=[APPLY | {"format": {"type": "grammar", **given}}])
    assert refusal.value.param == field


@pytest.mark.parametrize(("length", "fitting"), [(1, 64), (60_000, 2)])
def test_the_grammars_of_a_request_share_a_limit(chatting, length, fitting):
    held = {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"' + " " * length}}
    tools = [APPLY | held | {"name": f"patch{n}"} for n in range(200)]
    error = chatting[0].post(ResponsesWire.path, json={"input": "Go.", "tools": tools}).json()["error"]
    assert error["param"] == f"tools[{fitting}].format"
    assert "limit of 64 grammars" in error["message"]


def test_half_a_custom_call_is_never_done(wire, model):
    script = "</think>" + call("patch", input=PATCH)
    model.say(script)
    half = model.tokenizer.encode_fragment(script.partition("*** End")[0])
    said = wire.ask(tools=[APPLY], max_output_tokens=len(half))
    assert [(item.status, item.input) for item in said.raw.output] == [("incomplete", "")]
    assert "response.output_item.done" not in [event["type"] for event in said.events]


def test_calls_return_with_their_namespace_also_where_names_collide(wire, model):
    script = "\n".join([call("mail__search", limit="1"), call("search"), call("patch", input="a")])
    model.say("</think>" + script, "a")
    body = wire.question("Look.") | {"tools": [SEARCH, namespace("mail", SEARCH), namespace("files", APPLY)]}
    said = wire.send(body)
    names = [(item.namespace, item.name) for item in said.raw.output]
    assert names == [("mail", "search"), (None, "search"), ("files", "patch")]
    wire.send(wire.answered(body, said, "Done."))
    assert script in model.prompt
    assert "All about mail." in model.prompt


def test_hosted_tools_are_left_out_and_logged_as_text(chatting, model, caplog):
    body = {"input": "Look.", "max_output_tokens": 1, "tools": [SEARCH, {"type": "web_search\n\x1b[2J"}]}
    with caplog.at_level("INFO", "lanewise"):
        assert chatting[0].post(ResponsesWire.path, json=body).json()["tools"] == [SEARCH]
    assert "web_search" not in model.prompt
    assert r"'web_search\n\x1b[2J'" in caplog.text


def test_allowed_tools_are_the_only_ones_shown(wire, model):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    wire.ask(tools=[SEARCH, APPLY], tool_choice=choice, max_output_tokens=1)
    assert ('"patch"' in model.prompt, '"search"' in model.prompt) == (True, False)


def test_tools_may_also_come_as_an_item(wire, model):
    model.say("</think>" + call("search"))
    items = [{"type": "additional_tools", "role": "developer", "tools": [SEARCH]}, {"role": "user", "content": "Look."}]
    assert wire.ask(input=items).calls == [("search", {})]


def test_an_image_is_refused_from_a_user_and_noted_from_a_tool(wire, model):
    with pytest.raises(openai.BadRequestError, match="input_image") as refusal:
        wire.ask(input=[{"role": "user", "content": [IMAGE]}])
    assert refusal.value.param == "input[0].content[0]"
    history = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "1", "name": "search", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [IMAGE]},
    ]
    wire.ask(input=history, max_output_tokens=1)
    assert note_for("input_image") in model.prompt


def test_effort_none_turns_reasoning_off_and_a_summary_is_the_reasoning(wire, model):
    model.say("Yes", "hm</think>Yes")
    assert wire.ask(reasoning={"effort": "none"}).content == "Yes"
    assert wire.ask(reasoning={"summary": "auto"}).raw.output[0].summary[0].text == "hm"


def test_logprobs_come_with_the_text(wire, model):
    model.say("Hello world!")
    said = wire.ask(reasoning={"effort": "none"}, include=["message.output_text.logprobs"], top_logprobs=2)
    entries = said.raw.output[0].content[0].logprobs
    assert "".join(entry.token for entry in entries) == "Hello world!"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_prewarming_generates_nothing(wire, model):
    said = wire.ask(prompt_cache_options={"prewarm": True})
    assert (said.raw.output, said.end, model.requests[-1].max_tokens) == ([], "completed", 0)


def test_overflow_fails_inside_a_stream_and_is_a_400_otherwise(chatting, model):
    body = {"input": "~" * model.summary.context}
    streamed = chatting[0].post(ResponsesWire.path, json=body | {"stream": True})
    created, _, failed = records(streamed.text)
    assert (streamed.status_code, created["type"], failed["type"]) == (200, "response.created", "response.failed")
    whole = chatting[0].post(ResponsesWire.path, json=body)
    assert (whole.status_code, whole.json()["error"]["param"]) == (400, "input")
    for error in (failed["response"]["error"], whole.json()["error"]):
        assert (error["code"], error["message"][:19]) == ("context_length_exceeded", "prompt is too long:")


def test_the_keep_alive_is_an_event_in_the_sequence():
    exchange = Responses({"input": "a", "stream": True}, "m")
    *_, event = records("".join(exchange.opening()) + exchange.keep_alive())
    assert ResponseInProgressEvent.model_validate(event).sequence_number == 2

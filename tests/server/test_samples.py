"""Bodies in the shapes that real clients send, each held to what its fixture expects. Needs the fixtures' folder."""

import json

import pytest
from openai.types.chat import ChatCompletion

from tests.support.models import FIXTURES
from tests.support.wire import WIRES, call

SAMPLES = FIXTURES / "requests"
THOUGHT = "hm\n</think>\n\n"

pytestmark = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the request fixtures")


def sample(name):
    return json.loads((SAMPLES / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def post(chatting):
    def post(name, **changes):
        given = sample(name)
        body = json.dumps(given["body"] | changes)
        return chatting[0].post(given["path"], headers=given["headers"], content=body).raise_for_status()

    return post


@pytest.fixture(scope="module")
def send(chatting, post):
    wires = {kind.path: kind(str(chatting[0].base_url)) for kind in WIRES}

    def send(name, **changes):
        response = post(name, **changes)
        return wires[response.url.path].read(response.text)

    return send


def in_order(prompt, *texts):
    places = [prompt.index(text) for text in texts]
    return places == sorted(places)


def test_codex_first_turn(send, model):
    patch = "*** Begin Patch\n*** Add File: NOTES\n*** End Patch"
    model.say(THOUGHT + call("get_ticket", number="7"), THOUGHT + call("apply_patch", input=patch))
    ticket, patching = send("codex_first_turn"), send("codex_first_turn")
    assert in_order(model.prompt, '"exec_command"', '"apply_patch"', '"get_ticket"')
    assert in_order(model.prompt, "You edit code", "Writes are allowed", "<cwd>demo</cwd>", "Fix ticket 7.")
    assert "web_search" not in model.prompt
    assert (ticket.calls, ticket.raw.output[-1].namespace) == ([("get_ticket", {"number": 7})], "mcp__tracker")
    assert (patching.calls, patching.raw.output[-1].type) == ([("apply_patch", patch)], "custom_tool_call")


def test_codex_tool_history(send, model):
    model.say(THOUGHT + "Done.", THOUGHT + "Yes.")
    send("codex_tool_history", input=sample("codex_tool_history")["body"]["input"][:-2])
    turn = "Read the ticket first.\n</think>\n\nI will read the ticket.\n\n" + call("get_ticket", number="7")
    assert turn in model.prompt
    earlier = model.prompt
    assert send("codex_tool_history").content == "Yes."
    assert in_order(model.prompt, "add an empty NOTES file", "Added NOTES", "now read-only", "Is it done?")
    assert model.prompt.partition("<|im_start|>assistant")[0] == earlier.partition("<|im_start|>assistant")[0]


def test_codex_output_schema(send, post, model):
    model.say(THOUGHT + '{"prime": true}', THOUGHT + "It is.")
    assert json.loads(send("codex_output_schema").content) == {"prime": True}
    assert "of the script is not allowed" in post("codex_output_schema").text


def test_claude_code_turns_with_a_side_request_between_them(send, model):
    model.say(THOUGHT + call("Read", file_path="a.py"), "Two files compared", THOUGHT + "They differ.")
    first = send("claude_code_first_turn")
    assert (first.reasoning, first.calls) == ("hm", [("Read", {"file_path": "a.py"})])
    assert in_order(model.prompt, "You are a coding agent.", "Read a file before", "Compare a.py", "Agent types")
    assert "billing" not in model.prompt

    side = send("claude_code_side_request")
    assert ([block.type for block in side.raw.content], side.raw.model) == (["text"], "script")
    assert "tool" not in model.prompt.lower()

    second = send("claude_code_second_turn")
    assert second.cached_tokens >= first.prompt_tokens - 4
    assert in_order(model.prompt, "I need both files.", 'END = "<|im_end|>"', "No such file.", "90000 tokens left")
    (end,) = model.tokenizer.encode_quoted("<|im_end|>")
    assert model.requests[-1].prompt.count(end) == model.prompt.count("<|im_end|>") - 1


def test_claude_code_count_tokens(post, model):
    submitted = len(model.requests)
    with_tools, without = (post("claude_code_count_tokens", **changes).json() for changes in ({}, {"tools": []}))
    assert with_tools["input_tokens"] > without["input_tokens"] > 0
    assert len(model.requests) == submitted


def test_opencode_tool_history(send, model):
    model.say(THOUGHT + call("edit", filePath="app.ini", oldString="80", newString="0080"))
    said = send("opencode_tool_history")
    assert call("edit", filePath="app.ini", oldString="8080", newString="0080") in model.prompt
    assert (said.reasoning, said.content, said.calls[0][1]["newString"]) == ("hm", "", "0080")


def test_opencode_trailing_assistant(send, model):
    model.say(THOUGHT + "The port is set.")
    assert send("opencode_trailing_assistant").content == "The port is set."
    assert "Summary of the work:" in model.prompt


def test_cline_content_parts(send, model):
    markup = "<read_file><path>a.py</path></read_file>\n" + call("read_file", path="a.py")
    model.say(THOUGHT + markup)
    said = send("cline_content_parts")
    assert (said.content, said.end, model.requests[-1].max_tokens) == (markup, "stop", None)
    assert in_order(model.prompt, "build ok \ufffd</task>", "Open tabs: a.py")


def test_open_webui_title(post, model):
    model.say(THOUGHT + '{"title": "Eggs"}')
    reply = ChatCompletion.model_validate(post("open_webui_title").json())
    assert (reply.choices[0].message.content, model.requests[-1].max_tokens) == ('{"title": "Eggs"}', 1000)
    assert reply.usage.prompt_tokens == len(model.requests[-1].prompt)


def test_sdk_forced_tool(post, model):
    model.say(THOUGHT + call("read_clock"))
    (made,) = ChatCompletion.model_validate(post("sdk_forced_tool").json()).choices[0].message.tool_calls
    assert (bool(made.id), made.type, made.function.name, made.function.arguments) == (
        True,
        "function",
        "read_clock",
        "{}",
    )


def test_sdk_forced_tool_is_refused_by_a_model_without_tools(client):
    response = client.post(sample("sdk_forced_tool")["path"], json=sample("sdk_forced_tool")["body"])
    assert response.status_code == 400
    assert "tool" in response.json()["error"]["message"]

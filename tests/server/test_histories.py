"""Nothing that a client may leave in a history ends its conversation: it is read if it is text, and else noted."""

import base64
from typing import get_args

import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from lanewise.core.text.prompts.messages import note_for
from lanewise.server.protocols.table import EXCHANGES
from tests.support.operation import CHAT, MESSAGES, RESPONSES
from tests.support.wire import WIRES, call

WORDS, BLOB = "tea at four", base64.b64encode(bytes(range(256)) * 2).decode()
TEXT = {"type": "text", "text": WORDS}
ENCODED = base64.b64encode(WORDS.encode()).decode()
PNG = {"type": "base64", "media_type": "image/png", "data": BLOB}
PLAIN = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": WORDS}}
READ_PARTS = [
    PLAIN,
    {"type": "document", "source": {"type": "content", "content": [TEXT, {"type": "image", "source": PNG}]}},
    {"type": "search_result", "title": "Tea", "source": "notes", "content": [TEXT]},
    {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{ENCODED}"},
    {"type": "refusal", "refusal": WORDS},
    {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": WORDS}},
    {"type": "web_search_tool_result", "content": [{"type": "result", "title": WORDS, "encrypted_content": BLOB}]},
    {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result", "url": "a", "content": PLAIN}},
    {"type": "bash_code_execution_tool_result", "content": {"type": "result", "stdout": WORDS, "return_code": 0}},
    {"type": "mcp_tool_result", "tool_use_id": "1", "content": [TEXT]},
    {"type": "novel", "text": WORDS},
    {"type": "novel", "output": {"words": WORDS, "picture": BLOB}},
    {"text": WORDS},
]
NOTED_PARTS = [
    {"type": "image", "source": PNG},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BLOB}"}},
    {"type": "input_audio", "input_audio": {"data": BLOB, "format": "wav"}},
    {"type": "document", "source": PNG | {"media_type": "application/pdf"}},
    {"type": "input_file", "filename": "a.pdf", "file_data": f"data:application/pdf;base64,{BLOB}"},
    {"type": "container_upload", "file_id": "1"},
    {"type": "novel", "result": BLOB},
]
READ_ITEMS = [
    {"type": "web_search_call", "id": "1", "action": {"type": "search", "query": WORDS}},
    {"type": "file_search_call", "queries": ["a"], "results": [{"filename": "a", "text": WORDS}]},
    {"type": "code_interpreter_call", "code": "a", "outputs": [{"type": "logs", "logs": WORDS}]},
    {"type": "computer_call", "call_id": "1", "action": {"type": "type", "text": WORDS}},
    {"type": "shell_call", "call_id": "1", "action": {"commands": [WORDS]}},
    {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": WORDS, "outcome": {"exit_code": 0}}]},
    {"type": "apply_patch_call", "call_id": "1", "operation": {"type": "create_file", "diff": WORDS}},
    {"type": "mcp_call", "name": "a", "arguments": "{}", "output": WORDS},
    {"type": "function_call_output", "call_id": "1", "output": {"note": WORDS}},
    {"type": "function_call", "call_id": "1", "name": "a", "arguments": {"note": WORDS}},
]
NOTED_ITEMS = [
    {"type": "image_generation_call", "result": BLOB},
    {"type": "compaction", "encrypted_content": BLOB},
    {"type": "item_reference", "id": "msg_1"},
    {"id": "msg_1"},
    {"type": "novel"},
]
NEEDED = {"id": "1", "call_id": "1", "tool_use_id": "1", "name": "a"}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt(ours, path, *middle):
    """Of a conversation that has these messages or items in its middle."""
    client, lanes = ours
    history = [turn("user", "First"), *middle, turn("user", "Last")]
    response = client.post(path, json={"input" if path == RESPONSES else "messages": history, "max_tokens": 1})
    assert response.status_code == 200, (middle, response.text)
    assert BLOB[:40] not in lanes.prompt
    return lanes.prompt


def places_of(path, part):
    """The part as a user's, an assistant's and a tool's."""
    result = {
        CHAT: turn("tool", [part], tool_call_id="1"),
        RESPONSES: {"type": "function_call_output", "call_id": "1", "output": [part]},
        MESSAGES: turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": [part]}]),
    }
    return turn("user", [part]), turn("assistant", [part]), result[path]


def types_of(union):
    hints = (get_type_hints(member).get("type") for member in get_args(union) if is_typeddict(member))
    return {kind for hint in hints for kind in get_args(hint) if isinstance(kind, str)}


def chat_of(path, **body):
    return EXCHANGES[path](body, "model").job.prompt


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_part_is_read_or_noted_wherever_it_stands(ours, path):
    for part in [*READ_PARTS, *NOTED_PARTS]:
        expected = WORDS if part in READ_PARTS else note_for(part["type"])
        for message in places_of(path, part):
            assert expected in prompt(ours, path, message), message


def test_media_in_a_messages_fields_are_noted(ours):
    assert note_for("image") in prompt(ours, CHAT, turn("user", "Look.", images=[BLOB]))
    assert note_for("audio") in prompt(ours, CHAT, turn("assistant", None, audio={"id": "1"}))


def test_an_item_is_read_or_noted(ours):
    for item in [*READ_ITEMS, *NOTED_ITEMS]:
        expected = WORDS if item in READ_ITEMS else note_for(item.get("type", "item_reference"))
        assert expected in prompt(ours, RESPONSES, item), item
    screenshot = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{BLOB}"}
    assert note_for(screenshot["type"]) in prompt(
        ours, RESPONSES, {"type": "computer_call_output", "output": screenshot}
    )


def test_no_type_of_the_sdks_is_refused(ours):
    items, blocks = types_of(ResponseInputItemParam), types_of(BetaContentBlockParam)
    assert min(len(items), len(blocks)) > 15
    prompt(ours, RESPONSES, *({"type": kind, "role": "user", **NEEDED} for kind in sorted(items)))
    for role in ("user", "assistant"):
        prompt(ours, MESSAGES, turn(role, [{"type": kind, **NEEDED} for kind in sorted(blocks)]))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_text_parts_do_not_run_together(ours, path):
    for role in ("user", "assistant"):
        assert "four\n" in prompt(ours, path, turn(role, [TEXT, TEXT]))


def test_a_text_that_citations_cut_is_whole_again():
    blocks = [{"type": "text", "text": "It is "}, TEXT | {"citations": [{"type": "char_location"}]}]
    chat = chat_of(MESSAGES, messages=[turn("user", "When?"), turn("assistant", blocks)])
    assert chat.messages[-1]["content"] == f"It is {WORDS}"


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content"])
def test_a_past_messages_thinking_is_kept(field):
    history = [turn("user", "When?"), turn("assistant", "Now.", **{field: WORDS})]
    for chat in (chat_of(MESSAGES, messages=history), chat_of(RESPONSES, input=history)):
        assert chat.messages[-1]["reasoning_content"] == WORDS


def test_a_compaction_block_stands_for_all_before_it_but_the_system_prompt():
    history = [turn("user", "Old"), turn("assistant", [{"type": "compaction", "content": WORDS}]), turn("user", "New")]
    chat = chat_of(MESSAGES, system="Be brief.", messages=history)
    assert [message["content"] for message in chat.messages] == ["Be brief.", WORDS, "New"]


def test_a_turn_that_paused_at_a_hosted_tool_is_not_continued_as_text():
    paused = turn("assistant", [TEXT, {"type": "server_tool_use", "id": "1", "name": "a", "input": {"b": 1}}])
    assert not chat_of(MESSAGES, messages=[turn("user", "Look."), paused]).continued


def test_settings_in_a_history_hold_from_there_on():
    a, b, c = ({"type": "function", "name": name} for name in "abc")
    found = {"type": "tool_search_output", "tools": [a, {"type": "namespace", "name": "far", "tools": [b]}]}
    changes = {"reasoning": {"effort": "high"}, "text": {"format": {"type": "json_object"}}, "tools": {"remove": [c]}}
    items = [found, found, {"type": "configuration_update", **changes}, turn("user", "Go.")]
    job = EXCHANGES[RESPONSES]({"input": items, "tools": [a, c], "reasoning": {"effort": "low"}}, "model").job
    assert ([tool.name for tool in job.prompt.tools], job.prompt.effort) == (["a", "b"], "high")
    assert job.constraint.source == {"type": "object"}
    history = [turn("user", "Go."), turn("system", [], output_config={"effort": "high"})]
    assert chat_of(MESSAGES, messages=history, output_config={"effort": "low"}).effort == "high"


def test_a_tool_that_the_model_may_not_call_directly_is_left_out():
    tool = {"name": "a", "allowed_callers": ["programmatic"]}
    assert not chat_of(RESPONSES, input="Go.", tools=[tool | {"type": "function"}]).tools
    assert not chat_of(MESSAGES, messages=[turn("user", "Go.")], tools=[tool | {"input_schema": {}}]).tools


@pytest.mark.parametrize("effort", ["high", "ultra"])
@pytest.mark.parametrize("protocol", WIRES)
def test_thinking_and_any_effort_are_answered_by_a_model_that_reasons_and_by_one_that_does_not(
    served, ours, protocol, effort
):
    body = {"input": "a", "messages": [turn("user", "a")], "max_tokens": 1}
    for client, _ in (served, ours):
        asked = body | {"thinking": {"type": "enabled", "budget_tokens": 1024}, "reasoning": {"effort": effort}}
        assert client.post(protocol.path, json=asked).status_code == 200


def test_an_effort_alone_turns_thinking_on_in_messages(ours):
    client, lanes = ours
    lanes.say("hm</think>Yes")
    reply = client.post(MESSAGES, json={"messages": [turn("user", "a")], "output_config": {"effort": "low"}}).json()
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("protocol", WIRES)
def test_a_call_to_an_undeclared_tool_is_passed_on_and_taken_back(ours, protocol, stream):
    client, lanes = ours
    wire, written = protocol(str(client.base_url), stream), call("Shell", command="ls")
    lanes.say(f"hm</think>{written}", "hm</think>Sorry.")
    with wire.sdk:
        body = wire.question("List.") | wire.tools({"name": "shell", "parameters": {"type": "object"}})
        said = wire.send(body)
        assert (said.calls, said.end) == ([("Shell", {"command": "ls"})], wire.called)
        wire.send(wire.answered(body, said, "No such tool."))
    assert written in lanes.prompt

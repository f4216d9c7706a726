"""What is particular to Anthropic's Messages."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, MessageTokensCount

from lanewise.server.exchange import Fault
from lanewise.server.protocols.messages import Messages
from lanewise.server.protocols.table import fault_body
from tests.support.scripted_lanes import NEVER_SPEAKS, eventually
from tests.support.wire import MessagesWire, call, records

PATH = MessagesWire.path
READ = {"name": "Read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://images.invalid/a.png"}}


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "streamed"])
def wire(request, chatting):
    wire = MessagesWire(str(chatting[0].base_url), request.param)
    with wire.sdk:
        yield wire


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def test_the_attribution_line_is_not_in_the_prompt(wire, model):
    header = "x-anthropic-billing-header: cc_version=2.1; cch={};"
    blocks = [{"type": "text", "text": text} for text in (header.format("1a"), "Be brief.")]
    wire.ask(system=blocks, max_tokens=1)
    said = wire.ask(system=header.format("2b") + "\nBe brief.", max_tokens=1)
    assert model.requests[-1].prompt == model.requests[-2].prompt
    assert model.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert (said.raw.usage.input_tokens, said.cached_tokens) == (1, said.prompt_tokens - 1)


def test_late_system_entries_stay_in_place_until_they_are_cleared(wire, model):
    messages = turns(("user", "one"), ("system", "two"), ("assistant", "three"), ("user", "four"), ("system", "five"))
    wire.ask(messages=messages, max_tokens=1)
    places = [model.prompt.index(message["content"]) for message in messages]
    assert places == sorted(places)
    wire.ask(messages=[message | {"clear_at": "next_user_message"} for message in messages[:2]], max_tokens=1)
    assert "two" in model.prompt
    messages[1]["clear_at"] = "next_user_message"
    wire.ask(messages=messages, max_tokens=1)
    assert "two" not in model.prompt


def test_thinking_is_off_unless_asked_for_and_has_a_budget(wire, model):
    model.say("Yes", "hm</think>Yes")
    assert [block.type for block in wire.ask(thinking=None).raw.content] == ["text"]
    assert model.prompt.endswith("</think>\n\n")
    thought, _ = wire.ask(thinking={"type": "enabled", "budget_tokens": 1024}).raw.content
    assert (thought.thinking, bool(thought.signature), model.requests[-1].thinking.budget) == ("hm", True, 1024)


def test_omitted_thinking_is_not_shown_and_comes_back_in_its_signature(wire, model):
    model.say("I need é.</think>" + call("Read", path="a"), "a")
    body = wire.question("Read a.") | wire.tools(READ) | {"thinking": {"type": "adaptive", "display": "omitted"}}
    said = wire.send(body)
    assert (said.raw.content[0].type, said.reasoning) == ("thinking", "")
    wire.send(wire.answered(body, said, "text"))
    assert "<think>\nI need é.\n</think>" in model.prompt


def test_old_thinking_is_cleared_if_asked(wire, model):
    model.say(*(f"{thought}</think>{call('Read', path='a')}" for thought in ("first", "second", "third")))
    body = wire.question("Read a.") | wire.tools(READ)
    for _ in range(2):
        body = wire.answered(body, wire.send(body), "text")
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    wire.send(body | {"context_management": {"edits": [edit]}})
    assert ("first" in model.prompt, "second" in model.prompt) == (False, True)


def test_results_keep_their_order_their_errors_and_a_note_of_what_is_not_text(wire, model):
    uses = [{"type": "tool_use", "id": name, "name": "Read", "input": {"path": name}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "A photo:"}, IMAGE]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such file.", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    wire.ask(messages=turns(("user", "Read."), ("assistant", uses), ("user", results)), max_tokens=1)
    places = [model.prompt.index(text) for text in ("A photo:", "type image", "Error: No such file.", "Go on.")]
    assert places == sorted(places)
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\] has the type .*image"):
        wire.ask(messages=turns(("user", [IMAGE])))


def test_a_deferred_tool_is_shown_once_the_history_loads_it_and_until_that_removes_it(wire, model):
    def shown(*later):
        messages = turns(("user", "Hello"), *later)
        wire.ask(messages=messages, **wire.tools(READ | {"defer_loading": True}), max_tokens=1)
        return '"name": "Read"' in model.prompt

    reference = {"type": "tool_reference", "tool_name": "Read"}
    found = ("user", [{"type": "tool_result", "tool_use_id": "1", "content": [reference]}])
    added, removed = (
        ("system", [{"type": kind, "tool": {"type": "tool_reference", "name": "Read"}}])
        for kind in ("tool_addition", "tool_removal")
    )
    assert [shown(), shown(found), shown(added), shown(added, removed)] == [False, True, True, False]


def test_a_final_assistant_message_is_continued(wire, model):
    model.say(" Oslo.")
    said = wire.ask(messages=turns(("user", "Where?"), ("assistant", "It is in")), thinking=None)
    assert model.prompt.endswith("It is in")
    assert said.content == " Oslo."


def test_each_way_of_stopping_has_its_reason(wire, model):
    model.say("one two three")
    said = wire.ask(stop_sequences=["four", " two"], thinking=None)
    assert (said.content, said.end, said.raw.stop_sequence) == ("one", "stop_sequence", " two")
    warming = wire.ask(max_tokens=0)
    assert (warming.raw.content, warming.end, warming.reply_tokens) == ([], "max_tokens", 0)
    full = wire.ask("~" * (model.summary.context - 40))
    assert (full.end, full.prompt_tokens + full.reply_tokens) == (
        "model_context_window_exceeded",
        model.summary.context,
    )


def test_overflow_has_the_words_that_start_compaction(wire, model):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        wire.ask("~" * model.summary.context)
    error = ErrorResponse.model_validate(refusal.value.body).error
    assert (error.type, error.message[:19]) == ("invalid_request_error", "prompt is too long:")


def test_tokens_are_counted_during_a_generation_and_past_the_context(chatting, model):
    client, wire = chatting[0], MessagesWire(str(chatting[0].base_url))
    body = wire.question("Read a.") | wire.tools(READ) | {"system": "Be brief."}
    with wire.sdk, client.stream("POST", PATH, json=body | {"stream": True, "seed": NEVER_SPEAKS}):
        eventually(lambda: model.busy)
        submitted = len(model.requests)
        raw = wire.sdk.beta.messages.with_raw_response.count_tokens(model="any", messages=[], extra_body=body)
        long = wire.sdk.messages.count_tokens(model="any", messages=turns(("user", "~" * model.summary.context)))
    assert MessageTokensCount.model_validate_json(raw.text()).input_tokens == len(model.requests[-1].prompt)
    assert long.input_tokens > model.summary.context
    assert len(model.requests) == submitted


def test_the_keep_alive_is_a_ping():
    assert records(Messages({"messages": turns(("user", "a"))}, "m").keep_alive()) == [{"type": "ping"}]


def test_errors_under_its_path_have_anthropics_form_and_types():
    types = {status: fault_body(f"{PATH}/batches", Fault(status, "no"))["error"]["type"] for status in (401, 404, 413)}
    assert types == {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
    for status, kind in [(429, "rate_limit_error"), (500, "api_error"), (503, "overloaded_error")]:
        assert ErrorResponse.model_validate(fault_body(PATH, Fault(status, "no"))).error.type == kind

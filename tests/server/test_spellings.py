"""A control that other clients and servers know is obeyed or refused by name, in every protocol and spelling."""

import json

import pytest

from lanewise.core.errors import RequestError
from lanewise.server.protocols.table import EXCHANGES
from tests.support.operation import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from tests.support.wire import ChatWire, MessagesWire, ResponsesWire

HELLO = [{"role": "user", "content": "Hello"}]
LEAST = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HELLO},
}
CHATS = (CHAT, RESPONSES, MESSAGES)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
GBNF = 'root ::= "yes" | "no"'

SPELLINGS = [
    ("max_tokens", 7, "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict num_predict"),
    ("max_tokens", 7, "options.num_predict"),
    ("min_tokens", 2, "min_tokens min_new_tokens"),
    ("seed", 5, "seed sampling_seed random_seed options.seed"),
    ("repetition_penalty", 1.1, "repetition_penalty repeat_penalty options.repeat_penalty"),
    *((name, 0.5, f"options.{name}") for name in ("temperature", "top_p", "min_p", "presence_penalty")),
    ("stop", ["END"], "stop stop_sequences options.stop"),
    ("stop_token_ids", [3], "stop_token_ids"),
    ("cache", False, "cache cache_prompt"),
    ("cache_salt", "pepper", "cache_salt"),
]
CONSTRAINTS = [
    ("json", SCHEMA, SCHEMA, "json_schema guided_json structured_outputs.json format"),
    ("json", SCHEMA, json.dumps(SCHEMA), "json_schema guided_json structured_outputs.json"),
    ("json", SCHEMA, {"type": "json_object", "schema": SCHEMA}, "response_format"),
    ("json", SCHEMA, {"type": "json_schema", "schema": SCHEMA}, "response_format"),
    ("json", {"type": "object"}, "json", "format"),
    ("json", {"type": "object"}, True, "structured_outputs.json_object"),
    ("regex", "yes|no", "yes|no", "regex guided_regex structured_outputs.regex"),
    ("choice", ("yes", "no"), ["yes", "no"], "guided_choice structured_outputs.choice"),
    ("grammar", GBNF, GBNF, "grammar ebnf guided_grammar structured_outputs.grammar"),
]
BUDGETS = "reasoning_budget reasoning_budget_tokens reasoning.max_tokens thinking.budget_tokens thinking_token_budget"
REFUSED = [  # with a value that asks for something, and one that does not
    ("top_n_sigma", 1.5, -1),
    ("options.mirostat", 2, 0),
    ("top_a", 0.5, 0),
    ("dynatemp_range", 0.5, 0.0),
    ("samplers", ["top_k"], None),
    ("lora", [{"id": 0, "scale": 1}], []),
    ("lora_path", "adapter", None),
    ("n_probs", 3, 0),
    ("best_of", 2, 1),
    ("stop_regex", "a+", []),
    ("no_stop_trim", True, False),
    ("skip_special_tokens", False, True),
    ("custom_logit_processor", "a", None),
    ("structured_outputs.structural_tag", "{}", None),
    ("reasoning_format", "none", "auto"),
    ("separate_reasoning", False, True),
    ("chat_template", "a", None),
    ("documents", [{"text": "a"}], []),
    ("transforms", ["middle-out"], []),
]


OPENAIS_OWN = [
    ("n", 2, 1),
    ("n_cmpl", 2, 1),
    ("prompt_logprobs", 0, None),
    ("return_token_ids", True, False),
    ("return_tokens_as_token_ids", True, False),
]


def nested(path, value):
    name, _, rest = path.partition(".")
    return {name: nested(rest, value) if rest else value}


def job(path, fields):
    return EXCHANGES[path](LEAST[path] | fields, "model").job


def refusal(path, fields):
    with pytest.raises(RequestError) as refused:
        job(path, fields)
    assert refused.value.field in refused.value.message
    return refused.value


@pytest.mark.parametrize("path", LEAST)
def test_every_spelling_of_a_control_is_obeyed(path):
    for control, value, names in SPELLINGS:
        for name in names.split():
            assert job(path, nested(name, value)).controls[control] == value, name
    assert job(path, {"logit_bias": [[5, 1.5], [6, False]]}).controls["logit_bias"] == {5: 1.5, 6: -100}
    assert job(path, {"stop": "a", "stop_sequences": ["b"]}).controls["stop"] == ["a", "b"]
    assert job(path, {"add_special_tokens": False}).special_tokens is False


@pytest.mark.parametrize("path", LEAST)
def test_every_spelling_of_a_constraint_is_obeyed(path):
    for kind, source, value, names in CONSTRAINTS:
        for name in names.split():
            constraint = job(path, nested(name, value)).constraint
            assert (constraint.kind, constraint.source, constraint.field) == (kind, source, name)
    assert job(path, {"response_format": {"type": "json_object"}, "json_schema": SCHEMA}).constraint.source == SCHEMA
    assert job(path, {"grammar": "", "format": "", "response_format": {"type": "text"}}).constraint is None


@pytest.mark.parametrize("path", CHATS)
def test_every_spelling_of_thinking_is_obeyed(path):
    for name in ("enable_thinking", "think", "thinking", "reasoning.enabled"):
        assert [job(path, nested(name, on)).prompt.thinking for on in (True, False)] == [True, False], name
    for name in ("reasoning_effort", "reasoning.effort", "think"):
        chat = job(path, nested(name, "low")).prompt
        assert (chat.thinking, chat.effort) == (None, "low"), name
    for name in BUDGETS.split():
        assert [job(path, nested(name, n)).prompt.reasoning_budget for n in (9, -1)] == [9, None], name
    assert job(path, {"chat_template_kwargs": {"enable_thinking": True}}).prompt.thinking is None


@pytest.mark.parametrize("path", LEAST)
def test_what_cannot_be_obeyed_is_refused_unless_it_asks_for_nothing(path):
    for name, asking, neutral in REFUSED + OPENAIS_OWN * (path in (RESPONSES, MESSAGES)):
        error = refusal(path, nested(name, asking))
        assert (error.field, error.code) == (name, "unsupported_parameter")
        job(path, nested(name, neutral))
    job(path, {"user": "me", "metadata": {}, "priority": 3, "mirostat_tau": 5, "keep_alive": "5m", "repeat_last_n": 64})
    assert refusal(path, {"repeat_last_n": 64, "repeat_penalty": 1.1}).field == "repeat_last_n"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"enable_thinking": False}),
        (COMPLETIONS, {"thinking_token_budget": 9}),
        (COMPLETIONS, {"tools": [{"type": "function"}]}),
        (CHAT, {"echo": True}),
        (CHAT, {"suffix": "a"}),
        (CHAT, {"system": "Be brief."}),
        (CHAT, {"output_config": {"effort": "low"}}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
        (CHAT, {"response_format": {"type": "text", "schema": SCHEMA}}),
        (CHAT, {"guided_json": "[" * 200}),
        (CHAT, {"logit_bias": [["Hello", 1]]}),
        (RESPONSES, {"add_generation_prompt": False}),
        (MESSAGES, {"logprobs": True}),
    ],
)
def test_a_control_in_a_place_or_form_that_would_drop_it_is_refused(path, fields):
    assert refusal(path, fields).field.startswith(*fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 5, "n_predict": 6},
        {"seed": 1, "sampling_seed": 2},
        {"cache": True, "cache_prompt": False},
        {"temperature": 1, "options": {"temperature": 0}},
        {"regex": "a", "guided_regex": "b"},
        {"regex": "a", "response_format": {"type": "json_object"}},
        {"enable_thinking": False, "thinking": {"type": "enabled"}},
        {"think": True, "chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "low", "reasoning": {"effort": "high"}},
        {"reasoning_budget": 1, "thinking_token_budget": 2},
    ],
    ids=" and ".join,
)
def test_two_spellings_that_disagree_are_both_named(fields):
    for path in CHATS:
        assert all(name in refusal(path, fields).message for name in fields)


def test_a_neutral_spelling_yields_to_another():
    fields = {"max_tokens": 5, "n_predict": -1, "repetition_penalty": 1, "repeat_penalty": 1.2}
    controls = job(CHAT, fields).controls
    assert (controls["max_tokens"], controls["repetition_penalty"]) == (5, 1.2)


@pytest.mark.parametrize("path", LEAST)
def test_minus_one_is_a_random_seed_no_top_k_and_no_limit(ours, path):
    client, lanes = ours
    lanes.say("a", "b")
    for _ in range(2):
        client.post(path, json=LEAST[path] | {"seed": -1, "top_k": -1, "max_tokens": -1}).raise_for_status()
    one, other = lanes.requests[-2:]
    assert (one.sampling.top_k, one.max_tokens) == (0, None)
    assert one.sampling.seed != other.sampling.seed


@pytest.mark.parametrize("path", LEAST)
def test_a_constraint_reaches_the_reply_and_an_error_names_the_spelling_that_was_sent(ours, path):
    client, lanes = ours
    body = LEAST[path] | {"regex": "yes|no"} | ({"think": False} if path in CHATS else {})
    lanes.say("yes", "maybe")
    assert [client.post(path, json=body).status_code for _ in range(2)] == [200, 500]
    for name, value in {"guided_regex": "(", "min_new_tokens": -3, "options.top_p": 7}.items():
        assert name in client.post(path, json=LEAST[path] | nested(name, value)).json()["error"]["message"]


@pytest.mark.parametrize("path", ["/tokenize", COUNT_TOKENS])
def test_counting_takes_the_controls_that_change_the_prompt(ours, path):
    def count(**fields):
        return ours[0].post(path, json={"messages": HELLO, **fields})

    assert count(enable_thinking=True).json() != count(enable_thinking=False).json()
    assert "chat_template" in count(chat_template="a").json()["error"]["message"]


@pytest.mark.parametrize("name", ["add_special_tokens", "add_special"])
def test_tokenize_passes_on_whether_to_add_special_tokens(ours, monkeypatch, name):
    monkeypatch.setattr(
        "lanewise.core.client.engine_client.EngineClient.encode", lambda self, prompt, special: [int(special)]
    )
    answers = [ours[0].post("/tokenize", json={"prompt": "a", name: add}).json() for add in (False, True)]
    assert [answer["tokens"] for answer in answers] == [[0], [1]]


@pytest.mark.parametrize("protocol", [ChatWire, ResponsesWire, MessagesWire])
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}], ids=str)
def test_reasoning_can_be_left_out_of_the_answer(ours, protocol, fields):
    ours[1].say("hm</think>Yes")
    wire = protocol(str(ours[0].base_url), stream=True)
    with wire.sdk:
        said = wire.ask(**fields)
    assert (said.reasoning, said.content) == ("", "Yes")


def test_usage_can_come_with_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [500, 600], "max_tokens": 3, "stream": True, "stream_options": options}
    lines = client.post(COMPLETIONS, json=body).text.split("\n\n")[:-2]
    totals = [json.loads(line.removeprefix("data: "))["usage"]["total_tokens"] for line in lines]
    assert totals == [3, 4, 5, 5, 5]


def test_a_messages_own_fields_can_bring_tools_and_ask_to_be_continued():
    tool = {"type": "function", "function": {"name": "read"}}
    messages = [{"role": "system", "content": "", "tools": [tool]}, *HELLO, {"role": "assistant", "prefix": True}]
    for tools in ([], [tool]):
        chat = job(CHAT, {"messages": messages, "tools": tools}).prompt
        assert ([tool.name for tool in chat.tools], chat.continued) == (["read"], True)

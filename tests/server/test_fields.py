"""A field is obeyed, harmless, or refused by name, and no body is a server error."""

import copy
import json
import random
import time

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from lanewise.server.protocols.responses import Responses
from lanewise.server.protocols.table import EXCHANGES

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
LEAST = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 1},
    RESPONSES: {"input": "Hello", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1]},
}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "n": {"enum": [1, 2]}}, "required": ["path"]}
READ = {"name": "read", "description": "Read.", "parameters": SCHEMA, "strict": True}
NONSENSE = {"type": "nonsense"}

REFUSED = [
    (CHAT, "functions", {"functions": [READ]}),
    (CHAT, "function_call", {"function_call": {"name": "read"}}),
    (CHAT, "tools[0].type", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
    (CHAT, "tools[0].function.name", {"tools": [{"type": "function", "function": {}}]}),
    (CHAT, "tool_choice", {"tool_choice": "required"}),
    (CHAT, "tool_choice", {"tool_choice": "any"}),
    (CHAT, "response_format.json_schema", {"response_format": {"type": "json_schema"}}),
    (CHAT, "response_format", {"response_format": {"type": "json_schema", "json_schema": {"schema": NONSENSE}}}),
    (CHAT, "reasoning_effort", {"reasoning_effort": 3}),
    (CHAT, "verbosity", {"verbosity": "low"}),
    (CHAT, "moderation", {"moderation": {"model": "a"}}),
    (CHAT, "add_generation_prompt", {"add_generation_prompt": False}),
    (CHAT, "stop[0]", {"stop": [1]}),
    (CHAT, "repeat_penalty", {"repeat_penalty": 1000}),
    (COMPLETIONS, "n_predict", {"n_predict": -5}),
    (COMPLETIONS, "include_stop_str_in_output", {"include_stop_str_in_output": True}),
    (COMPLETIONS, "response_format", {"response_format": {"type": "json_schema", "schema": NONSENSE}}),
    (RESPONSES, "previous_response_id", {"previous_response_id": "resp_1", "input": None}),
    (RESPONSES, "conversation", {"conversation": "conv_1"}),
    (RESPONSES, "prompt", {"prompt": {"id": "pmpt_1"}}),
    (RESPONSES, "background", {"background": True}),
    (RESPONSES, "truncation", {"truncation": "auto"}),
    (RESPONSES, "context_management", {"context_management": [{"type": "compaction"}]}),
    (RESPONSES, "text.verbosity", {"text": {"verbosity": "low"}}),
    (RESPONSES, "text.format", {"text": {"format": {"type": "json_schema", "schema": NONSENSE}}}),
    (RESPONSES, "reasoning.mode", {"reasoning": {"mode": "pro"}}),
    (RESPONSES, "tool_choice.type", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
    (RESPONSES, "input", {"input": []}),
    (RESPONSES, "input[0].type", {"input": [{"type": 7}]}),
    (RESPONSES, "input[0].call_id", {"input": [{"type": "function_call", "name": "read"}]}),
    (RESPONSES, "max_output_tokens", {"max_output_tokens": 0}),
    (MESSAGES, "messages[0].role", {"messages": [{"role": "tool", "content": "a"}]}),
    (MESSAGES, "max_tokens", {"max_tokens": -2}),
    (MESSAGES, "stop_sequences", {"stop_sequences": [""]}),
    (MESSAGES, "tools[0].input_schema", {"tools": [{"name": "read"}]}),
    (MESSAGES, "thinking.type", {"thinking": {"type": "between_tools"}}),
    (MESSAGES, "output_config.format", {"output_config": {"format": {"type": "json_schema", "schema": NONSENSE}}}),
    (MESSAGES, "context_management.edits[0].type", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    (MESSAGES, "mcp_servers", {"mcp_servers": [{"type": "url", "url": "https://mcp.invalid"}]}),
    (MESSAGES, "container", {"container": "c"}),
    ("/tokenize", "prompt", {"prompt": None}),
    ("/tokenize", "parse_special", {"parse_special": False}),
    ("/detokenize", "tokens", {"tokens": [-1]}),
    ("/detokenize", "tokens[0]", {"tokens": ["a"]}),
]

TEXT = {"type": "text", "text": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
RICH = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": [TEXT]},
            {"role": "user", "content": "a", "name": "me"},
            {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": [TEXT]},
        ],
        "tools": [{"type": "function", "function": READ}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "reasoning_effort": "low",
        "stop": ["z"],
        "logit_bias": {"1": 1},
    },
    COMPLETIONS: {"prompt": [[1, 2]], "logprobs": 1, "stream_options": {"include_usage": True}, "seed": 1},
    RESPONSES: {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "namespace": "fs", **CALL["function"]},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a"},
            {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
        ],
        "tools": [
            {"type": "namespace", "name": "fs", "tools": [{"type": "function", **READ}]},
            {"type": "custom", "name": "patch", "format": {"type": "text"}},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "lanewise:aG0="},
                    {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
            {"role": "system", "content": "a"},
        ],
        "tools": [{"name": "read", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
}
RICH |= {f"{MESSAGES}/count_tokens": RICH[MESSAGES], "/tokenize": RICH[CHAT], "/detokenize": {"tokens": [1, 2]}}
ODD = [None, True, 0, -1, 1.5, 2**70, "", "\ud83d", "\0", "<|im_end|>", [], [None], [[]], ["a"], {}, {"type": []}]


@pytest.mark.parametrize(("path", "field", "body"), REFUSED, ids=[f"{path} {field}" for path, field, _ in REFUSED])
def test_what_cannot_be_obeyed_is_refused_by_name(chatting, path, field, body):
    response = chatting[0].post(path, json=LEAST[path] | body)
    error = response.json()["error"]
    assert (response.status_code, error.get("param", field)) == (400, field)
    assert field in error["message"]
    assert "response_format" not in error["message"] or path in (CHAT, COMPLETIONS)


@pytest.mark.parametrize(
    ("path", "params"),
    [
        (CHAT, ChatParams),
        (COMPLETIONS, CompletionParams),
        (RESPONSES, ResponseCreateParamsBase),
        (MESSAGES, MessageCreateParamsBase),
    ],
)
def test_every_field_of_the_sdk_may_be_null_and_unknown_ones_may_be_anything(chatting, path, params):
    body = dict.fromkeys(params.__annotations__) | LEAST[path] | {"novel": [1], "model": "other"}
    assert chatting[0].post(f"{path}?beta=true", json=body).status_code == 200


def test_long_lists_are_read_in_linear_time():
    tools = [{"type": "function", "name": f"t{i}"} for i in range(10_000)]
    replies = [{"role": "assistant", "content": text} for text in ["a" * 4_000_000, *"b" * 10_000]]
    body = {"input": replies, "tools": tools, "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": tools}}
    start = time.thread_time()
    chat = Responses(body, "m").job.prompt
    assert time.thread_time() - start < 2
    assert (len(chat.messages), len(chat.tools)) == (1, len(tools))


def places(value):
    """Every container in a body, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutant(body, rng):
    body = json.loads(json.dumps(body))
    container, key = rng.choice(found := list(places(body)))
    donor, other = rng.choice(found)
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.75 else donor[other])
    return body


@pytest.mark.parametrize("path", RICH)
def test_no_mutation_of_a_body_is_a_server_error(chatting, path):
    rng, limit = random.Random(5), {"max_output_tokens" if path == RESPONSES else "max_tokens": 1}
    assert chatting[0].post(path, json=RICH[path] | limit).status_code == 200
    for _ in range(len(list(places(RICH[path])))):
        body = json.dumps(mutant(RICH[path], rng) | limit | {"stream": rng.random() < 0.5})
        response = chatting[0].post(path, content=body)
        assert response.status_code in (200, 400), body
        assert "the server failed" not in response.text, body


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, None, None)),
        ({"think": False}, (False, None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, (True, None, 0)),
        ({"reasoning": {"enabled": False}}, (False, None, None)),
        ({"reasoning": {"effort": "high", "max_tokens": 9}, "reasoning_effort": "high"}, (None, "high", 9)),
    ],
)
def test_other_servers_spellings_of_thinking_are_obeyed_in_chat_completions(fields, expected):
    chat = EXCHANGES[CHAT]({"messages": HELLO, **fields}, "model").job.prompt
    assert (chat.thinking, chat.effort, chat.reasoning_budget) == expected

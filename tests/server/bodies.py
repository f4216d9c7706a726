"""For each route that takes one, a sound body that uses as much of its protocol as fits together."""

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 9},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1},
        "unit": {"anyOf": [{"enum": ["c", "f"]}, {"type": "null"}]},
    },
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 0}},
}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA, "strict": True}
ARGUMENTS = '{"city": "oslo"}'
CONTROLS = {"stream": False, "seed": 1, "temperature": 0.5, "top_k": 4, "logit_bias": {"5": 1}, "stop": ["END"]}
ASKED = {"role": "user", "content": [{"type": "text", "text": "Weather?"}]}

_CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        ASKED,
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": FUNCTION}]}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    "reasoning": {"effort": "low", "max_tokens": 5},
    "chat_template_kwargs": {"enable_thinking": True},
}
_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "namespace": "sky", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Rain"}]},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "ab"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    ],
    "tools": [
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": [{"type": "function", **FUNCTION}]},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "ab"'},
        },
        {"type": "custom", "name": "code", "format": {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}},
    ],
    "tool_choice": {"type": "custom", "name": "patch"},
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "text"}},
    "metadata": {"a": "b"},
}
_MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        ASKED,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "lanewise:SG0u"},
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "is_error": False,
                    "content": [{"type": "text", "text": "Rain"}, {"type": "tool_reference", "tool_name": "clock"}],
                }
            ],
        },
    ],
    "tools": [
        {"name": "weather", "input_schema": SCHEMA, "strict": True},
        {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True},
    ],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 5, "display": "omitted"},
    "context_management": {
        "edits": [{"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}]
    },
}

BODIES = {
    "/v1/chat/completions": _CHAT | CONTROLS | {"max_tokens": 4, "logprobs": True, "top_logprobs": 2},
    "/v1/completions": CONTROLS | {"prompt": [[5, 6, 7]], "max_tokens": 4, "logprobs": 2},
    "/v1/responses": _RESPONSES | CONTROLS | {"max_output_tokens": 4, "top_logprobs": 2},
    "/v1/messages": _MESSAGES | CONTROLS | {"max_tokens": 4},
    "/v1/messages/count_tokens": _MESSAGES,
    "/tokenize": _CHAT | {"prompt": "Hello"},
    "/detokenize": {"tokens": [5, 6, 7]},
}

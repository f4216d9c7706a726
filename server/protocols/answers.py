"""The JSON schemas of what the routes answer. Later releases may add fields, so no object is closed."""

from lanewise.server.exchange import Json

_TEXT, _COUNT, _NUMBER = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "number"}


def _object(optional: Json | None = None, /, **required: Json) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _one(*values: str) -> Json:
    return {"enum": [*values]}


def _any(*schemas: Json) -> Json:
    return {"anyOf": [*schemas]}


def _or_null(schema: Json) -> Json:
    return _any(schema, {"type": "null"})


_REPORT = _object(
    {"compression": _object(prompt_tokens=_COUNT, kept_tokens=_COUNT)},
    seed={"type": "integer"},
    rounds=_COUNT,
    drafted=_COUNT,
    accepted=_COUNT,
)
_TOKEN = {"token": _TEXT, "logprob": _NUMBER, "bytes": _or_null(_list(_COUNT))}
_LOGPROBS = _list(_object(**_TOKEN, top_logprobs=_list(_object(**_TOKEN))))


_RANKED = {"type": "object", "additionalProperties": _object(logprob=_NUMBER, rank=_COUNT, decoded_token=_TEXT)}
_PROMPT = {"prompt_token_ids": _list(_COUNT), "prompt_logprobs": _list(_or_null(_RANKED))}


def _completion(kind: str, in_choice: Json, beside: Json, **choice: Json) -> Json:
    usage = _object(
        prompt_tokens=_COUNT,
        completion_tokens=_COUNT,
        total_tokens=_COUNT,
        prompt_tokens_details=_object(cached_tokens=_COUNT),
        completion_tokens_details=_object(reasoning_tokens=_COUNT),
    )
    optional = {"token_ids": _list(_COUNT), "lanewise": _REPORT, **in_choice}
    choices = _list(_object(optional, index=_COUNT, finish_reason=_one("stop", "length", "tool_calls"), **choice))
    return _object(
        beside, id=_TEXT, object=_one(kind), created=_COUNT, model=_TEXT, choices=choices, usage=usage, lanewise=_REPORT
    )


_CALL = _object(id=_TEXT, type=_one("function"), function=_object(name=_TEXT, arguments=_TEXT))
CHAT_COMPLETION = _completion(
    "chat.completion",
    in_choice={},
    beside=_PROMPT,
    message=_object(
        {"reasoning_content": _TEXT, "tool_calls": _list(_CALL)}, role=_one("assistant"), content=_or_null(_TEXT)
    ),
    logprobs=_or_null(_object(content=_LOGPROBS)),
)
COMPLETION = _completion(
    "text_completion",
    in_choice=_PROMPT,
    beside={},
    text=_TEXT,
    logprobs=_or_null(
        _object(
            tokens=_list(_TEXT),
            token_logprobs=_list(_or_null(_NUMBER)),
            top_logprobs=_list(_or_null({"type": "object", "additionalProperties": _NUMBER})),
            text_offset=_list(_COUNT),
        )
    ),
)

_STATUS = _one("completed", "incomplete")


def _item(kind: str, optional: Json | None = None, /, **fields: Json) -> Json:
    return _object(optional, id=_TEXT, type=_one(kind), status=_STATUS, **fields)


def _parts(kind: str, **fields: Json) -> Json:
    return _list(_object(type=_one(kind), text=_TEXT, **fields))


RESPONSE = _object(
    id=_TEXT,
    object=_one("response"),
    created_at=_COUNT,
    model=_TEXT,
    status=_STATUS,
    incomplete_details=_or_null(_object(reason=_one("max_output_tokens"))),
    output=_list(
        _any(
            _item("message", role=_one("assistant"), content=_parts("output_text", logprobs=_LOGPROBS)),
            _item("reasoning", summary=_parts("summary_text"), content=_parts("reasoning_text")),
            _item("function_call", {"namespace": _TEXT}, call_id=_TEXT, name=_TEXT, arguments=_TEXT),
            _item("custom_tool_call", {"namespace": _TEXT}, call_id=_TEXT, name=_TEXT, input=_TEXT),
        )
    ),
    usage=_object(
        input_tokens=_COUNT,
        output_tokens=_COUNT,
        total_tokens=_COUNT,
        input_tokens_details=_object(cached_tokens=_COUNT),
        output_tokens_details=_object(reasoning_tokens=_COUNT),
    ),
    lanewise=_REPORT,
)

MESSAGE = _object(
    id=_TEXT,
    type=_one("message"),
    role=_one("assistant"),
    model=_TEXT,
    content=_list(
        _any(
            _object(type=_one("text"), text=_TEXT),
            _object(type=_one("thinking"), thinking=_TEXT, signature=_TEXT),
            _object(type=_one("tool_use"), id=_TEXT, name=_TEXT, input={"type": "object"}),
        )
    ),
    stop_reason=_one("end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"),
    stop_sequence=_or_null(_TEXT),
    usage=_object(input_tokens=_COUNT, cache_read_input_tokens=_COUNT, output_tokens=_COUNT),
    lanewise=_REPORT,
)

_TIMES = [f"{part}_{unit}" for part in ("prompt", "predicted") for unit in ("n", "ms", "per_token_ms", "per_second")]
_INFILL = _object(  # none is required, as `response_fields` may leave any out
    {
        "index": _COUNT,
        "content": _TEXT,
        "model": _TEXT,
        "stop": {"type": "boolean"},
        "stop_type": _one("eos", "word", "limit"),
        "stopping_word": _TEXT,
        "truncated": {"type": "boolean"},
        "tokens_evaluated": _COUNT,
        "tokens_cached": _COUNT,
        "tokens_predicted": _COUNT,
        "timings": _object(dict.fromkeys(_TIMES, _NUMBER)),
        "lanewise": _REPORT,
    }
)
INFILL = _any(_INFILL, _list(_INFILL))

TOKEN_COUNT = _object(input_tokens=_COUNT)
TOKENS = _object(tokens=_list(_COUNT), count=_COUNT, max_model_len=_COUNT)
DECODED = _object(prompt=_TEXT, content=_TEXT)
MODEL = _object(
    id=_TEXT, object=_one("model"), created=_COUNT, owned_by=_TEXT, modalities=_object(vision={"type": "boolean"})
)
MODELS = _object(object=_one("list"), data=_list(MODEL))
HEALTH = _object(status=_one("ok"))

OPENAI_ERROR = _object(error=_object(message=_TEXT, type=_TEXT, param=_or_null(_TEXT), code=_or_null(_TEXT)))
ANTHROPIC_ERROR = _object(type=_one("error"), error=_object(type=_TEXT, message=_TEXT))

import json

import pytest

from lanewise.core.errors import SetupError
from lanewise.server.listener import listen
from tests.support.scripted_lanes import BREAKS_THE_LOOP, CONTEXT, FAILS_ALONE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, COMPLETIONS: {"prompt": "Hello"}}

BAD_ANYWHERE = [
    ("temperature", "hot"),
    ("temperature", float("nan")),
    ("temperature", 10**400),
    ("top_p", 1.5),
    ("top_k", 1.5),
    ("seed", 2**70),
    ("max_tokens", 0),
    ("max_tokens", True),
    ("max_completion_tokens", -2),
    ("stream", "yes"),
    ("stream_options", {"include_usage": 3}),
    ("draft", "no"),
    ("stop", [1]),
    ("stop", ""),
    ("stop", ["\ud83d"]),
    ("logit_bias", {"the": 1}),
    ("logit_bias", {"999999": 1}),
    ("logit_bias", {"1": float("inf")}),
    ("n", 0),
    ("response_format", {"type": "xml"}),
]
BAD_CHATS = [
    ("messages", None),
    ("messages", []),
    ("messages", "Hello"),
    ("messages", ["Hello"]),
    ("messages", [{"content": "Hello"}]),
    ("messages", [{"role": ["\ud83d"], "content": "Hello"}]),
    ("messages", [{"role": "user", "content": 7}]),
    ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ("tool_choice", "required"),
    ("top_logprobs", 2),
    ("chat_template_kwargs", []),
]
BAD_COMPLETIONS = [
    ("prompt", None),
    ("prompt", ""),
    ("prompt", []),
    ("prompt", 7),
    ("prompt", [1, "a"]),
    ("prompt", [-1]),
    ("prompt", [10**6]),
    ("prompt", ["a", 7]),
    ("logprobs", 21),
    ("echo", 1),
    ("suffix", "end"),
]
BAD = [(CHAT, *case) for case in BAD_ANYWHERE + BAD_CHATS] + [(COMPLETIONS, *case) for case in BAD_COMPLETIONS]


def error_of(response, status):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == ("invalid_request_error" if status < 500 else "server_error")
    return error


@pytest.mark.parametrize(("path", "field", "value"), BAD, ids=lambda value: f"{value!a:.30}")
def test_a_bad_field_gets_a_400_that_names_it(client, path, field, value):
    error = error_of(client.post(path, content=json.dumps({**GOOD[path], "max_tokens": 1, field: value})), 400)
    assert error["param"].startswith(field)
    assert field in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000], ids=range(6))
def test_a_body_that_is_no_json_object_gets_a_400(client, body):
    assert error_of(client.post(COMPLETIONS, content=body), 400)["param"] == "body"


def test_deep_nesting_in_a_message_is_never_a_server_error(client):
    for depth in (10, 600, 900, 2000):
        body = (
            '{"max_tokens": 1, "messages": [{"role": "user", "content": "a", "x": ' + "[" * depth + "]" * depth + "}]}"
        )
        assert client.post(CHAT, content=body).status_code in (200, 400)


def test_overflow_is_worded_as_clients_expect(client):
    error = error_of(client.post(COMPLETIONS, json={"prompt": [1] * 5000, "stream": True}), 400)
    assert error["message"] == f"prompt is too long: 5000 tokens > {CONTEXT - 1} maximum context length"
    error = error_of(client.post(CHAT, json={"messages": [{"role": "user", "content": "1" * 5000}]}), 400)
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")


def test_wrong_paths_and_methods_get_errors_of_the_same_form(client):
    assert "/v1/embeddings" in error_of(client.post("/v1/embeddings"), 404)["message"]
    error_of(client.get("/v1/models/other"), 404)
    error_of(client.get(CHAT), 405)


def test_bad_requests_disturb_no_other_stream(client):
    with client.stream("POST", COMPLETIONS, json={"prompt": "a", "max_tokens": 300, "stream": True}) as response:
        for field, value in BAD_COMPLETIONS:
            client.post(COMPLETIONS, content=json.dumps({"prompt": "a", field: value}))
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a" * 300


def test_a_failed_stream_ends_with_an_error_and_the_server_stays_healthy(client):
    body = {"prompt": "a", "seed": FAILS_ALONE}
    error = error_of(client.post(COMPLETIONS, json=body), 500)
    assert json.loads(client.post(COMPLETIONS, json=body | {"stream": True}).text[6:]) == {"error": error}
    assert client.get("/health").status_code == 200


def test_if_the_loop_dies_requests_and_health_get_503(own_client):
    assert (
        "fell over"
        in error_of(own_client.post(COMPLETIONS, json={"prompt": [1], "seed": BREAKS_THE_LOOP}), 503)["message"]
    )
    error_of(own_client.post(COMPLETIONS, json={"prompt": [1], "stream": True}), 503)
    error_of(own_client.get("/health"), 503)


def test_a_model_without_a_tokenizer_takes_ids_and_refuses_text(own_client):
    reply = own_client.post(COMPLETIONS, json={"prompt": [5], "max_tokens": 1, "logprobs": 0}).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == ["token_id:5"]
    assert "no tokenizer" in error_of(own_client.post(CHAT, json=GOOD[CHAT]), 400)["message"]


def test_a_busy_port_is_refused_by_number():
    with listen("127.0.0.1", 0) as taken, pytest.raises(SetupError, match=f"port {taken.getsockname()[1]} .* in use"):
        listen(*taken.getsockname())

"""The queue, and the limits on connections, time and bodies."""

import json
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lanewise.core.errors import RequestError
from lanewise.server.bodies import MAX_DEPTH, MAX_VALUES, parse_json
from lanewise.server.limits import Limits
from tests.support.operation import (
    BRIEF,
    COMPLETIONS,
    COUNT_TOKENS,
    HELLO,
    MESSAGES,
    SILENT,
    answer,
    head,
    is_closed,
    post,
    scripted,
    serving,
)
from tests.support.scripted_lanes import eventually

HEALTH = head("/health", method="GET")


@pytest.fixture(scope="module")
def usual():
    with serving() as served:
        yield served


@pytest.fixture(scope="module")
def impatient():
    with serving(request_s=0.3, idle_s=0.5, body_bytes=50_000, body_bytes_per_s=1000) as served:
        yield served


def error_of(connection):
    response = answer(connection)
    return response.status, json.load(response)["error"]


def dribble(connection):
    """Send a byte at a time, until the server has something to say."""
    for _ in range(400):
        if select.select([connection], [], [], 0.05)[0]:
            return
        connection.sendall(b"a")
    raise AssertionError("the server went on listening")


def test_a_full_queue_answers_429_before_it_has_the_body_and_queries_go_on():
    with serving(scripted(parallel=1), queue=1) as served:
        holders = [served.connect(post(COMPLETIONS, SILENT)) for _ in range(2)]
        eventually(lambda: len(served.lanes.streams) == 2)
        response = answer(served.connect(head(MESSAGES, "Content-Length: 1000")))
        assert (response.status, json.load(response)["error"]["type"]) == (429, "rate_limit_error")
        assert int(response.headers["Retry-After"]) > 0
        assert served.client.post(COMPLETIONS, json={"prompt": "a" * 4_000_000}).status_code == 429
        assert served.client.post(COUNT_TOKENS, json=HELLO).json()["input_tokens"] > 0
        assert served.client.get("/health").status_code == 200
        holders[0].close()
        eventually(lambda: served.client.post(COMPLETIONS, json=BRIEF).status_code == 200)


def test_queries_and_health_answer_while_every_tokenising_thread_is_busy(usual, monkeypatch):
    release, prepare = threading.Event(), usual.engine.prepare
    monkeypatch.setattr(
        "lanewise.server.endpoint.prepare", lambda *_: release.wait(60) and [prepare("a", {"max_tokens": 1})]
    )
    try:
        waiting = [usual.connect(post(COMPLETIONS, BRIEF)) for _ in range(40)]
        eventually(lambda: usual.metric("open_requests") == len(waiting))
        assert usual.client.post(COUNT_TOKENS, json=HELLO).status_code == 200
        assert usual.client.get("/health").status_code == 200
    finally:
        release.set()
    assert {answer(connection).status for connection in waiting} == {200}


@pytest.mark.parametrize("path", [COUNT_TOKENS, "/tokenize"])
def test_counting_goes_far_past_the_context_but_refuses_a_flood_from_its_first_part(usual, path, monkeypatch):
    def count(words):
        return usual.client.post(path, json=HELLO | {"messages": [{"role": "user", "content": " word" * words}]})

    short, long = (count(words).json() for words in (1, 200_001))
    assert long.get("count", long.get("input_tokens")) == short.get("count", short.get("input_tokens")) + 200_000
    monkeypatch.setattr(type(usual.engine.tokenizer), "encode_quoted", lambda *_: pytest.fail("it was read whole"))
    assert (flood := count(3_000_000)).status_code == 400
    assert flood.json()["error"]["message"].startswith("prompt is too long: about ")


def test_large_queries_take_turns_and_hold_up_nothing_else(usual, monkeypatch):
    release, started, encode = threading.Event(), [], usual.engine.encode

    def held(prompt, *options):
        if isinstance(prompt, str):
            started.append(prompt)
            assert release.wait(60)
        return encode(prompt, *options)

    monkeypatch.setattr(usual.engine, "encode", held)
    try:
        large = [usual.connect(post("/tokenize", {"prompt": "a", "more": " " * Limits.bulk_bytes})) for _ in range(8)]
        eventually(lambda: started)
        assert usual.client.post(COMPLETIONS, json=BRIEF).status_code == 200
        assert usual.client.post(COUNT_TOKENS, json=HELLO, timeout=5).status_code == 200
        assert len(started) == 1
    finally:
        release.set()
    assert {answer(connection).status for connection in large} == {200}


def test_a_pool_of_clients_with_long_conversations_is_served(usual):
    body = json.dumps({**BRIEF, "history": [{"role": "tool", "content": 'if (a[0]) { b("\\") }\n' * 100}] * 2000})
    assert len(body) > 4_000_000
    with ThreadPoolExecutor(32) as pool:
        bodies = [body] * 4 + [json.dumps(BRIEF)] * 60
        assert set(pool.map(lambda body: usual.client.post(COMPLETIONS, content=body).status_code, bodies)) == {200}


def test_connections_beyond_the_limit_get_503_unless_an_idle_one_can_go():
    with serving(scripted(parallel=1), queue=1, spare_connections=0) as served:
        working = [served.connect(post(COMPLETIONS, SILENT)) for _ in range(2)]
        eventually(lambda: len(served.lanes.streams) == 2)
        status, error = error_of(surplus := served.connect(HEALTH))
        assert (status, error["message"]) == (503, "the server has its limit of 2 connections")
        surplus.close()
        working.pop().close()
        eventually(lambda: len(served.server.server_state.connections) == 1)
        idle = served.connect()
        eventually(lambda: time.sleep(0.2) or served.client.get("/health").status_code == 200)
        assert is_closed(idle)
        assert len(served.lanes.streams) == 1


@pytest.mark.parametrize("start", [b"POST /", head(COMPLETIONS, "Content-Length: 1000")], ids=["head", "body"])
def test_a_request_that_dribbles_gets_408(impatient, start):
    connection = impatient.connect(start)
    dribble(connection)
    status, error = error_of(connection)
    assert (status, error["code"]) == (408, "request_timeout")


def test_a_body_that_keeps_coming_may_take_longer(impatient):
    body = json.dumps({**BRIEF, "padding": " " * 40_000}).encode()
    connection = impatient.connect(head(COMPLETIONS, f"Content-Length: {len(body)}") + body[:20_000])
    time.sleep(0.7)
    connection.sendall(body[20_000:])
    assert answer(connection).status == 200


def test_idle_connections_are_closed_but_not_one_that_waits_for_its_reply(impatient):
    waiting = impatient.connect(post(COMPLETIONS, SILENT))
    unused, used = impatient.connect(), impatient.connect(HEALTH)
    refused = impatient.connect(head("/nothing", "Content-Length: 1000"))
    assert answer(refused).status == 404
    refused.sendall(b"a")
    assert all(map(is_closed, (unused, used, refused)))
    assert not select.select([waiting], [], [], 0.2)[0]
    waiting.close()


def test_a_declared_size_over_the_limit_gets_413_without_the_body(usual):
    status, error = error_of(usual.connect(head(MESSAGES, f"Content-Length: {Limits.body_bytes + 1}")))
    assert (status, error["type"]) == (413, "request_too_large")


def test_a_chunked_body_gets_413_as_it_passes_the_limit(impatient):
    chunks = (b"2710\r\n" + b" " * 10_000 + b"\r\n") * 6
    status, error = error_of(impatient.connect(head(COUNT_TOKENS, "Transfer-Encoding: chunked") + chunks))
    assert (status, error["message"]) == (413, "the body is larger than 50000 bytes")


def test_endless_headers_are_refused(usual):
    assert answer(usual.connect(b"GET / HTTP/1.1\r\nCookie: " + b"a" * Limits.head_bytes)).status == 400


def test_open_bodies_share_a_limit_and_give_their_share_back():
    padding = {"padding": " " * 6000}
    with serving(all_bodies_bytes=10_000) as served:
        holder = served.connect(post(COMPLETIONS, SILENT | padding))
        eventually(lambda: served.lanes.busy)
        assert served.client.post(COMPLETIONS, json=BRIEF | padding).status_code == 429
        holder.close()
        eventually(lambda: served.client.post(COMPLETIONS, json=BRIEF | padding).status_code == 200)


@pytest.mark.parametrize(
    ("value", "field", "cause"),
    [
        ("[" * MAX_DEPTH + "]" * MAX_DEPTH, "body", f"nested more than {MAX_DEPTH} deep"),
        ("[" + "[]," * (MAX_VALUES // 2) + "0]", "body", f"more than {MAX_VALUES} values"),
        *((f'[{{"a": {number}}}]', "extra", "finite") for number in ("NaN", "-Infinity", "1e999", "9" * 1_000_000)),
    ],
    ids=["depth", "values", "NaN", "infinity", "exponent", "digits"],
)
def test_json_beyond_a_limit_gets_a_400_that_states_it(usual, value, field, cause):
    response = usual.client.post(COMPLETIONS, content=f'{{"prompt": "a", "max_tokens": 1, "extra": {value}}}')
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("text", ["[" * 200, "]" * 200, '"' + "{" * 200, "\\", '\\"]]', "\ud83d"])
def test_only_brackets_outside_strings_count_as_nesting(text):
    value = [2**64, -1.5e300]
    for _ in range(MAX_DEPTH - 2):
        value = [text, value]
    assert parse_json(json.dumps({text: value}).encode()) == {text: value}
    with pytest.raises(RequestError, match="nested"):
        parse_json(json.dumps({text: [value]}).encode())

"""Keys, origins and the Host header."""

import base64
from dataclasses import replace

import anthropic
import openai
import pytest

from lanewise.core.errors import SetupError
from lanewise.core.messages.stats import Totals
from lanewise.server.access import Access
from lanewise.server.protocols.table import EXCHANGES, QUERIES
from tests.support.operation import BRIEF, CHAT, COMPLETIONS, HELLO, SILENT, scripted, serving
from tests.support.scripted_lanes import eventually

APP = "http://app.example:3000"
KEY = {"x-api-key": "first"}
BASIC = {"Authorization": f"Basic {base64.b64encode(b'anyone:first').decode()}"}


@pytest.fixture(scope="module")
def plain():
    with serving() as served:
        yield served


@pytest.fixture(scope="module")
def guarded():
    with serving(access=Access(["first", "second"], [f"{APP}/"], ["Host.Docker.Internal"])) as served:
        yield served


def status(served, headers):
    return served.client.post(COMPLETIONS, json=BRIEF, headers=headers).status_code


def test_a_key_guards_everything_but_health(guarded):
    for path in (*EXCHANGES, *QUERIES):
        assert guarded.client.post(path, json=HELLO).status_code == 401, path
    for path in ("/", "/static/styles/page.css", "/lanes", "/metrics", "/v1/models", "/health/", "/nothing"):
        assert guarded.client.get(path).status_code == 401, path
    assert guarded.client.get("/health").status_code == 200


@pytest.mark.parametrize(
    "headers",
    [KEY, BASIC, {"Authorization": "bearer second"}, {"Authorization": "Bearer second", "x-api-key": "stale"}],
    ids=["x-api-key", "password", "bearer", "one of two"],
)
def test_any_of_the_keys_is_taken_in_any_form(guarded, headers):
    assert status(guarded, headers) == 200


@pytest.mark.parametrize(
    "value", [b"Bearer firs", b"Bearer first2", b"Bearer", b"first", b"Bearer \xe9", b"Basic \xe9"]
)
def test_a_wrong_key_is_refused(guarded, value):
    assert status(guarded, {"Authorization": value}) == 401


def test_both_sdks_send_their_key_and_understand_its_refusal(guarded):
    with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="first") as sdk:
        assert sdk.chat.completions.create(**HELLO).usage.completion_tokens == 3
        with pytest.raises(openai.AuthenticationError) as refusal:
            sdk.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"
    with anthropic.Anthropic(base_url=guarded.url, api_key="second") as sdk:
        assert sdk.messages.create(**HELLO).usage.output_tokens == 3
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            sdk.with_options(api_key="wrong").messages.create(**HELLO)
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("origin", [APP, "null", "http://127.0.0.1:1"])
def test_a_foreign_page_cannot_start_a_generation_with_a_simple_post(plain, origin):
    before = len(plain.lanes.requests)
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    response = plain.client.post(COMPLETIONS, content='{"prompt": "a", "max_tokens": 1}', headers=headers)
    assert (response.status_code, len(plain.lanes.requests)) == (403, before)
    assert "--cors" in response.json()["error"]["message"]
    assert not [name for name in response.headers if name.startswith("access-control")]


def test_the_servers_own_page_is_not_foreign_even_behind_a_proxy(plain):
    assert status(plain, {"Origin": plain.url}) == 200
    assert status(plain, {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}) == 200


def test_an_allowed_origin_passes_its_preflight_without_a_key_and_can_read_a_refusal(guarded):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = guarded.client.options(COMPLETIONS, headers={"Origin": APP, **asks})
    refusal = guarded.client.post(COMPLETIONS, json=BRIEF, headers={"Origin": APP})
    assert (preflight.status_code, refusal.status_code, status(guarded, {"Origin": APP, **KEY})) == (200, 401, 200)
    assert preflight.headers["access-control-allow-origin"] == refusal.headers["access-control-allow-origin"] == APP
    assert status(guarded, {"Origin": "http://other.example", **KEY}) == 403


def test_another_page_cannot_borrow_the_password_that_a_browser_remembers(guarded):
    assert status(guarded, {"Origin": APP, **BASIC}) == 401


def test_a_star_allows_every_origin():
    with serving(access=Access(origins=["*"])) as served:
        assert status(served, {"Origin": "app://notes"}) == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "127.0.0.1:9", "[::1]:8080", "llm.localhost"])
def test_loopback_answers_to_its_own_names(plain, host):
    assert status(plain, {"Host": host}) == 200


@pytest.mark.parametrize("host", ["evil.example", "localhost.evil.example", "127.0.0.1.example", "a@localhost", ""])
def test_loopback_refuses_a_foreign_host(plain, host):
    response = plain.client.get("/v1/models", headers={"Host": host, "Origin": f"http://{host}"})
    assert (response.status_code, response.json()["error"]["code"]) == (403, "host_not_allowed")


def test_a_name_can_be_allowed(plain, guarded):
    headers = {"Host": "host.docker.internal:8080", **KEY}
    assert (status(plain, headers), status(guarded, headers)) == (403, 200)


@pytest.mark.parametrize(
    ("settings", "host", "expected"),
    [
        ({}, "rebound.example", 403),
        ({}, "gpu-box.rebound.example", 403),
        ({}, "192.0.2.7.rebound.example", 403),
        ({}, "", 403),
        *(
            ({}, own, 200)
            for own in ("192.0.2.7:80", "[2001:db8::7]", "GPU-box:80", "gpu-box.local", "gpu-box.lab.example")
        ),
        ({"hosts": ["llm.example"]}, "llm.example", 200),
        ({"keys": ["first"]}, "llm.example", 200),
        ({"keys": ["first"], "hosts": ["llm.example"]}, "other.example", 403),
    ],
)
def test_beyond_loopback_a_name_must_be_the_machines_own_or_allowed_or_come_with_a_key(
    monkeypatch, settings, host, expected
):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-box")
    monkeypatch.setattr("socket.getfqdn", lambda: "gpu-box.lab.example")
    headers = [(b"host", host.encode()), (b"x-api-key", b"first")]
    fault = Access(**settings, loopback=False).fault({"headers": headers, "path": "/", "server": ("0.0.0.0", 80)})
    assert (fault.status if fault else 200) == expected


def test_only_a_named_origin_may_send_credentials():
    with serving(access=Access(origins=["*", APP])) as served:
        for origin, allowed, credentials in [(APP, APP, "true"), ("http://other.example", "*", None)]:
            headers = {"Origin": origin, "Cookie": "a=b"}
            preflight = served.client.options(COMPLETIONS, headers=headers | {"Access-Control-Request-Method": "POST"})
            for response in (preflight, served.client.post(COMPLETIONS, json=BRIEF, headers=headers)):
                assert response.status_code == 200
                assert response.headers.get("access-control-allow-credentials") == credentials
            assert preflight.headers["access-control-allow-origin"] == allowed


def test_a_doubled_slash_is_one_path_to_the_router_the_guard_the_metrics_and_the_errors():
    with serving(scripted(name="/models//m"), Access(["first"])) as served:
        client, root = served.client, served.url
        assert client.get(f"{root}//health").status_code == 200
        assert client.post(f"{root}//v1/messages", json=HELLO).json()["error"]["type"] == "authentication_error"
        client.headers.update(KEY)
        assert client.post(f"{root}/v1//chat/completions", json=HELLO).status_code == 200
        assert client.get(f"{root}/v1//models").status_code == 200
        assert client.get(f"{root}/v1/models//models//m").status_code == 200
        assert served.metric("requests_total", route=CHAT, status="200") == 1


def test_each_key_and_salt_has_prefixes_of_its_own_and_two_keys_count_as_one_of_them(guarded):
    def namespace(headers, **fields):
        guarded.client.post(COMPLETIONS, json=BRIEF | fields, headers=headers).raise_for_status()
        return guarded.lanes.requests[-1].namespace

    second = {"Authorization": "Bearer second"}
    salted = [namespace(KEY, cache_salt="a"), namespace(KEY, cache_salt="a", extra_key="b")]
    assert len({namespace(KEY), namespace(second), namespace(second, cache_salt="a"), *salted}) == 5
    assert namespace(KEY) == namespace(BASIC) == namespace(KEY | second)
    assert namespace(second | {"x-api-key": "wrong"}) == namespace(second)


def test_a_key_is_shown_only_its_own_streams_and_cache_hits():
    with serving(access=Access(["first", "second"])) as served:
        stats = served.lanes.stats
        served.lanes.stats = lambda: replace(stats(), totals=Totals(prompt_tokens=6, cached_tokens=2))
        for _ in range(2):
            served.client.post(COMPLETIONS, json=BRIEF | {"prompt": [1, 2, 3]}, headers=KEY)
        with served.client.stream("POST", COMPLETIONS, json=SILENT | {"stream": True}, headers=KEY):
            eventually(lambda: [lane.stream_id for lane in served.engine.stats.lanes] == [2])
            for key, lanes, prompt, cached in [("first", 1, 6, 2), ("second", 0, 0, 0)]:
                served.client.headers["x-api-key"] = key
                report = served.client.get("/lanes").json()
                assert (len(report["lanes"]), report["streams"]) == (lanes, 1)
                for name, count in {"prompt_tokens": prompt, "cached_tokens": cached}.items():
                    assert report["totals"][name] == served.metric(f"{name}_total") == count


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"keys": [""]}, "API key"), ({"origins": ["localhost:3000"]}, "--cors"), ({"hosts": ["a:80"]}, "--allow-host")],
)
def test_a_setting_that_could_never_match_is_refused(setting, message):
    with pytest.raises(SetupError, match=message):
        Access(**setting)

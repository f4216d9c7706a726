"""Keys, origins and the Host header."""

import base64

import anthropic
import openai
import pytest

from lanewise.core.errors import SetupError
from lanewise.server.access import Access
from lanewise.server.protocols.table import EXCHANGES, QUERIES
from tests.support.operation import BRIEF, COMPLETIONS, HELLO, serving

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
    for path in ("/", "/static/page.css", "/lanes", "/metrics", "/v1/models", "/health/", "/nothing"):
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


@pytest.mark.parametrize(("names", "expected"), [([], 200), (["llm.example"], 403)])
def test_beyond_loopback_names_are_checked_only_if_some_are_given(names, expected):
    with serving(access=Access(hosts=names, loopback=False)) as served:
        assert status(served, {"Host": "gpu-box"}) == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"keys": [""]}, "API key"), ({"origins": ["localhost:3000"]}, "--cors"), ({"hosts": ["a:80"]}, "--allow-host")],
)
def test_a_setting_that_could_never_match_is_refused(setting, message):
    with pytest.raises(SetupError, match=message):
        Access(**setting)

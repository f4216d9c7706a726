"""What an operator sees: the metrics and the log."""

import logging

from lanewise.core.messages.stats import CacheUse, Lane, Stats, Totals
from lanewise.server.log import LineFormatter
from tests.support.operation import BRIEF, CHAT, COMPLETIONS, HELLO, SILENT, post, serving
from tests.support.scripted_lanes import BREAKS_THE_LOOP, eventually

SECRET = " ".join(["my", "private", "words"])


def test_requests_are_counted_by_route_and_status_and_first_tokens_are_timed():
    with serving() as served:
        for body in (BRIEF, BRIEF | {"stream": True}, {"prompt": 7}):
            served.client.post(COMPLETIONS, json=body)
        with served.connect(post(COMPLETIONS, SILENT | {"stream": True})):
            eventually(lambda: served.lanes.busy)
        for status, count in {"200": 2, "400": 1, "499": 1}.items():
            eventually(lambda s=status, n=count: served.metric("requests_total", route=COMPLETIONS, status=s) == n)
        assert served.metric("first_token_seconds_count") == 2


def test_clients_cannot_add_series():
    with serving() as served:
        for index in range(3):
            for path in (f"/{index}", f"/v1/models/{index}", f"/static/{index}", f"/health?{index}"):
                served.client.get(path)
        routes = {sample.labels["route"] for sample in served.samples() if sample.name == "lanewise_requests_total"}
    assert routes == {"other", "/v1/models/{wanted}", "/static/{file}", "/health"}


def test_the_loops_stats_and_its_death_are_reported():
    with serving() as served:
        served.lanes.stats = lambda: Stats(
            (Lane(0, 9, 4, 12, 0, 0),), 3, Totals(5, 6, 7, 8, 9, 10, 11), CacheUse(12, 13, 14)
        )
        served.client.post(COMPLETIONS, json=BRIEF)
        eventually(lambda: served.metric("streams") == 1)
        totals = ("rounds", "rows", "prompt_tokens", "cached_tokens", "reply_tokens", "drafted", "accepted")
        names = [*(f"{name}_total" for name in totals), "cache_tokens", "cache_prefixes", "cache_disk_bytes"]
        assert [served.metric(name) for name in names] == list(range(5, 15))
        assert (served.metric("waiting_requests"), served.metric("engine_up")) == (3, 1)
        served.client.post(COMPLETIONS, json=BRIEF | {"seed": BREAKS_THE_LOOP})
        assert served.metric("engine_up") == 0


def test_no_prompt_reaches_the_log_even_through_a_bug(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "lanewise")
    chat = HELLO | {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 60}
    with serving() as served:
        assert SECRET in served.client.post(CHAT, json=chat).text
        assert served.client.post(CHAT, json=chat | {"messages": [{"role": SECRET}]}).status_code == 400
        monkeypatch.setattr("lanewise.server.endpoint.prepare", lambda *_: {}[SECRET])
        response = served.client.post(CHAT, json=chat)
    log = "\n".join(map(LineFormatter().format, caplog.records))
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "KeyError" in log
    assert "endpoint.py" in log
    assert SECRET not in log


def test_no_text_can_forge_a_line_of_the_log():
    record = logging.makeLogRecord({"msg": "Left out %s", "args": ("é\r\nStream 1: done\u2028\x1b[2J",)})
    assert LineFormatter().format(record) == r"Left out é\r\nStream 1: done\u2028\x1b[2J"


def test_no_text_can_forge_a_header():
    with serving() as served:
        for path in ("/v1/models/a%0D%0AForged:%201", "/static/a%0D%0AForged:%201/"):
            response = served.client.get(path)
            assert response.status_code in (307, 404)
            assert "forged" not in response.headers

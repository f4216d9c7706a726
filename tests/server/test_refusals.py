"""Every refusal has one line in the log, with its cause, and the image's health check follows /health."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lanewise.server.access import Access
from lanewise.server.log import LineFormatter
from tests.support.operation import BRIEF, CHAT, COMPLETIONS, RESPONSES, answer, head, serving
from tests.support.scripted_lanes import FAILS_ALONE

KEY, APP = "key-4711", "http://app.example"
PREFLIGHT = {"Origin": APP, "Access-Control-Request-Method": "BREW"}
TOO_LONG = {"input": "1" * 9000, "stream": True}


@pytest.fixture(scope="module")
def served():
    with serving(access=Access([KEY], [APP]), request_s=0.3, body_bytes=50_000, head_bytes=2000) as served:
        served.client.headers["x-api-key"] = KEY
        yield served


def logged(caplog):
    (line,) = (LineFormatter().format(record) for record in caplog.records if record.levelno >= logging.WARNING)
    assert line.isprintable()
    assert KEY not in line
    return line


@pytest.mark.parametrize(
    ("method", "path", "given", "cause"),
    [
        ("POST", CHAT, {"content": "{"}, "400: the body is not valid JSON"),
        ("POST", COMPLETIONS, {"json": BRIEF | {"lora": [1]}}, "400: lora is not supported"),
        ("POST", COMPLETIONS, {"json": {"prompt": [1] * 5000}}, "400: prompt is too long: 5000 tokens"),
        ("POST", RESPONSES, {"json": TOO_LONG}, "400: prompt is too long"),
        ("POST", "/detokenize", {"json": {"tokens": [-1]}}, "400: tokens must be ids"),
        ("POST", COMPLETIONS, {"json": {"prompt": [f'it\'s "{KEY}"' * 9]}, "headers": {"x-api-key": f"{KEY}2"}}, "401"),
        ("POST", COMPLETIONS, {"json": {"prompt": [1, f'it\'s "{KEY}" ' * 9]}}, "400: a token id in prompt"),
        ("GET", "/v1/models", {"headers": {"Host": "other.example"}}, "403: the Host 'other.example'"),
        ("GET", "/v1/models", {"headers": {"Origin": "http://other.example"}}, "403: pages from"),
        ("GET", f"/v1/a%0D%0A%1B?key={KEY}", {}, "404: Not Found"),
        ("GET", CHAT, {}, "405: Method Not Allowed"),
        ("POST", CHAT, {"content": " " * 50_001}, "413: the body is larger"),
        ("POST", COMPLETIONS, {"json": BRIEF | {"seed": FAILS_ALONE}}, "500: the logits are not finite"),
        ("POST", COMPLETIONS, {"json": BRIEF | {"seed": FAILS_ALONE, "stream": True}}, "500: the logits are not"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_a_refused_request_is_logged_once_with_its_cause(served, caplog, method, path, given, cause):
    served.client.request(method, path, **given)
    assert re.match(rf"Refused {method} /\S+ with {cause}", logged(caplog))


def test_a_refused_preflight_is_logged(served, caplog):
    assert served.client.options(CHAT, headers=PREFLIGHT).status_code == 400
    assert "CORS method" in logged(caplog)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (head(CHAT, f"x-api-key {KEY}"), "400: it is not valid HTTP"),
        (head(CHAT, "a: " + "b" * 3000)[:-4], "400: the headers are larger than 2000 bytes"),
        (head(CHAT, f"x-api-key: {KEY}", "Content-Length: 9"), "408: the request was sent too slowly"),
    ],
    ids=["broken", "large", "slow"],
)
def test_a_refused_connection_is_logged_once_with_its_cause(served, caplog, capfd, sent, cause):
    assert answer(served.connect(sent)).status == int(cause[:3])
    assert cause in logged(caplog)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("flag", ["--port\0{}", "--port={}"], ids=["apart", "joined"])
def test_the_images_health_check_needs_no_key_and_fails_when_health_does(tmp_path, flag):
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text().replace("\\\n", "")
    check = re.search(r"^HEALTHCHECK .*? CMD (.*)", dockerfile, re.MULTILINE)[1]
    with serving(access=Access([KEY], loopback=True)) as served:
        (words := tmp_path / "cmdline").write_text(f"lanewise\0serve\0{flag.format(served.address[1])}\0")
        command = ["sh", "-c", check.replace("/proc/1/cmdline", str(words))]
        env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
        assert subprocess.run(command, env=env).returncode == 0
        served.engine.close()
        assert subprocess.run(command, env=env, capture_output=True).returncode == 1

"""Signals, and an engine that dies. Where it takes processes, they are `lanewise serve` with a scripted loop."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.operation import BRIEF, COMPLETIONS, SILENT, Turnstile, answer, head, post, scripted, serving
from tests.support.scripted_lanes import CONTEXT, NEVER_SPEAKS, eventually

SERVE = """
from lanewise.commands import main
from lanewise.core.client import process_client

real = process_client.ProcessClient
process_client.ProcessClient = lambda name, *rest: real("tests.support.scripted_lanes:ScriptedLanes", *rest)
{patch}
main()
"""


@contextmanager
def command(*flags, patch="", **variables):
    words = [sys.executable, "-c", SERVE.format(patch=patch), "serve", "--synthetic", "script", "--port", "0", *flags]
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | variables, "start_new_session": True}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **settings) as process:
        try:
            log = [""]
            while not log[-1].startswith("Serving"):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            with httpx.Client(base_url=log[-1].split()[-1].removesuffix("/v1"), timeout=30, trust_env=False) as client:
                yield process, client, "".join(log)
        finally:
            process.kill()


def last_error(text):
    return json.loads(text.split("data: ")[-1])["error"]["message"]


def test_sigterm_to_the_whole_group_lets_open_requests_finish_and_exits_with_0():
    with command("--cors", "*", LANEWISE_API_KEY="one two") as (process, client, log):
        assert "Warning" not in log
        assert log.endswith(f"Serving script on cpu, context {CONTEXT}, no drafter, at {client.base_url}/v1\n")
        assert client.get("/v1/models").status_code == 401
        client.headers["x-api-key"] = "two"
        with client.stream("POST", COMPLETIONS, json={"prompt": [1], "max_tokens": 500, "stream": True}) as response:
            os.killpg(process.pid, signal.SIGTERM)
            assert response.read().endswith(b"data: [DONE]\n\n")
        log = process.communicate(timeout=30)[1]  # returns once the loop's process has let go of the pipe too
        assert (process.returncode, "Traceback" in log) == (0, False)


def test_a_killed_engine_fails_open_requests_and_then_the_process_and_an_open_address_is_warned_of():
    beyond_loopback = "import lanewise.server.access as access; access.is_loopback = lambda name: False"
    with command(patch=beyond_loopback) as (process, client, log):
        assert "--api-key" in log
        with client.stream("POST", COMPLETIONS, json={"prompt": [1], "seed": NEVER_SPEAKS, "stream": True}) as response:
            for child in psutil.Process(process.pid).children():
                if "spawn_main" in " ".join(child.cmdline()):
                    child.kill()
            assert "process died" in last_error(response.read().decode())
        log = process.communicate(timeout=30)[1]
        assert (process.returncode, "Traceback" in log) == (1, False)
        assert re.match("error: the engine died: .*process died", log.splitlines()[-1])


def test_a_draining_server_refuses_new_requests_and_finishes_open_ones():
    turnstile = Turnstile(lanes := scripted())
    with serving(lanes, drain_s=60) as served:
        waiting = served.connect(post(COMPLETIONS, BRIEF))
        eventually(lambda: lanes.busy)
        served.server.handle_exit(signal.SIGTERM, None)
        assert served.client.get("/health").status_code == 503
        assert served.client.post(COMPLETIONS, json=BRIEF).json()["error"]["message"] == "the server is stopping"
        assert served.metric("open_requests") == 1
        turnstile.open()
        assert json.load(answer(waiting))["usage"]["completion_tokens"] == 3
        eventually(lambda: not served.thread.is_alive())
        assert served.engine.failure == "the engine was closed"


@pytest.mark.parametrize(
    ("signals", "drain_s"),
    [([signal.SIGTERM], 0.2), ([signal.SIGTERM] * 2, 600), ([signal.SIGINT], 600)],
    ids=["time is up", "second signal", "ctrl-c"],
)
def test_requests_that_are_not_waited_for_get_errors(signals, drain_s):
    with serving(drain_s=drain_s) as served:
        whole, streamed = (served.connect(post(COMPLETIONS, SILENT | {"stream": stream})) for stream in (False, True))
        eventually(lambda: len(served.lanes.streams) == 2)
        for number in signals:
            served.server.handle_exit(number, None)
        assert answer(whole).status == 503
        assert last_error(answer(streamed).read().decode()) == "the engine was closed"
        eventually(lambda: not served.thread.is_alive())


def test_a_half_sent_request_does_not_hold_up_the_end(capfd):
    with serving(request_s=600) as served:
        served.connect(head(COMPLETIONS, "Content-Length: 10"))
        eventually(lambda: served.server.server_state.tasks)
        served.server.handle_exit(signal.SIGINT, None)
        eventually(lambda: not served.thread.is_alive())
    assert capfd.readouterr().err == ""

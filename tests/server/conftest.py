import shutil
import threading
from contextlib import contextmanager

import httpx
import pytest

from lanewise.families.qwen35.chat import markup
from lanewise.server.listener import base_url, listen
from lanewise.server.web import WebServer
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import TAGGED, real_template
from tests.support.models import smollm2
from tests.support.scripted_lanes import CONTEXT, scripted_client


@contextmanager
def scripted_server(target, context=CONTEXT):
    """A client of a real server on a free port, and the script behind it."""
    engine, lanes = scripted_client(target, context)
    server = WebServer(engine)
    with listen("127.0.0.1", 0) as listener:
        client = httpx.Client(base_url=base_url(listener).removesuffix("/v1"), timeout=30, trust_env=False)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client:
                yield client, lanes
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def browser():
    """The Chromium that is on PATH."""
    from playwright.sync_api import expect, sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture(scope="module")
def served():
    with scripted_server(str(smollm2())) as pair:
        yield pair


@pytest.fixture
def client(served):
    return served[0]


@pytest.fixture
def lanes(served):
    return served[1]


@pytest.fixture
def own_client():
    """For a test that may break its server. The model has no tokenizer."""
    with scripted_server(None) as (client, _):
        yield client


@pytest.fixture(scope="session")
def ours():
    with scripted_server(chat_tokenizer(TAGGED, markup)) as pair:
        yield pair


@pytest.fixture(scope="session")
def published():
    with scripted_server(chat_tokenizer(real_template(), markup)) as pair:
        yield pair


@pytest.fixture(scope="module", params=["ours", "published"])
def chatting(request):
    """Like `served`, with reasoning and tools in Qwen3.5's markup: behind our own template, and behind its real one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(chatting):
    lanes = chatting[1]
    lanes.replies.clear()
    return lanes

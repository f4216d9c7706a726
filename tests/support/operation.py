"""A real server on loopback with limits of a test's choosing, and clients that misbehave as SDKs will not."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from http.client import HTTPResponse

import httpx
from prometheus_client.parser import text_string_to_metric_families

from lanewise.core.client.thread_client import ThreadClient
from lanewise.core.family import tokenizer_of
from lanewise.core.options import Options
from lanewise.core.weights.source import open_checkpoint
from lanewise.server.limits import Limits
from lanewise.server.listener import listen
from lanewise.server.web import WebServer
from tests.support.models import SMOLLM2
from tests.support.scripted_lanes import CONTEXT, NEVER_SPEAKS, ScriptedLanes

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
BRIEF = {"prompt": "a", "max_tokens": 3}
SILENT = {"prompt": "a", "seed": NEVER_SPEAKS}

_OPTIONS = Options(synthetic="script")


@cache
def tokenizer():
    return tokenizer_of(open_checkpoint(SMOLLM2))


def scripted(own_tokenizer=None, **summary):
    lanes = ScriptedLanes(_OPTIONS, lambda line: None)
    lanes.adopt(own_tokenizer or tokenizer(), CONTEXT)
    lanes.summary = replace(lanes.summary, **summary)
    return lanes


def head(path, *headers, method="POST"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def post(path, body, *headers):
    data = json.dumps(body).encode()
    return head(path, f"Content-Length: {len(data)}", *headers) + data


def answer(connection):
    """The next answer on a raw connection, read as far as its headers."""
    response = HTTPResponse(connection)
    response.begin()
    return response


def is_closed(connection):
    """Reads whatever is left; a connection that stays open is a timeout."""
    try:
        while connection.recv(1 << 20):
            pass
    except ConnectionResetError:
        pass
    return True


class Served:
    def __init__(self, stack, lanes, access, limits):
        self._stack, self.lanes = stack, lanes
        self.engine = ThreadClient(lambda options, report: lanes, _OPTIONS)
        self.server = WebServer(self.engine, access, limits)
        listener = stack.enter_context(listen("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.url = "http://{}:{}".format(*self.address)
        self.thread = threading.Thread(target=self.server.run, args=([listener],))
        self.thread.start()
        stack.callback(self.thread.join)
        stack.callback(setattr, self.server, "should_exit", True)
        self.client = stack.enter_context(httpx.Client(base_url=self.url, timeout=30, trust_env=False, verify=False))

    def connect(self, data=b""):
        connection = self._stack.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
        connection.settimeout(20)
        connection.connect(self.address)
        connection.sendall(data)
        return connection

    def samples(self):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == f"lanewise_{name}" and s.labels == labels)


@contextmanager
def serving(lanes=None, access=None, **limits):
    with ExitStack() as stack:
        yield Served(stack, lanes or scripted(), access, Limits(**limits))


class Turnstile:
    """Lets a loop run one round at a time, until it is opened."""

    def __init__(self, lanes):
        self.waiting, self._open = threading.Event(), False
        self._turns, advance = threading.Semaphore(0), lanes.advance

        def held():
            if not self._open:
                self.waiting.set()
                assert self._turns.acquire(timeout=30)
            return advance()

        lanes.advance = held

    def turn(self):
        """Run a round, and wait until the loop is about to run the next."""
        assert self.waiting.wait(20)
        self.waiting.clear()
        self._turns.release()
        assert self.waiting.wait(20)

    def open(self):
        self._open = True
        self._turns.release()

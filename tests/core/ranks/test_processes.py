"""Ranks as real processes, which may die or hang. None is ever left behind."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from lanewise import Engine, GenerationError
from tests.families.qwen35.models import tiny_qwen35
from tests.support.scripted_lanes import eventually

PROMPT, CONTEXT = [5, 6, 7], 4096
SMALL = {"device": "cpu", "context": CONTEXT, "parallel": 1, "no_drafts": True}
ENDLESS = {"max_tokens": CONTEXT - 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return str(tiny_qwen35(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def expected(target):
    with Engine(target, **SMALL) as engine:
        return engine.generate(PROMPT, max_tokens=8, ignore_eos=True)


def followers(parent):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("startup.follower" in " ".join(child.cmdline()))
    return found


def listening(processes):
    return {own.laddr.ip for each in processes for own in each.net_connections() if own.status == "LISTEN"}


def assert_gone(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(runs, processes)))


@pytest.mark.parametrize(
    ("ranks", "fault", "cause"),
    [(3, signal.SIGKILL, "rank [12] died: Killed"), (2, signal.SIGSTOP, "rank 1 has not been heard from for 6 s")],
)
def test_an_engine_has_one_devices_bits_until_a_follower_is_lost(target, expected, ranks, fault, cause):
    with Engine(target, tensor_parallel=ranks, **SMALL) as engine, ThreadPoolExecutor(1) as thread:
        assert engine.generate(PROMPT, max_tokens=8, ignore_eos=True).logprobs == expected.logprobs
        others = followers(os.getpid())
        assert len(others) == ranks - 1
        assert listening([psutil.Process(), *others]) == {"127.0.0.1"}

        reply = thread.submit(engine.generate, PROMPT, **ENDLESS)
        others[-1].send_signal(fault)
        with pytest.raises(GenerationError, match=cause):
            reply.result()
        assert_gone(others)
        with pytest.raises(GenerationError, match=cause):
            engine.generate(PROMPT)


@contextmanager
def serve(target, *flags):
    command = [sys.executable, "-m", "lanewise", "serve", "--target", target, "--device", "cpu", "--port", "0"]
    command += ["--no-drafts", "--parallel", "1", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def line_with(process, words):
    lines = []
    while not lines or words not in lines[-1]:
        lines.append(process.stderr.readline())
        assert lines[-1], "".join(lines)
    return lines[-1]


def test_two_machines_serve_as_one_turn_strangers_away_and_end_together(target, expected):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        cluster = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", unused.getsockname()[1]
    with ExitStack() as stack:
        second = stack.enter_context(serve(target, "-tp", 2, *cluster, "--node-rank", 1))
        first = stack.enter_context(serve(target, "-tp", 2, *cluster))
        url = line_with(first, "Serving").split()[-1] + "/completions"
        with serve(target, "-tp", 2, *cluster, "--node-rank", 1) as stranger:
            assert line_with(stranger, "error") == "error: another machine has joined with --node-rank 1\n"

        body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = httpx.post(url, json=body | {"max_tokens": 8}, trust_env=False, timeout=60)
        assert reply.json()["choices"][0]["token_ids"] == expected.token_ids

        (leader,) = [child for child in psutil.Process(first.pid).children() if listening([child])]
        ranks = [leader, *followers(second.pid)]
        leader.suspend()
        refusal = httpx.post(url, json=body | ENDLESS, trust_env=False, timeout=60)
        assert refusal.is_server_error
        assert "rank 0 has not been heard from for 6 s" in refusal.text
        assert (line_with(second, "error:"), second.wait(20)) == ("error: the first rank has gone\n", 1)
        assert_gone(ranks)

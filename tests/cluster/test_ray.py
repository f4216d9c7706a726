"""`lanewise serve --replicas 2` with real weights, on a Ray cluster that keeps to loopback."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from lanewise import Engine
from tests.core.ranks.test_processes import assert_gone, followers, line_with, listening
from tests.families.llama.models import tiny_llama
from tests.support.models import smollm2
from tests.support.scripted_lanes import eventually

pytest.importorskip("ray.serve")

HEAD = """
import sys, ray
context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]


@pytest.fixture(scope="module")
def environment():
    """Even with statistics off, `ray start` reports that they are, and any head asks the clouds' metadata services
    where it is. One that `ray.init` starts, and that finds a cluster file in its home, does neither."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the sockets in it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback the node's address
        }


@contextmanager
def running(command, environment, **pipes):
    with subprocess.Popen([sys.executable, *command], env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


@pytest.fixture(scope="module")
def head(environment):
    with running(["-c", HEAD], environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield psutil.Process(process.pid), address


def serve(address, *flags):
    return ["-m", "lanewise", "serve", "--target", str(smollm2()), "--port", "0", "--ray-address", address, *flags]


def replicas(head):
    """Their processes, in order."""
    titles = {}
    for process in head.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            titles[" ".join(process.cmdline())] = process
    return [titles[title] for title in sorted(titles) if title.startswith("ray::ServeReplica")]


def pieces(sdk, messages):
    controls = {"seed": 5, "temperature": 0.9, "frequency_penalty": 0.4, "extra_body": {"ignore_eos": True}}
    for chunk in sdk.chat.completions.create(
        model="any", messages=messages, max_tokens=120, stream=True, logprobs=True, **controls
    ):
        for token in chunk.choices[0].logprobs.content if chunk.choices[0].logprobs else ():
            yield token.token, token.logprob


def test_a_reply_outlives_its_replica_which_then_comes_back(head, environment):
    cluster, address = head
    with running(serve(address, "--replicas", "2", "--context", "1024"), environment, stderr=subprocess.PIPE) as server:
        log = [""]
        while not log[-1].startswith("Serving"):
            log.append(server.stderr.readline())
            assert log[-1], "".join(log)
        url = log[-1].split()[-1]
        threading.Thread(target=lambda: log.extend(iter(server.stderr.readline, "")), daemon=True).start()
        sdk = openai.OpenAI(base_url=url, api_key="local", max_retries=0, timeout=300)

        def up():
            text = httpx.get(url.removesuffix("/v1") + "/metrics", trust_env=False).text
            return float(text.partition("\nlanewise_replicas_up ")[2].split()[0])

        whole, moved = list(pieces(sdk, STORY)), []
        for piece in pieces(sdk, STORY):  # a repeated prompt goes where it went before: to the first replica
            moved.append(piece)
            if len(moved) == 10:
                replicas(cluster)[0].kill()
        assert (len(moved), moved) == (120, whole)
        assert any("replica 1 is down, with 1 streams open" in line for line in log), "".join(log)
        eventually(lambda: up() == 2, 300)

        chats = [[{"role": "user", "content": f"{word} " * 100}] for word in ("red", "green", "blue")]
        firsts = [sdk.chat.completions.create(model="any", messages=chat, max_tokens=2) for chat in chats]
        for chat, first in reversed(list(zip(chats, firsts, strict=True))):
            more = [*chat, {"role": "assistant", "content": "I see."}, {"role": "user", "content": "And now?"}]
            usage = sdk.chat.completions.create(model="any", messages=more, max_tokens=2).usage
            assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1

        server.terminate()
        assert server.wait(120) == 0
        eventually(lambda: not replicas(cluster), 60)
        assert not any("Traceback" in line for line in log), "".join(log)


def test_a_replica_split_over_two_bundles_comes_back_after_losing_a_rank(head, environment, tmp_path):
    (cluster, address), target = head, tiny_llama(tmp_path)
    with Engine(target, device="cpu", context=64, no_drafts=True) as engine:
        expected = engine.generate([1, 2], max_tokens=6).token_ids
    command = serve(address, "--target", str(target), "--tensor-parallel", "2", "--context", "64", "--no-drafts")
    with running(command, environment, stderr=subprocess.PIPE) as server:
        url = line_with(server, "Serving").split()[-1] + "/completions"
        body = {"prompt": [1, 2], "max_tokens": 6, "temperature": 0, "return_token_ids": True}

        def answers():
            reply = httpx.post(url, json=body, trust_env=False, timeout=60)
            return reply.is_success and reply.json()["choices"][0]["token_ids"] == expected

        assert answers()
        (lost,) = followers(cluster.pid)
        lost.kill()
        assert "rank 1 died" in line_with(server, "is down")
        threading.Thread(target=server.stderr.read, daemon=True).start()
        eventually(lambda: answers() or time.sleep(0.5), 300)
        ranks = followers(cluster.pid)
        assert listening(ranks) == {"127.0.0.1"}
        server.terminate()
        assert server.wait(120) == 0
        assert_gone(ranks)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", "2", "-tp", "2"], "--replicas 2 needs 2 CPUs for each, under --tensor-parallel 2"),
        (["--replicas", "3"], "--replicas 3 needs a CPU for each, and the Ray cluster has 2"),
        (["--replicas", "1", "--target", "missing.gguf"], "replica 1: missing.gguf: no such file"),
    ],
)
def test_what_the_cluster_cannot_do_is_one_line(head, environment, flags, words):
    with running(serve(head[1], *flags), environment, stderr=subprocess.PIPE) as server:
        lines = server.stderr.read().splitlines()
        assert server.wait() == 1
    assert lines[-1].startswith(f"error: {words}")
    assert not any("Traceback" in line for line in lines)

"""A process that is really killed as it writes a prefix, and one that really cannot write."""

import json
import os
import signal
import subprocess
import sys

import pytest

from lanewise import Engine
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")

PROMPT = random_tokens(600)
ASK = """
import json, sys
from lanewise import Engine
with Engine(sys.argv[1], device="cpu", context=1024, kv_cache_dir=sys.argv[2]) as engine:
    reply = engine.generate(json.loads(sys.argv[3]), max_tokens=5, seed=1)
print(json.dumps([reply.token_ids, reply.logprobs]))
"""
KILLED_IN_THE_THIRD_FILE = """
import itertools, os, signal
from lanewise.core.memory import file_store
def save_file(tensors, path, metadata, whole=file_store.save_file, files=itertools.count(1)):
    whole(tensors, path, metadata)
    if next(files) == 3:
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
file_store.save_file = save_file
"""
NO_FILE_MAY_GROW = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_qwen35(tmp_path_factory.mktemp("model"))


def ask_here(target, folder):
    with Engine(target, device="cpu", context=1024, kv_cache_dir=folder) as engine:
        reply = engine.generate(PROMPT, max_tokens=5, seed=1)
    return [list(reply.token_ids), list(reply.logprobs)], reply.cached_tokens


def ask_apart(prelude, target, folder, **environment):
    command = [sys.executable, "-c", prelude + ASK, target, folder, json.dumps(PROMPT)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_start_after_a_kill_in_a_write_gives_the_same_reply_and_caches_again(target, tmp_path):
    fresh, _ = ask_here(target, None)
    assert ask_apart(KILLED_IN_THE_THIRD_FILE, target, tmp_path).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3
    assert [ask_here(target, tmp_path) for _ in range(2)] == [(fresh, 0), (fresh, 599)]


def test_it_starts_and_answers_with_no_room_on_any_disk(tmp_path, tmp_path_factory):
    target = tiny_llama(tmp_path_factory.mktemp("model"))  # which has the fewest kernels to compile without a cache
    fresh, _ = ask_here(target, None)
    caches = {name: str(tmp_path / name) for name in ("LANEWISE_CACHE_DIR", "NUMBA_CACHE_DIR")}
    run = ask_apart(NO_FILE_MAY_GROW, target, tmp_path / "prefixes", **caches)
    assert json.loads(run.stdout or "null") == fresh, run.stderr
    assert "Prefixes are not being kept" in run.stderr
    assert "Traceback" not in run.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []

"""Work in a worker process, which pays alone for breaking a cap."""

import os
import re
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from lanewise.core.text import capped
from lanewise.core.text.capped import MEMORY, Overrun, run_capped


def test_a_call_returns_or_raises_what_its_function_does_in_another_process():
    assert run_capped(divmod, 7, 2) == (3, 1)
    assert run_capped(os.getpid) != os.getpid()
    with pytest.raises(ZeroDivisionError):
        run_capped(divmod, 7, 0)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (re.match, ["(a+)+b", "a" * 99], "more than 0.1 seconds"),
        (time.sleep, [99], "more than 0.1 seconds"),
        (bytes, [MEMORY], "MiB of memory"),
        (re.compile, ["(" * 9999], "nested too deeply"),
        (os.abort, [], "MiB of memory"),
        (os._exit, [3], "status 3"),
    ],
)
def test_a_call_that_breaks_a_cap_says_which_and_the_next_one_works(function, arguments, cause):
    with pytest.raises(Overrun, match=cause):
        run_capped(function, *arguments, seconds=0.1)
    assert run_capped(abs, -1) == 1


def test_a_quick_call_does_not_wait_for_slow_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(capped, "_QUICK_SECONDS", 0.02)
    os.mkfifo(gate := tmp_path / "gate")
    with ThreadPoolExecutor(7) as pool:
        slow = [pool.submit(run_capped, Path.read_bytes, gate) for _ in range(7)]
        assert run_capped(abs, -1) == 1
        assert not any(call.done() for call in slow)
        while not all(call.done() for call in slow):
            os.close(os.open(gate, os.O_RDWR))
    assert [call.result() for call in slow] == [b""] * 7


def test_a_worker_does_not_run_the_script_again_and_ends_with_its_parent(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import os\nfrom lanewise.core.text.capped import run_capped\nprint(run_capped(os.getpid), flush=True)\ninput()"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        assert [child.pid for child in psutil.Process(parent.pid).children(recursive=True)] == [pid]
        ended = os.pidfd_open(pid)
        parent.kill()
    assert select.select([ended], [], [], 30)[0]
    os.close(ended)

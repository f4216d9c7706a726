"""The followers that one machine runs."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict

from lanewise.core.errors import exit_cause
from lanewise.core.options import Options

_FOLLOW = "from lanewise.core.startup.follower import main; main()"


class Followers:
    """A child process for each of some ranks. One ends by itself once its parent has gone, which closes its input."""

    def __init__(self, options: Options, numbers: Iterable[int]) -> None:
        self._children = {number: _start(options, number) for number in numbers}

    def death(self) -> str | None:
        """How one of them has ended, if any has."""
        for number, child in self._children.items():
            if (code := child.poll()) is not None:
                return f"rank {number} died: {exit_cause(code)}"
        return None

    def kill(self) -> None:
        """Kill them all, and wait for that. They have nothing to save."""
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            with child:  # which waits for it
                pass


def _start(options: Options, number: int) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _FOLLOW],
        bufsize=0,
        stdin=subprocess.PIPE,
        env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # out of reach of a terminal's Ctrl-C
    )
    assert child.stdin
    child.stdin.write(json.dumps([asdict(options), number]).encode() + b"\n")
    return child

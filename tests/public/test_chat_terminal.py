"""`lanewise chat` as a person meets it, on a terminal."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from lanewise.commands.live_markdown import LiveMarkdown

pty = pytest.importorskip("pty")

LONG_LINE = "    return " + " + ".join(["x"] * 20)
MARKDOWN = f"""# Title

A **bold** List<String>
and [a link](http://localhost/a).

1. one

2. two

```python
def f(x):

{LONG_LINE}
```

| a | b |
|---|---|
| 1 | a wider cell |

<div>
[1]: http://localhost/b"""

# The command on a scripted model, which leaves its prompts in a file.
PROGRAM = r"""
import atexit, fcntl, json, pathlib, sys, termios
from lanewise.commands import main
from lanewise.core.startup import assembly
from lanewise.families.qwen35.chat import markup
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import TAGGED
from tests.support.scripted_lanes import Options, ScriptedLanes

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
lanes = ScriptedLanes(Options(synthetic="script"), print)
lanes.adopt(chat_tokenizer(TAGGED, markup), 100_000)
lanes.say("Pondering</think>It is **bold**\x1b]0;title\x07", "</think>" + "Again " * 20_000, "</think>Done")
assembly._assemble = lambda *_, **__: (lanes, None)
log = pathlib.Path(sys.argv.pop())
atexit.register(lambda: log.write_text(json.dumps([lanes.tokenizer.decode(each.prompt) for each in lanes.requests])))
main()
"""


def drawn(pieces):
    console = Console(file=io.StringIO(), width=40, height=5)
    screen = LiveMarkdown(console)
    for piece in pieces:
        screen.write(piece)
    screen.close()
    return console.file.getvalue().strip().splitlines()


def test_markdown_loses_no_text_and_is_the_same_however_it_arrives(monkeypatch):
    whole = drawn([MARKDOWN])
    monkeypatch.setattr("lanewise.commands.live_markdown._REST", 0)
    monkeypatch.setattr("lanewise.commands.live_markdown._FRAME_S", 0)
    assert list(filter(None, drawn(MARKDOWN))) == list(filter(None, whole))
    kept = ["A bold List<String>", "and a link (http://localhost/a).", LONG_LINE, "<div>", "[1]: http://localhost/b"]
    assert [line for line in whole if line in kept] == kept


def test_a_person_types_pastes_stops_and_recalls(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", PROGRAM, "chat", "--target", "script", tmp_path / "prompts"]
    environment = os.environ | {"TERM": "xterm", "LANEWISE_CACHE_DIR": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    screen = bytearray()

    def press(keys, awaited):
        start = len(screen)
        os.write(ours, keys.encode())
        while not re.search(awaited.encode(), screen[start:], re.DOTALL):
            screen.extend(os.read(ours, 1 << 16))

    prompt = r".*\x1b\[\?2004h.*>"  # it turns bracketed paste on
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=environment, start_new_session=True, **streams) as process:
        os.close(theirs)
        try:
            press("", "Talking to script" + prompt)
            press("/help\r", "Alt.Enter" + prompt)
            press("/hlep\r", "The commands are")
            press("\x03", prompt)
            press("one\\\rtwo\x1b\r\x1b[200~  three\r/exit\x1b[201~\r", "seed" + prompt)
            press("More\r", "Again")
            press("\x03", "Stopped" + prompt)
            press("\x1b[A", "More")
            press("\r", "Done.*seed" + prompt)
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)

    first, stopped, again = json.loads((tmp_path / "prompts").read_text())
    assert "user\none\ntwo\n  three\n/exit<" in first
    assert "It is **bold**" in stopped
    assert again == stopped
    assert all(styled in screen for styled in (b"\x1b[2mPondering", b"\x1b[1mbold"))
    assert b"\x1b]0;title" not in screen
    history = tmp_path / "chat-history"
    assert ("+More" in history.read_text(), history.stat().st_mode & 0o077) == (True, 0)

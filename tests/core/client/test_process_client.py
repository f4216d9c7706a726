import multiprocessing
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue

import psutil
import pytest

from lanewise.core.client.process_client import ProcessClient
from lanewise.core.errors import GenerationError, ModelError
from lanewise.core.options import Options
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts import template
from tests.families.llama.models import tiny_llama
from tests.support.images import add_chat
from tests.support.scripted_lanes import NEVER_SPEAKS, eventually

SCRIPT = "tests.support.scripted_lanes:ScriptedLanes"
PARENT = f"""
import multiprocessing, sys, time
from lanewise.core.client.process_client import ProcessClient
from lanewise.core.options import Options

report = lambda line: print(multiprocessing.active_children()[0].pid, flush=True)
ProcessClient({SCRIPT!r}, Options(synthetic=sys.argv[1]), report)
time.sleep(60)
"""


def test_progress_and_replies_cross_from_the_child_and_closing_ends_it():
    lines, inbox = [], SimpleQueue()
    with ProcessClient(SCRIPT, Options(synthetic="script"), lines.append) as client:
        (child,) = multiprocessing.active_children()
        client.submit(client.prepare([7, 8], {"max_tokens": 3}), inbox.put)
        updates = [inbox.get(timeout=20) for _ in range(4)]
    assert lines == ["Loading the script"]
    assert [update.tokens for update in updates] == [[], [7], [8], [7]]
    assert updates[-1].finish.reason == "length"
    assert child.exitcode == 0


def test_the_template_is_tried_before_the_first_chat(tmp_path, monkeypatch):
    add_chat(folder := tiny_llama(tmp_path), "{% for message in messages %}{{ message.content }}{% endfor %}", ())
    renderings, run = [], template.run_capped
    monkeypatch.setattr(template, "run_capped", lambda *given, **more: renderings.append(1) or run(*given, **more))
    with ProcessClient(SCRIPT, Options(str(folder))) as client:
        assert renderings
        renderings.clear()
        client.encode(Chat([{"role": "user", "content": "Hi"}]))
    assert len(renderings) == 1


def test_a_load_error_comes_back_as_itself_and_leaves_no_child():
    with pytest.raises(ModelError, match=r"^missing: no such model$"):
        ProcessClient(SCRIPT, Options(synthetic="missing"))
    assert not multiprocessing.active_children()


def test_the_death_of_the_child_fails_open_and_later_streams():
    inbox = SimpleQueue()
    with ProcessClient(SCRIPT, Options(synthetic="script")) as client:
        request = client.prepare([1], {"seed": NEVER_SPEAKS})
        client.submit(request, inbox.put)
        (child,) = multiprocessing.active_children()
        child.kill()
        assert "process died" in inbox.get(timeout=20).error
        with pytest.raises(GenerationError, match="process died"):
            client.submit(request, inbox.put)


@pytest.mark.parametrize("model", ["script", "slow"])
def test_a_killed_parent_leaves_no_orphan_even_while_loading(model):
    root = Path(__file__).parents[3]
    with subprocess.Popen([sys.executable, "-c", PARENT, model], stdout=subprocess.PIPE, cwd=root) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()
    eventually(lambda: has_ended(child))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

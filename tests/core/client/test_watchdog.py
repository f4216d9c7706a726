import multiprocessing
import os
import signal
from queue import SimpleQueue

import pytest

from lanewise.core.client import watchdog
from lanewise.core.client.process_client import ProcessClient
from lanewise.core.client.watchdog import Watchdog
from lanewise.core.options import Options
from tests.support.scripted_lanes import NEVER_SPEAKS, eventually


def after(dog, seconds):
    dog.waited(seconds)
    return bool(dog.frozen), dog.hopeless


def test_a_round_may_take_longer_than_an_idle_loop_may_be_silent():
    idle, working = Watchdog(round_s=100), Watchdog(round_s=100)
    working.heard(idle=False)
    assert [after(idle, seconds) for seconds in (14, 2, 45)] == [(False, False), (True, False), (True, True)]
    assert [after(working, seconds) for seconds in (110, 10, 400)] == [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize(("silence_s", "frozen"), [(14, False), (50, True)])
def test_slow_rounds_teach_patience_and_a_freeze_does_not(silence_s, frozen):
    dog = Watchdog(round_s=0)
    dog.heard(idle=False)
    dog.waited(silence_s)
    dog.heard(idle=False)
    assert after(dog, 40) == (frozen, False)


def test_a_frozen_engine_is_an_outage_until_it_thaws_and_is_killed_if_it_does_not(monkeypatch):
    monkeypatch.setattr(watchdog, "_IDLE_S", 1.5)
    monkeypatch.setattr(watchdog, "_HOPELESS", 1000)
    inbox = SimpleQueue()
    with ProcessClient("tests.support.scripted_lanes:ScriptedLanes", Options(synthetic="script")) as client:
        (child,) = multiprocessing.active_children()
        os.kill(child.pid, signal.SIGSTOP)
        eventually(lambda: "has not answered" in (client.outage or ""))
        os.kill(child.pid, signal.SIGCONT)
        eventually(lambda: client.outage is None)

        client.submit(client.prepare([1], {"seed": NEVER_SPEAKS}), inbox.put)
        os.kill(child.pid, signal.SIGSTOP)
        monkeypatch.setattr(watchdog, "_HOPELESS", 1)
        assert "has not answered" in inbox.get(timeout=20).error
        assert client.failure.endswith("and was stopped")
    assert child.exitcode == -signal.SIGKILL

"""A real drafter that raises, at each of the places where the loop calls it."""

from itertools import count

import pytest

from lanewise import Engine
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens

REQUESTS = [Request(tuple(random_tokens(40 + 30 * n, n)), Sampling(n), 8 + 3 * n) for n in range(6)]


@pytest.fixture(scope="module")
def options(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("pair")
    target, drafter = tiny_qwen35(folder / "target"), tiny_dflash(folder / "drafter")
    return {"target": str(target), "drafter": str(drafter), "device": device, "context": 512, "parallel": 3}


@pytest.fixture(scope="module")
def lanes(options):
    return assemble(Options(**options))


def broken(*_):
    raise RuntimeError("the drafter fell over")


@pytest.mark.parametrize("method", ["open", "propose", "absorb", "catch_up", "close"])
def test_running_and_waiting_replies_are_the_same_and_are_still_cached(lanes, method, monkeypatch, caplog):
    plain, drafter, calls = solo(lanes, REQUESTS), lanes.scheduler.drafters[-1], count()
    sound = getattr(drafter, method)
    monkeypatch.setattr(drafter, method, lambda *arguments: (broken if next(calls) else sound)(*arguments))
    lanes.cache.clear()
    served = rescheduled(lanes, lanes.scheduler.drafters, cached=True, serving=True)
    first, again = trace(served, REQUESTS), trace(served, REQUESTS[-1:])
    assert [difference(*pair) for pair in zip(first + again, plain + plain[-1:], strict=True)] == [None] * 7
    assert again[0].finish.cached_tokens == len(REQUESTS[-1].prompt) - 1
    assert caplog.text.count("Drafting failed") == 1
    lanes.cache.clear()
    assert {
        allocator.held_tokens for pool in (lanes.runner.pool, drafter.pool) for allocator in pool.allocators.values()
    } == {0}


def test_an_engine_goes_on(options, monkeypatch, caplog):
    with Engine(**options) as engine:
        plain = engine.generate([1, 2, 3], max_tokens=12, draft=False)
        monkeypatch.setattr(NetworkDrafter, "absorb", broken)
        reply = engine.generate([1, 2, 3], max_tokens=12)
    assert (reply.token_ids, reply.drafted) == (plain.token_ids, 0)
    assert "the drafter fell over" in caplog.text


def test_a_check_does_not_pass_over_the_failure(options, monkeypatch):
    lanes = assemble(Options(**options))
    monkeypatch.setattr(NetworkDrafter, "absorb", broken)
    with pytest.raises(RuntimeError, match="fell over"):
        trace(lanes, REQUESTS[:1])

"""Memory that runs out while serving costs one request, and no other reply a bit."""

from dataclasses import replace

import pytest
import torch

from lanewise.core.errors import OutOfMemory
from lanewise.core.lanes.runner import Outcome
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens

BYSTANDERS = [Request(tuple(random_tokens(9 + n, n)), Sampling(n, presence_penalty=0.5), 70) for n in range(2)]
LONG = Request(tuple(random_tokens(300, 7)), Sampling(7), 4)
SHORTAGE = "the server ran out of memory while working on this request"


@pytest.fixture(scope="module")
def lanes(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("pair")
    target, drafter = tiny_qwen35(folder / "target"), tiny_dflash(folder / "drafter")
    return assemble(Options(str(target), drafter=str(drafter), device=device, context=512, parallel=4))


def serving(lanes, *policy, **more):
    return rescheduled(lanes, *policy, **more, serving=True)


def on_the_device(lanes):
    return lambda *_: torch.empty(1 << 60, dtype=torch.uint8, device=lanes.runner.model.ops.device)


def in_python(lanes):
    return lambda *_: bytearray(1 << 60)


def fail_once(lanes, monkeypatch, fail):
    """In the first round that reads much of a prompt, and only once that has changed every slot."""
    run = lanes.runner.run

    def failing(windows, *others):
        outcomes = run(windows, *others)
        if max(window.certain for window in windows) > 20:
            monkeypatch.setattr(lanes.runner, "run", run)
            fail()
        return outcomes

    monkeypatch.setattr(lanes.runner, "run", failing)


@pytest.mark.parametrize("allocate", [on_the_device, in_python])
def test_the_widest_request_fails_and_the_others_keep_their_replies(lanes, monkeypatch, allocate):
    plain = solo(lanes, [*BYSTANDERS, LONG])
    lanes.cache.clear()
    fail_once(lanes, monkeypatch, allocate(lanes))
    served = serving(lanes, lanes.scheduler.drafters, cached=True)
    first, second, failed, retried = trace(served, [*BYSTANDERS, LONG, LONG], [0, 0, 4, 9])
    assert (failed.error, failed.tokens) == (SHORTAGE, [])
    assert [difference(*pair) for pair in zip((first, second, retried), plain, strict=True)] == [None] * 3
    lanes.cache.clear()
    pools = lanes.runner.pool, lanes.scheduler.drafters[-1].pool
    assert {allocator.held_tokens for pool in pools for allocator in pool.allocators.values()} == {0}


def test_a_request_that_scores_fails_rather_than_send_its_logits_twice(lanes, monkeypatch):
    fail_once(lanes, monkeypatch, on_the_device(lanes))
    traces = trace(serving(lanes), [scoring(random_tokens(5)), Request(LONG.prompt[:99], Sampling(7), 4)])
    assert [each.error for each in traces] == [SHORTAGE] * 2


def test_a_stream_without_memory_for_its_logprobs_fails_alone(lanes, monkeypatch):
    (plain,) = solo(lanes, BYSTANDERS[:1])
    monkeypatch.setattr(Outcome, "top_logprobs", on_the_device(lanes))
    served, failed = trace(rescheduled(lanes), [BYSTANDERS[0], replace(BYSTANDERS[1], top_logprobs=3)])
    assert (difference(served, plain), failed.error, failed.tokens) == (None, SHORTAGE, [])


def test_another_failure_of_a_round_is_not_taken_for_a_shortage(lanes, monkeypatch):
    fail_once(lanes, monkeypatch, lambda: torch.zeros(2) + torch.zeros(3))
    served = serving(lanes)
    with pytest.raises(RuntimeError, match="must match the size"):
        trace(served, [LONG])
    served.close()


def test_a_check_does_not_pass_over_a_shortage(lanes, monkeypatch):
    fail_once(lanes, monkeypatch, on_the_device(lanes))
    checked = rescheduled(lanes)
    with pytest.raises(OutOfMemory):
        trace(checked, [LONG])
    checked.close()

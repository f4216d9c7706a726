"""Streams reserve the cache as they grow. When it is full the newest pauses, and its reply does not show that."""

from dataclasses import replace

import pytest

from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.fakes import Clock, FakeDrafter, continuation, fake_lanes, request
from tests.support.models import random_tokens

CONTEXT = 1024


def test_a_request_without_a_limit_does_not_shut_others_out():
    lanes = fake_lanes(context=4096, cache_tokens=4096)
    for index in range(8):
        lanes.submit(index, request(max_tokens=None))
    assert {update.stream_id for update in lanes.advance() if update.tokens} == {*range(8)}


@pytest.mark.parametrize("drafters", [[], [FakeDrafter(Clock(), lambda stream: 0.9)]], ids=["plain", "drafted"])
def test_streams_that_outgrow_the_cache_all_end_oldest_first_with_their_own_replies(drafters):
    lanes = fake_lanes(drafters=drafters, context=1200, cache_tokens=1200)
    requests = [request(range(1, 2 + 9 * index), None) for index in range(5)]
    updates = []
    for index, asked in enumerate(requests):
        lanes.submit(index, asked)
    while lanes.busy:
        updates += lanes.advance()
    assert [update.stream_id for update in updates if update.finish] == [*range(5)]
    for index, asked in enumerate(requests):
        own = [update for update in updates if update.stream_id == index]
        assert [token for update in own for token in update.tokens] == continuation(
            asked.prompt, 1200 - len(asked.prompt)
        )
        assert [update.cached_tokens for update in own if update.cached_tokens is not None] == [0]
    assert lanes.stats().totals.prompt_tokens == sum(len(asked.prompt) for asked in requests)
    assert lanes.runner.pool.has_room(1200)


def test_a_paused_stream_can_be_cancelled():
    lanes = fake_lanes()
    lanes.submit(0, request())
    lanes.advance()
    lanes.pause(0)
    assert (lanes.stats().lanes, lanes.stats().waiting, lanes.stats().totals.pauses) == ((), 1, 1)
    lanes.cancel(0)
    assert not lanes.busy


@pytest.fixture(scope="module", params=["pages", "snapshots and a drafter"])
def loaded(request, tmp_path_factory, device):
    """Room for one full context and no more."""
    folder = tmp_path_factory.mktemp("models")
    if request.param == "pages":
        options = Options(str(tiny_llama(folder)))
    else:
        options = Options(str(tiny_qwen35(folder / "target")), drafter=str(tiny_dflash(folder / "drafter")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lanewise.core.memory.plan.bisect_left", lambda *_, **__: 1)
        return assemble(replace(options, device=device, context=CONTEXT, parallel=4, budget=3))


@pytest.mark.parametrize("cached", [False, True])
def test_a_stream_that_was_paused_has_every_bit_of_one_that_was_not(loaded, cached, monkeypatch):
    sampling = {"presence_penalty": 0.5, "repetition_penalty": 1.1}
    requests = [Request((*random_tokens(60, n),), Sampling(n, **sampling), 330, ignore_eos=True) for n in range(3)]
    requests.append(scoring(random_tokens(20)))
    lanes, paused = rescheduled(loaded, loaded.scheduler.drafters, cached=cached), []
    pause = lanes.pause
    monkeypatch.setattr(lanes, "pause", lambda stream_id: (paused.append(stream_id), pause(stream_id)))
    found = trace(lanes, requests)
    assert {*paused} == {2}
    assert [difference(*pair) for pair in zip(found, solo(loaded, requests), strict=True)] == [None] * 4
    loaded.cache.clear()
    assert loaded.runner.pool.has_room(CONTEXT)

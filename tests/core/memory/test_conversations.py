"""Conversations that take turns, on a model that needs snapshots and on one with pages alone."""

import random
from dataclasses import replace

import pytest

from lanewise.core.memory import snapshots
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.snapshots import Snapshots
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens

SYSTEM = random_tokens(20, 99)
HEADER = 2  # tokens that open a reply


def load(maker, folder, device, context):
    return assemble(Options(str(maker(folder)), device=device, context=context, parallel=2, no_drafts=True))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, device):
    return load(tiny_qwen35, tmp_path_factory.mktemp("model"), device, 4096)


@pytest.fixture(scope="module", params=[tiny_llama, tiny_qwen35])
def cramped(request, tmp_path_factory, device):
    """Pages for 1,024 tokens."""
    return load(request.param, tmp_path_factory.mktemp("model"), device, 256)


def with_cache(loaded, count, offload_bytes=0):
    pool = loaded.runner.pool
    loaded.cache.clear()
    loaded.cache = PrefixCache([pool], Snapshots([pool], count * pool.snapshot_bytes / 2**30), None, offload_bytes)
    return rescheduled(loaded, cached=True)


class Conversation:
    """A tool loop whose client sends each reply back in other tokens, unless it is `faithful`."""

    def __init__(self, seed, length=12, faithful=False):
        self._rng, self._faithful = random.Random(seed), faithful
        self.prompt = [*SYSTEM, *random_tokens(length, seed)]
        self._first, self._known = len(self.prompt) - HEADER, 0

    def turn(self, lanes):
        """Whether it resumed from its last turn."""
        checkpoints = len(SYSTEM), self._first, len(self.prompt) - HEADER
        request = Request(tuple(self.prompt), Sampling(0), 3, ignore_eos=True, checkpoints=checkpoints)
        (self.last,) = trace(lanes, [request])
        resumed, self._known = self.last.finish.cached_tokens >= self._known, len(self.prompt) - HEADER
        self.prompt = [*(self.last.sequence if self._faithful else self.prompt), *self._rng.choices(range(9), k=6)]
        return resumed

    def ask(self):
        """The next question, at which the template rewrites the loop."""
        self.prompt = [*self.prompt[: self._first], *self._rng.choices(range(9, 99), k=20)]
        self._first, self._known = len(self.prompt) - HEADER, self._first


def hits(lanes, conversations, rounds, rng=None):
    """The share that resumed, in each round of turns but the first."""
    shares = []
    for _ in range(1 + rounds):
        order = rng.sample(conversations, len(conversations)) if rng else conversations
        shares.append(sum(conversation.turn(lanes) for conversation in order) / len(order))
    return shares[1:]


@pytest.mark.parametrize(("count", "shuffled"), [(14, False), (14, True), (23, False)])
def test_conversations_that_fit_resume_every_turn_whatever_was_there_before(hybrid, count, shuffled):
    lanes = with_cache(hybrid, 25)
    for seed in range(30):
        Conversation(100 + seed).turn(lanes)
    conversations = [Conversation(seed, length=(12, 12, 90)[seed % 3]) for seed in range(count)]
    assert hits(lanes, conversations, 4, random.Random(0) if shuffled else None) == [1] * 4


def test_long_conversations_that_were_left_give_way_to_short_ones_that_are_live(hybrid):
    lanes, left = with_cache(hybrid, 6), [Conversation(100 + seed, 300) for seed in range(5)]
    for conversation in [*left, *[Conversation(99, 1)] * 7]:
        conversation.turn(lanes)
    assert hits(lanes, [Conversation(seed) for seed in range(4)], 1) == [1]


def test_a_question_that_rewrites_a_tool_loop_resumes_at_its_start_and_outdates_its_old_form(hybrid):
    lanes, conversations = with_cache(hybrid, 12), [Conversation(seed, faithful=True) for seed in range(4)]
    for _ in range(4):
        assert hits(lanes, conversations, 1) == [1]
        for conversation in conversations:
            conversation.ask()
        assert all(conversation.turn(lanes) for conversation in conversations)


def test_while_there_is_room_a_turn_resumes_after_the_last_reply(hybrid):
    lanes, conversations = with_cache(hybrid, 25), [Conversation(seed, faithful=True) for seed in range(7)]
    hits(lanes, conversations, 4)
    assert {len(each.last.request.prompt) - each.last.finish.cached_tokens for each in conversations} == {7}


@pytest.mark.parametrize("count", [9, 12, 24])
def test_past_capacity_as_many_resume_as_there_is_room_for(hybrid, count):
    lanes = with_cache(hybrid, 8)
    assert min(hits(lanes, [Conversation(seed) for seed in range(count)], 4)[1:]) >= 5 / count
    assert hits(lanes, [Conversation(seed) for seed in range(50, 54)], 6)[-2:] == [1, 1]  # when those have left


def test_past_the_pages_capacity_some_conversations_still_resume(cramped):
    lanes = with_cache(cramped, 99)
    assert min(hits(lanes, [Conversation(seed, 150) for seed in range(8)], 4)[1:]) >= 3 / 8


def test_pages_move_to_the_host_and_back_with_every_bit(cramped):
    lanes, conversations = with_cache(cramped, 99, 1 << 30), [Conversation(seed, 150, True) for seed in range(12)]
    assert hits(lanes, conversations, 2) == [1, 1]
    stats = lanes.stats()
    assert (stats.totals.evictions, stats.cache.host_bytes > 0) == (0, True)
    fresh = solo(lanes, [replace(each.last.request, cache=False) for each in conversations])
    assert [difference(each.last, plain) for each, plain in zip(conversations, fresh, strict=True)] == [None] * 12
    lanes.cache.clear()
    assert (lanes.stats().cache.tokens, lanes.stats().cache.host_bytes) == (0, 0)


def test_the_host_keeps_no_more_pages_than_its_budget(cramped):
    pool = cramped.runner.pool
    lanes = with_cache(cramped, 99, budget := 10 * max(map(pool.page_bytes, pool.allocators)))
    for seed in range(14):
        Conversation(seed, 150).turn(lanes)
        assert lanes.stats().cache.host_bytes <= budget
    assert lanes.stats().totals.evictions > 0


def test_snapshots_follow_the_hosts_memory_and_stop_growing_when_that_runs_short(hybrid, monkeypatch):
    pool, free = hybrid.runner.pool, [800 * hybrid.runner.pool.snapshot_bytes]
    monkeypatch.setattr(snapshots, "host_bytes", lambda: free[0])
    monkeypatch.setattr(snapshots, "_GROWTH_BYTES", 4 * pool.snapshot_bytes)
    rows = Snapshots([pool], None)
    assert (rows.capacity, len(rows.free), rows.grow(), len(rows.free)) == (100, 64, True, 68)
    free[0] //= 5
    assert not rows.grow()


def test_snapshots_grow_for_conversations_and_not_for_the_replies_of_single_requests(hybrid, monkeypatch):
    pool = hybrid.runner.pool
    monkeypatch.setattr(snapshots, "_READY", range(2, 7))
    monkeypatch.setattr(snapshots, "_GROWTH_BYTES", 1)
    hybrid.cache.clear()
    hybrid.cache = PrefixCache([pool], Snapshots([pool], None))
    lanes, conversations = rescheduled(hybrid, cached=True), [Conversation(seed) for seed in range(10)]
    hits(lanes, conversations[:4], 0)
    assert lanes.cache.count == 6
    assert hits(lanes, conversations, 2) == [1, 1]

"""What the cache keeps and gives up, on a model with pages alone and on one that needs snapshots."""

import random
from dataclasses import replace

import pytest

from lanewise.core.errors import SetupError
from lanewise.core.memory.prefix_cache import PrefixCache
from lanewise.core.memory.snapshots import Snapshots
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.state.kinds import PAGE
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.models import tiny_qwen35
from tests.support.models import random_tokens

CONTEXT = 1024
SNAPSHOTS = 12


@pytest.fixture(scope="module", params=[tiny_llama, tiny_qwen35])
def loaded(request, tmp_path_factory, device):
    """Room for one full context and no more."""
    target = str(request.param(tmp_path_factory.mktemp("model")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lanewise.core.memory.plan.bisect_left", lambda *_, **__: 1)
        return assemble(Options(target, device=device, context=CONTEXT, parallel=4, no_drafts=True))


@pytest.fixture
def lanes(loaded):
    pool = loaded.runner.pool
    loaded.cache = PrefixCache([pool], Snapshots([pool], SNAPSHOTS * pool.snapshot_bytes / 2**30))
    lanes = rescheduled(loaded, rows=100, cached=True)
    yield lanes
    assert not lanes.busy
    lanes.cache.clear()
    assert (lanes.stats().cache.tokens, pool.has_room(CONTEXT), pool.has_room(CONTEXT + 1)) == (0, True, False)


def ask(prompt, max_tokens=4, **fields):
    return Request(tuple(prompt), Sampling(len(prompt)), max_tokens, ignore_eos=True, **fields)


def run(lanes, *requests, arrivals=()):
    found = trace(lanes, requests, arrivals)
    assert [difference(*pair) for pair in zip(found, solo(lanes, requests), strict=True)] == [None] * len(requests)
    return found


def cached(lanes, *requests, arrivals=()):
    return [found.finish.cached_tokens for found in run(lanes, *requests, arrivals=arrivals)]


@pytest.mark.parametrize("length", [2, PAGE, PAGE + 1, 300])
def test_the_same_prompt_again_computes_one_row(lanes, length):
    assert [cached(lanes, ask(random_tokens(length))) for _ in range(3)] == [[0], [length - 1], [length - 1]]


def test_a_request_can_go_without_the_cache_and_adds_nothing_to_it(lanes):
    request = ask(random_tokens(100))
    without = replace(request, cache=False)
    assert [cached(lanes, asked) for asked in (without, request, without, request)] == [[0], [0], [0], [99]]


def test_no_tokens_at_all_fill_the_cache(lanes):
    (found,) = trace(lanes, [ask(random_tokens(150), max_tokens=0)])
    assert (found.tokens, found.finish.reason) == ([], "length")
    assert cached(lanes, ask(random_tokens(150))) == [149]


def test_a_cancelled_prefill_is_reused_by_the_retry(lanes):
    request = ask(random_tokens(700))
    lanes.submit(0, request)
    for _ in range(3):
        lanes.advance()
    lanes.cancel(0)
    assert cached(lanes, request) == [300]


def test_requests_that_arrive_together_compute_their_common_prefix_once_and_share_its_pages(lanes):
    requests = [ask(random_tokens(640) + random_tokens(20, seed), 30) for seed in range(1, 5)]
    together = []
    for index, request in enumerate(requests):
        lanes.submit(index, request)
    while lanes.busy:
        lanes.advance()
        together.append(len(lanes.stats().lanes))
    assert max(together) == 4  # unshared, there is room for one
    assert lanes.stats().totals.cached_tokens == 3 * 640
    lanes.cache.clear()
    assert cached(lanes, *requests) == [0, 640, 640, 640]


def test_the_point_at_which_prompts_part_is_learned(lanes):
    *_, third = [cached(lanes, ask(random_tokens(200) + random_tokens(30, seed))) for seed in (1, 2, 3)]
    assert third == [200]


def test_side_requests_that_may_fill_the_context_do_not_evict_the_main_conversation(lanes):
    system, turn = random_tokens(100), random_tokens(400, 1)
    for _ in range(SNAPSHOTS):
        (main,) = trace(lanes, [ask(system + turn, checkpoints=(100, len(system + turn) - 3))])
        turn = [*main.sequence[100:], *random_tokens(9)]
    for seed in range(2, 20):
        lanes.submit(0, ask(system + random_tokens(50, seed), None, checkpoints=(100, 147)))
        updates = [update for _ in range(10) for update in lanes.advance()]
        lanes.cancel(0)
        assert updates[0].cached_tokens == 100
    latest = len(main.request.prompt) - 3 if lanes.runner.pool.snapshot_bytes else len(main.sequence) - 1
    assert cached(lanes, ask(system + turn)) == [latest]


def test_the_start_of_a_tool_loop_outlasts_its_many_turns(lanes):
    prompt = random_tokens(100)
    for _ in range(2 * SNAPSHOTS):
        (found,) = trace(lanes, [ask(prompt, checkpoints=(97, len(prompt) - 3))])
        prompt = [*found.sequence, *random_tokens(5)]
    assert cached(lanes, ask(prompt[:97] + random_tokens(40, 1))) == [97]


def test_a_conversation_that_was_left_gives_way_in_the_end(lanes):
    trace(lanes, [ask(random_tokens(1000))])
    hits = [
        found.finish.cached_tokens for n in range(12) for found in trace(lanes, [ask(random_tokens(400, 1 + n % 2))])
    ]
    assert hits[-2:] == [399, 399]


@pytest.mark.parametrize("seed", range(3))
def test_under_pressure_every_reply_is_the_fresh_one(lanes, seed):
    rng, known, hits = random.Random(seed), [[]], 0
    for _ in range(6):
        requests = []
        for _ in range(6):
            past = rng.choice(known)
            prompt = [
                *past[: rng.choice([600, rng.randint(0, 600)])],
                *random_tokens(rng.randint(1, 150), rng.getrandbits(9)),
            ]
            requests.append(ask(prompt, rng.randint(1, 9), checkpoints=(rng.randrange(len(prompt)),)))
        found = run(lanes, *requests, arrivals=[rng.randrange(8) for _ in requests])
        known += [past.sequence for past in found]
        hits += sum(past.finish.cached_tokens > 0 for past in found)
    assert hits > 5


def test_too_little_memory_for_one_snapshot_is_refused_by_name(tmp_path):
    with pytest.raises(SetupError, match=r"--snapshot-memory 1e-09 holds no snapshot .* takes [\d,]+ bytes"):
        assemble(Options(str(tiny_qwen35(tmp_path)), device="cpu", context=64, snapshot_memory=1e-9, no_drafts=True))

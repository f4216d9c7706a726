"""How prompts share rounds with each other and with decoding, on a clock that only rounds move."""

import pytest

from lanewise.core.lanes.idle_work import IdleWork
from tests.support.fakes import Clock, continuation, fake_lanes, request

GPU = {"buckets": (1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 192, 256), "rows": 2048, "mixed_rows": 512}
CPU = {"buckets": (1, 2, 3, 4, 6, 8, 12, 16, 24), "rows": 264, "mixed_rows": 48}


def dense(streams, rows):
    return max(7 + 0.1 * rows, 0.17 * rows)


def mixture(streams, rows):
    """Rows are cheap once all experts are read, but a round that is not recorded waits for the host."""
    return 2 + 12 * (1 - 0.97**rows) + 0.02 * rows + 40 * (rows > 256)


def two_cores(streams, rows):
    return 40 + 16 * rows


def paced(curve, device):
    clock = Clock()
    lanes = fake_lanes(clock, context=1 << 15, cache_tokens=1 << 17, paced=True, **device)
    lanes.runner.curve = curve
    return lanes, clock


def long_prompt(tokens):
    return request([7] * tokens, max_tokens=1)


def run_until_token(lanes, stream_id):
    """The tokens that the others got meanwhile."""
    updates = []
    while not any(update.stream_id == stream_id and update.tokens for update in updates):
        updates += lanes.advance()
    return sum(len(update.tokens) for update in updates) - 1


@pytest.mark.parametrize(("curve", "device", "tokens"), [(dense, GPU, 16384), (two_cores, CPU, 1000)])
def test_a_short_request_waits_for_one_brief_round_of_a_long_prompt(curve, device, tokens):
    lanes, clock = paced(curve, device)
    lanes.submit(0, long_prompt(tokens))
    lanes.advance()
    sent = clock.ms  # just as the next round starts
    lanes.advance()
    lanes.submit(1, request(range(20), max_tokens=1))
    run_until_token(lanes, 1)
    waited = clock.ms - sent
    run_until_token(lanes, 0)
    assert waited < 0.15 * clock.ms
    assert clock.ms < 1.1 * curve(1, tokens)


def test_the_end_of_a_long_prompt_does_not_hold_up_a_short_one():
    lanes, _ = paced(dense, GPU)
    lanes.submit(0, long_prompt(2100))
    lanes.advance()
    lanes.submit(1, request(max_tokens=1))
    run_until_token(lanes, 1)
    assert lanes.runner.rounds == [[512], [3]]


def test_a_prompt_that_fits_one_round_is_not_cut():
    lanes, _ = paced(lambda streams, rows: rows, GPU)
    for stream_id in range(2):
        lanes.submit(stream_id, long_prompt(2048))
        run_until_token(lanes, stream_id)
    assert lanes.runner.rounds == [[2048], [2048]]


def test_a_long_prompt_ends_though_short_ones_never_stop():
    lanes, _ = paced(dense, GPU)
    lanes.submit(0, long_prompt(8000))
    for stream_id in range(1, 90):
        lanes.submit(stream_id, request(range(30), max_tokens=1))
        lanes.advance()
    assert [lane.stream_id for lane in lanes.stats().lanes] == []


@pytest.mark.parametrize(("curve", "device", "least"), [(dense, GPU, 45), (mixture, GPU, 45), (two_cores, CPU, 8)])
def test_a_stream_keeps_its_pace_beside_a_long_prompt_which_keeps_a_third_of_its_own(curve, device, least):
    lanes, clock = paced(curve, device)
    lanes.submit(0, request(max_tokens=None))
    lanes.submit(1, long_prompt(8 * device["rows"]))
    assert 1e3 * run_until_token(lanes, 1) / clock.ms > least
    assert clock.ms < 3 * 8 * curve(1, device["rows"])


def test_a_busy_spell_that_is_over_does_not_widen_the_chunks():
    lanes, clock = paced(lambda streams, rows: dense(streams, rows) + 8 * streams, GPU)
    for stream_id in range(8):
        lanes.submit(stream_id, request(max_tokens=9))
    drain(lanes)
    lanes.runner.curve, clock.ms = dense, 0
    lanes.submit(0, request(max_tokens=None))
    lanes.submit(1, long_prompt(8000))
    assert 1e3 * run_until_token(lanes, 1) / clock.ms > 45


def test_chunks_follow_what_rounds_come_to_cost():
    lanes, _ = paced(dense, GPU)
    lanes.submit(0, request(max_tokens=None))
    lanes.submit(1, long_prompt(30000))
    widths = []
    for curve in (dense, lambda streams, rows: 7 + 0.4 * rows, lambda streams, rows: 60 + 0.4 * rows):
        lanes.runner.curve = curve
        for _ in range(50):
            lanes.advance()
        widths.append(sum(lanes.runner.rounds[-1]))
    assert widths == [112, 32, 128]


def expecting(*prompts):
    lanes, _ = paced(dense, GPU)
    loop = IdleWork(lanes)
    for stream_id, prompt in enumerate(prompts):
        loop.submit(stream_id, request(prompt, max_tokens=0, expected=True))
    return lanes, loop


def drain(loop):
    return [update for _ in iter(lambda: loop.busy, False) for update in loop.advance()]


def test_expected_work_runs_in_short_rounds_unseen_and_gives_way_to_a_request():
    lanes, loop = expecting([5] * 1000)
    assert [(update.stream_id, update.finish.reason) for update in loop.advance()] == [(0, "length")]
    assert (loop.stats().lanes, loop.stats().totals.prompt_tokens) == ((), 0)
    loop.submit(1, asked := request(max_tokens=2))
    assert [token for update in drain(loop) for token in update.tokens] == continuation(asked.prompt, 2)
    assert lanes.runner.rounds == [[256], [3], [1], [256], [256], [256], [232]]


def test_expected_work_is_given_up_when_its_request_comes():
    lanes, loop = expecting([5] * 1000, [6] * 100)
    loop.submit(2, request([5] * 1010, max_tokens=1))
    drain(loop)
    assert lanes.runner.rounds == [[1010], [100]]

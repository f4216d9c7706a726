from functools import partial
from statistics import mode

import numpy as np
import pytest

from lanewise.core.lanes.calibration import TimingScheduler, calibrate
from lanewise.core.lanes.cost_cache import cached_costs
from lanewise.core.lanes.costs import Costs
from lanewise.core.lanes.drafts import chain, merge, walk
from lanewise.core.messages.summary import CostTable
from tests.support.fakes import Clock, FakeDrafter, fake_lanes, request


def stepped(streams, rows):
    """Like a GPU: rows are almost free within a tile, and streams cost a little."""
    return {1: 10, 2: 14}.get(-(-rows // 16), 30 if rows <= 64 else 50) + 0.2 * streams + 0.01 * rows


def linear(streams, rows):
    return 10 + 3 * rows


def mixture(streams, rows, scale=1.0):
    """Each row takes 8 of 256 experts at random, and a round reads those that any row took."""
    return scale * (3 + 0.05 * streams + 0.1 * 256 * (1 - (1 - 8 / 256) ** rows))


def serve(lanes, streams, rounds, **fields):
    """The tokens of so many rounds after the prompts."""
    for index in range(streams):
        lanes.submit(index, request((index,), None, **fields))
    return sum(len(update.tokens) for _ in range(rounds + 1) for update in lanes.advance()) - streams


def drafting(rate, curve=stepped, ms=0.0, depth=31, **bounds):
    clock = Clock()
    drafter = FakeDrafter(clock, rate if callable(rate) else lambda stream: rate, ms, depth)
    return fake_lanes(clock, [drafter], curve, **bounds), drafter, clock


@pytest.mark.parametrize(("rate", "rows"), [(0.8, 16), (0.99, 32)])
def test_a_round_is_filled_up_to_a_step_and_crosses_it_only_if_that_pays(rate, rows):
    lanes, _, _ = drafting(rate)
    serve(lanes, 1, 20)
    assert mode(map(sum, lanes.runner.rounds[1:])) == rows


@pytest.mark.parametrize(("rate", "host_ms", "ahead"), [(0.9, 0, True), (0.9, 4, False), (0.01, 0, False)])
def test_a_drafter_works_ahead_only_while_it_gains_and_the_device_hides_the_host(rate, host_ms, ahead):
    lanes, drafter, clock = drafting(rate, ms=1.0)
    calls = []
    drafter.stage_taps = lambda taps, windows: setattr(clock, "ms", clock.ms + host_ms)
    drafter.draft_ahead = calls.append
    serve(lanes, 1, 5)
    assert bool(calls) == ahead


def test_where_rows_are_dear_the_best_width_is_taken():
    lanes, _, _ = drafting(0.8, linear)
    serve(lanes, 1, 10)
    best = max(range(1, 32), key=lambda rows: sum(0.8**depth for depth in range(rows)) / linear(1, rows))
    assert set(map(sum, lanes.runner.rounds[1:])) == {best}


def test_rows_go_to_the_stream_where_they_add_most():
    lanes, _, _ = drafting(lambda stream: (0.9, 0.3, 0.0)[stream.id % 3])
    serve(lanes, 3, 5)
    assert lanes.runner.rounds[-1] == [13, 2, 1]


@pytest.mark.parametrize("streams", [1, 8])
def test_a_drafter_that_is_never_right_rests_and_costs_under_two_percent(streams):
    lanes, drafter, clock = drafting(0.0, ms=6.0)
    tokens = serve(lanes, streams, 300)
    assert tokens / clock.ms > 0.98 * streams / stepped(streams, streams)
    assert 3 <= len(drafter.calls) <= 8  # it still probes, for all streams at once
    assert {len(call) for call in drafter.calls} == {streams}


def test_short_replies_do_not_each_pay_for_trying_a_drafter_that_is_never_right():
    lanes, drafter, clock = drafting(0.0, ms=6.0)
    for stream_id in range(60):
        lanes.submit(stream_id, request((stream_id,), 16))
        while lanes.busy:
            lanes.advance()
    assert 60 * 16 / clock.ms > 0.98 / stepped(1, 1)
    assert len(drafter.calls) > 8


def test_a_resting_drafter_is_taken_up_again_once_it_pays():
    lanes, drafter, _ = drafting(lambda stream: 0.9 * (len(stream.tokens) > 100), ms=3.0)
    serve(lanes, 1, 140)
    assert [sum(rows) > 1 for rows in lanes.runner.rounds[-10:]] == [True] * 10
    assert len(drafter.calls) < 25


def test_a_good_drafter_is_not_rested_for_a_few_bad_rounds():
    lanes, drafter, _ = drafting(0.9, ms=8.0)
    drafter.rate = lambda stream: 0.9 * (len(drafter.calls) % 20 < 12)
    serve(lanes, 1, 100)
    assert len(drafter.calls) == 100


def test_one_stream_rests_while_another_drafts():
    lanes, drafter, _ = drafting(lambda stream: 0.9 * (stream.id == 0), ms=3.0)
    serve(lanes, 2, 70)
    assert [sum(index in call for call in drafter.calls) for index in (0, 1)] == [70, 2]


def test_a_copy_joins_a_tree_as_a_branch():
    forest = merge([chain([1, 2, 3], 0.8), chain([1, 2, 9, 9], 0.9), []])
    assert [(node.token, parent and parent.token, round(node.chance, 2)) for node, parent in walk(forest)] == [
        (1, None, 0.9),
        (2, 1, 0.81),
        (9, 2, 0.73),
        (9, 9, 0.66),
        (3, 2, 0.51),
    ]


def test_a_copy_that_disagrees_runs_in_the_same_window_as_the_drafters_rows():
    clock, windows = Clock(), []
    drafter, copier = FakeDrafter(clock, lambda stream: 1.0, ms=1.0, depth=6), FakeDrafter(clock, lambda stream: 0.9)
    copier.propose = lambda depths, prices: {stream: chain([1001, 1002, 1003], 0.9) for stream in depths}
    lanes = fake_lanes(clock, [copier, drafter], stepped)
    lanes.advance = partial(lanes.advance, lambda stream, window, outcome: windows.append(window))
    assert serve(lanes, 1, 1) == 7
    assert (windows[-1].tokens[7:], windows[-1].draft_parents) == ([1001, 1002, 1003], [0, 1, 2, 3, 4, 5, 0, 7, 8])


def test_calibration_predicts_every_admitted_round_and_keeps_drafting_apart():
    lanes, _, _ = drafting(0.5, ms=2.5)
    for streams in range(1, 9):
        rows = streams + np.arange(min(31 * streams, 64) + 1)
        priced, true = lanes.scheduler.costs.round_ms(streams, rows), np.array([stepped(streams, n) for n in rows])
        assert np.abs(priced / true - 1).max() < 0.1
        assert lanes.scheduler.costs.draft_ms(streams) == pytest.approx(2.5)


@pytest.mark.parametrize("scale", [1, 100], ids=["every count timed", "one stream and the most"])
def test_calibration_prices_the_experts_that_a_round_touches(scale):
    lanes, _, _ = drafting(0.5, partial(mixture, scale=scale))
    for streams in range(1, 9):
        rows = streams + np.arange(min(31 * streams, 64) + 1)
        assert np.abs(lanes.scheduler.costs.round_ms(streams, rows) / mixture(streams, rows, scale) - 1).max() < 0.03


@pytest.mark.parametrize("streams", [1, 5, 8])
@pytest.mark.parametrize(("rate", "least"), [(0.0, 0.98), (0.3, 0.98), (0.5, 0.98), (0.7, 0.98), (0.95, 1.2)])
def test_drafting_does_not_lose_where_each_row_adds_experts(streams, rate, least):
    lanes, _, clock = drafting(rate, mixture, ms=1.5, depth=15)
    assert serve(lanes, streams, 150) / clock.ms > least * streams / mixture(streams, streams)


@pytest.mark.parametrize(("streams", "asked"), [(1, True), (8, False)])
def test_a_drafter_that_would_lose_even_if_always_right_is_not_asked(streams, asked):
    lanes, drafter, _ = drafting(1.0, linear, ms=100.0)
    serve(lanes, streams, 5)
    assert bool(drafter.calls) == asked


def test_slow_hardware_times_only_one_stream_and_the_most():
    clock = Clock()
    lanes = fake_lanes(clock, curve=lambda streams, rows: 400 + rows)
    table = calibrate(lanes.runner, (), lanes.summary, 31, clock)
    assert list(table.rounds) == [1, 8]


def test_calibration_leaves_no_stream_behind_even_in_a_tiny_context():
    lanes, _, _ = drafting(0.5, context=4, cache_tokens=32)
    assert not lanes.busy
    assert lanes.runner.pool.has_room(32)


def test_calibration_outlives_a_random_draft_that_is_right(monkeypatch):
    lanes = fake_lanes(streams=2, context=5)
    monkeypatch.setattr("tests.support.fakes.following", lambda history: 0)
    rehearsal = TimingScheduler(lanes.runner, lanes.scheduler.drafters, lanes.summary)
    monkeypatch.setattr(rehearsal, "_tokens", lambda count: [0] * count)
    rehearsal.time(2, 3)  # leaves one stream a token ahead, with no room for a draft
    rehearsal.time(1, 2)
    assert lanes.runner.rounds[-1] == [2]


def test_live_rounds_correct_the_table():
    lanes, _, _ = drafting(0.8)
    lanes.runner.curve = lambda streams, rows: 1.5 * stepped(streams, rows)  # as when contexts grow
    serve(lanes, 1, 500)
    assert lanes.scheduler.costs.round_ms(1, 16) == pytest.approx(1.5 * stepped(1, 16), rel=0.03)
    assert lanes.scheduler.costs.round_ms(4, 64) > 1.1 * stepped(4, 64)


def test_wide_rounds_that_turn_out_dear_are_given_up():
    lanes, _, _ = drafting(0.99)
    lanes.runner.curve = lambda streams, rows: stepped(streams, rows) + 30 * (rows > 16)  # as when experts spread
    serve(lanes, 1, 120)
    assert sum(sum(rows) > 16 for rows in lanes.runner.rounds[-60:]) < 6


def test_a_weak_drafter_rests_where_its_rounds_cost_more_than_the_table_says():
    lanes, _, clock = drafting(0.6, ms=6.0)
    lanes.runner.curve = lambda streams, rows: stepped(streams, rows) + 11 * (rows > 1)  # as trees do, beside chains
    assert serve(lanes, 1, 300) / clock.ms > 0.98 / stepped(1, 1)


def test_one_stalled_round_barely_moves_the_table():
    costs = Costs(CostTable({1: {1: 10.0, 16: 11.0}}, {1: 0.0}))
    costs.learn_round(1, 16, 5000)
    assert costs.round_ms(1, 16) < 12.5


TABLE = CostTable({1: {1: 9.0, 16: 11.0}, 8: {8: 10.5}}, {1: 2.0, 8: 4.0})


def test_a_table_is_timed_once_for_each_identity(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    timed = []
    tables = [cached_costs(identity, lambda: timed.append(1) or TABLE) for identity in ("a", "a", "b")]
    assert (tables, len(timed)) == ([TABLE] * 3, 2)


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"rounds": {}, "drafts": {}}', '{"rounds": {"1": {"1": NaN}}, "drafts": {"1": 0}}']
)
def test_a_damaged_table_is_timed_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    cached_costs("a", lambda: CostTable({1: {1: 1.0}}, {1: 0.0}))
    next(tmp_path.rglob("*.json")).write_text(damage)
    assert cached_costs("a", lambda: TABLE) == TABLE


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "file"))
    assert cached_costs("a", lambda: TABLE) == TABLE
    assert "could not be saved" in caplog.text


@pytest.mark.parametrize(("rate", "host_share", "ahead"), [(0.9, 0.1, True), (0.9, 0.5, False), (0.0, 0.1, False)])
def test_a_drafter_goes_ahead_while_its_drafts_pay_and_the_host_has_time_to_spare(rate, host_share, ahead):
    clock, calls = Clock(), []
    drafter = FakeDrafter(clock, lambda stream: rate, ms=0.1)
    lanes = fake_lanes(clock, [drafter], lambda streams, rows: 10.0)

    def stage_taps(taps, windows):
        clock.ms += 10.0 * host_share

    drafter.stage_taps, drafter.draft_ahead = stage_taps, calls.append
    lanes.runner.curve = lambda streams, rows: 10.0 * (1 - host_share)
    lanes.submit(0, request(max_tokens=100))
    while lanes.busy:
        lanes.advance()
    assert bool(calls) == ahead

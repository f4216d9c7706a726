"""Rounds whose trees the device grows and lays out, while the host only counts the drafts."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from lanewise.bench.simulation import SimulatedDrafter
from lanewise.core.drafters.candidates import Confidence
from lanewise.core.drafters.copies import CopyDrafter
from lanewise.core.lanes.costs import Costs
from lanewise.core.lanes.drafts import Prices, chosen_branches, walk
from lanewise.core.lanes.starter import Starter
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.messages.summary import CostTable
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.device_choice import as_on_a_gpu, made_right
from tests.support.models import VOCAB, random_tokens


@pytest.fixture(scope="module")
def lanes(tmp_path_factory, device):
    folder, on_gpu = tmp_path_factory.mktemp("pair"), device == "cuda"
    target, drafter = str(tiny_qwen35(folder / "target")), str(tiny_dflash(folder / "drafter"))
    lanes = assemble(Options(target, drafter=drafter, device=device if on_gpu else "cpu", context=256))
    with as_on_a_gpu(lanes, device), patch.object(lanes.scheduler.drafters[-1], "budget", 31 if on_gpu else 15):
        yield lanes


@pytest.fixture
def drafter(lanes):
    return lanes.scheduler.drafters[-1]


def requests_of(streams, tokens=40, **settings):
    """Every other one is greedy, and the second has penalties, which read a row's ancestors."""
    samplings = [Sampling(n, n % 2 * 0.8, presence_penalty=float(n == 1)) for n in range(streams)]
    return [Request(tuple(random_tokens(9 * n + 50, n)), own, tokens, **settings) for n, own in enumerate(samplings)]


def priced(lanes, drafters, rows=16, **options):
    """Rounds cost the same up to so many rows, and far more beyond."""
    served, rounds = rescheduled(lanes, drafters, **options), {1: 1.0, rows: 1.0, rows + 1: 99.0}
    served.scheduler.costs = Costs(CostTable({1: rounds}, {1: 0.0}))
    return served


def paths_of(branches):
    paths = {None: ()}
    for node, parent in branches:
        paths[node] = (*paths[parent], node.token)
    return {path: node.chance for node, path in paths.items() if node}


@pytest.mark.interpreter
@pytest.mark.parametrize("streams", [1, 3])
def test_drafted_equals_plain(lanes, drafter, streams):
    plain = solo(lanes, requests := requests_of(streams))
    with made_right(drafter, [found.tokens for found in plain]) as rounds:
        drafted = trace(priced(lanes, [drafter]), requests)
    assert [difference(*pair) for pair in zip(drafted, plain, strict=True)] == [None] * streams
    assert rounds.count(streams) > 5
    assert all(found.finish.accepted > 5 for found in drafted)


def test_drafted_equals_plain_through_arrivals_pauses_stops_and_the_end_of_the_context(lanes, drafter):
    requests = [*requests_of(3, 70), Request(tuple(random_tokens(230)), Sampling(3))]
    requests[0] = replace(requests[0], stop_token_ids=(solo(lanes, requests[:1])[0].tokens[50],))
    plain = solo(lanes, requests)
    with made_right(drafter, [found.tokens for found in plain]) as rounds:
        served = priced(lanes, [CopyDrafter(), drafter], cached=True)
        drafted = trace(served, requests, arrivals=(0, 0, 4, 9), pauses=(7, 16, 22))
    lanes.cache.clear()
    assert [difference(*pair) for pair in zip(drafted, plain, strict=True)] == [None] * 4
    assert len(set(rounds)) > 1
    assert not any(allocator.held_tokens for allocator in drafter.pool.allocators.values())


@pytest.mark.interpreter
def test_the_devices_trees_are_the_hosts(lanes, drafter, monkeypatch):
    """The last node is left out, as float32 may break a near tie for it the other way."""
    propose, pairs = drafter.propose_on_device, []

    def both(depths):
        ahead, trees = drafter._ahead, propose(depths)
        if trees is not None:
            drafter._ahead = ahead
            forests = drafter.propose(depths, Prices(0.0, 0.0)).values()
            pairs.extend(zip(chosen_branches(trees.cpu().numpy(), trees[:, 0].numel()), forests, strict=True))
        return trees

    monkeypatch.setattr(drafter, "propose_on_device", both)
    trace(priced(lanes, [drafter]), requests_of(2, 12))
    assert len(pairs) > 10
    for branches, forest in pairs:
        grown, (*wanted, _) = paths_of(branches), sorted(paths_of(walk(forest)).items(), key=lambda pair: -pair[1])
        assert len(grown) == drafter.budget
        assert {path: grown[path] for path, _ in wanted} == pytest.approx(dict(wanted), rel=1e-4)


@pytest.mark.parametrize("streams", [1, 3])
def test_rounds_get_drafts_as_many_and_as_likely_as_the_host_would_choose(lanes, drafter, monkeypatch, streams):
    """Either may take another of two equal chances. Rows are priced so that their count varies."""
    plain, sides = solo(lanes, requests := requests_of(streams)), []
    for choice_rows in (0, lanes.runner.choice_rows):
        monkeypatch.setattr(drafter, "_confidences", (Confidence(), Confidence()))
        drafter._unjudged.clear()
        served = rescheduled(lanes, [drafter])
        served.scheduler.costs = Costs(CostTable({1: {1: 1.0, 33: 1.25}}, {1: 0.0}))
        served.scheduler.choice_rows = choice_rows
        served.scheduler._try = tried = Mock(wraps=served.scheduler._try)
        served.scheduler.chosen = chosen = Mock(wraps=served.scheduler.chosen)
        assert [difference(*pair) for pair in zip(trace(served, requests), plain, strict=True)] == [None] * streams
        assert (chosen.call_count > 30) == bool(choice_rows)
        windows = (branches for call in tried.call_args_list for branches in call.args[0].values())
        sides.append([sorted(node.chance for node, _ in branches) for branches in windows])
    on_host, on_device = sides
    assert on_device == [pytest.approx(chances, rel=1e-4) for chances in on_host]
    assert len(set(map(len, on_host))) > 4


@pytest.mark.parametrize(
    ("arrived", "laid_out"),
    [(False, [[7], [7, 15], [15, 7], [7, 15, 14], [14, 7]]), (True, [[7], [15], [7], [14], [14]])],
)
def test_recent_counts_are_laid_out_while_the_trees_are_awaited(arrived, laid_out):
    runner, calls = Mock(), []
    runner.graph_runner.lay_out = lambda roots, choice: calls[-1].append(choice.drafts) or (lambda: choice.drafts)
    runner.model.ops.padded = lambda rows: rows + -rows % 8
    starter = Starter(runner)
    for drafts in (7, 15, 7, 14, 14):
        calls.append([])
        trees = Mock(download=Mock(arrived=arrived), wait_for_count=Mock(return_value=drafts))
        assert starter.start([Mock()], trees) == drafts
    assert calls == laid_out


@pytest.mark.parametrize("cause", ["free drafts", "draws again", "undrafted stream", "budget", "unrecorded"])
def test_rounds_that_do_not_suit_are_left_to_the_host(lanes, drafter, monkeypatch, cause):
    requests = requests_of(2, 12, min_tokens=20 * (cause == "draws again"))
    requests[1] = replace(requests[1], draft=cause != "undrafted stream", max_tokens=20)
    plain = solo(lanes, requests)
    free = ScriptedDrafter([found.tokens for found in plain], VOCAB, 0)
    served, offers = priced(lanes, [free, drafter] if cause == "free drafts" else [drafter]), []
    propose, start = free.propose, Mock(wraps=served._starter.start)
    monkeypatch.setattr(free, "propose", lambda *given: offers.append(propose(*given)) or offers[-1])
    monkeypatch.setattr(served._starter, "start", start)
    monkeypatch.setattr(drafter, "budget", 32 if cause == "budget" else 15)
    served.scheduler.choice_rows = 8 if cause == "unrecorded" else lanes.runner.choice_rows
    assert [difference(*pair) for pair in zip(trace(served, requests), plain, strict=True)] == [None] * 2
    assert start.call_count <= sum(not any(offer.values()) for offer in offers)


def test_a_server_outlives_a_drafter_that_fails_on_the_device(lanes, drafter, monkeypatch):
    (plain,) = solo(lanes, requests := requests_of(1, 12))
    monkeypatch.setattr(drafter, "_grow", Mock(side_effect=RuntimeError))
    served = priced(lanes, [drafter], serving=True)
    assert difference(*trace(served, requests), plain) is None
    assert not served.scheduler.drafters


def test_simulated_drafts_take_the_same_path_after_the_real_trees_are_grown(lanes, drafter, monkeypatch):
    (plain,) = solo(lanes, requests := requests_of(1, 80))
    monkeypatch.setattr(drafter, "_grow", grow := Mock(wraps=drafter._grow))
    monkeypatch.setattr(drafter, "wary_tokens", 0)
    (drafted,) = trace(priced(lanes, [SimulatedDrafter(drafter, [plain.tokens], 1.0, VOCAB)]), requests)
    assert difference(drafted, plain) is None
    assert grow.call_count > 5
    assert drafted.finish.rounds == 1 + -(-79 // (drafter.guesses + 1))

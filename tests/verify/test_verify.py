"""`lanewise verify` passes a sound engine, and fails each fault planted in one."""

import re
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from lanewise.commands import app
from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.lanes import prompt_scorer
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import StatePool
from lanewise.core.memory.storage import PAGE, Storage
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.loading import Weights
from lanewise.verify.checks import verify
from tests.families.llama.models import tiny_llama

DRAFTED = {"drafted = plain, chains", "drafted = plain, trees", "drafted = plain, drafters", "resumed = fresh, drafted"}
UNDRAFTED = {
    "concurrent = solo",
    "paused = unpaused",
    "prefill = decode, scored",
    "prefill = decode, continued",
    "resumed = fresh",
    "scored = generated",
}
CHOICES = "choices = alone"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return str(tiny_llama(tmp_path_factory.mktemp("model")))


@pytest.fixture
def results(target, device):
    def run(tokens=12, **options):
        return list(verify(assemble(Options(target, device=device, **{"context": 512} | options)), tokens))

    return run


@pytest.fixture
def command(target, device):
    return lambda: CliRunner().invoke(app, ["verify", "--target", target, "--device", device, "--parallel", "2"])


@pytest.fixture
def matmul_that_follows_the_row_count(monkeypatch, ops):
    """From five rows on, a residual also gains the product times 2 ** -22: a last bit here and there."""
    matmul = type(ops).matmul

    def faulty(self, x, weights, residual=None):
        if residual is None or len(residual) < 5:
            return matmul(self, x, weights, residual)
        return matmul(self, x, weights, matmul(self, x, nudged(weights), residual))

    def nudged(weights):
        return replace(weights, parts=tuple(replace(part, scale=part.scale * 2**-22) for part in weights.parts))

    monkeypatch.setattr(type(ops), "matmul", faulty)


def failed(results):
    return {result.check for result in results if result.fault}


def test_a_sound_engine_passes_every_check_greedy_and_seeded_at_1_2_and_8_streams(results):
    found = results()
    assert not failed(found)
    assert {(result.check, result.sampling, result.streams) for result in found} == {
        (check, sampling, streams)
        for check in DRAFTED | UNDRAFTED
        for sampling in ("greedy", "seeded")
        for streams in (1, 2, 8)
    } | {(CHOICES, "greedy", 3), (CHOICES, "seeded", 3)}
    for result in found:
        assert result.rows == result.streams * (6 if re.search("continued|resumed", result.check) else 12)
        assert bool(result.cached) == result.check.startswith(("resumed", "choices"))
        assert 0 < result.accepted < result.drafted or not result.check.endswith(("chains", "trees"))
    assert len({result.token_hash for result in found}) == 8


def test_a_draft_model_takes_part(device, tmp_path):
    rounded = tiny_llama(tmp_path, gguf=True, quant="Q4_0")  # a seventh of the size of its float32 twin
    found = list(verify(assemble(Options(str(tmp_path), drafter=str(rounded), device=device, parallel=2)), 12))
    assert not failed(found)
    assert any(result.accepted for result in found if result.check.endswith("drafters"))


def test_the_checks_fit_what_the_flags_allow(results):
    found = results(no_drafts=True, parallel=3, context=40)
    assert not failed(found)
    assert {result.check for result in found} == UNDRAFTED | {CHOICES}
    assert {result.streams for result in found} == {1, 2, 3}
    with pytest.raises(SetupError, match="--tokens 40 leaves no room"):
        results(tokens=40, context=40)


@pytest.mark.usefixtures("matmul_that_follows_the_row_count")
def test_a_matmul_whose_last_bits_follow_the_row_count_is_caught_though_no_token_changes(results):
    found = results()
    assert failed(found) >= UNDRAFTED | {"drafted = plain, chains", "drafted = plain, trees"}
    assert len({result.token_hash for result in found}) == 8


def test_a_commit_that_keeps_rows_in_window_order_is_caught_by_trees_alone(results, monkeypatch):
    move = StatePool.move

    def faulty(self, paths):
        move(self, [replace(kept, rows=range(kept.rows[0], kept.rows[0] + len(kept.rows))) for kept in paths])

    monkeypatch.setattr(StatePool, "move", faulty)
    assert failed(results(parallel=2)) - {"resumed = fresh, drafted"} == {"drafted = plain, trees"}


def test_a_resumed_stream_that_lacks_its_last_page_is_caught_by_the_cache_checks_alone(results, monkeypatch):
    def faulty(self, kind, source, destination):
        self.data[kind][:, destination : destination + PAGE] = 0

    monkeypatch.setattr(Storage, "copy_page", faulty)
    assert failed(results(parallel=2)) == {"resumed = fresh", "resumed = fresh, drafted", CHOICES}


def test_scores_that_lose_their_last_bits_are_caught_by_their_check_alone(results, monkeypatch):
    score = prompt_scorer._score
    monkeypatch.setattr(prompt_scorer, "_score", lambda top, own, *rest: score(top, [round(own[0], 6)], *rest))
    assert failed(results(tokens=8, parallel=1, no_drafts=True)) == {"scored = generated"}


def test_accepting_a_wrong_draft_is_caught(results, monkeypatch):
    monkeypatch.setattr(Window, "verify", lambda self, draws: self.path(len(self.tokens) - 1)[self.certain - 1 :])
    assert failed(results(parallel=2)) >= {"drafted = plain, chains", "drafted = plain, trees"}


def test_a_seed_that_depends_on_the_slot_is_caught_in_seeded_streams_alone(results, monkeypatch):
    open_slot = Sampler.open

    def faulty(self, slot, sampling, prompt):
        open_slot(self, slot, replace(sampling, seed=sampling.seed + slot), prompt)

    monkeypatch.setattr(Sampler, "open", faulty)
    assert {result.sampling for result in results(parallel=2) if result.fault} == {"seeded"}


def test_a_model_whose_logits_are_not_finite_does_not_pass(results, monkeypatch):
    floats = Weights.floats
    monkeypatch.setattr(Weights, "floats", lambda self, name: floats(self, name) * torch.nan)
    with pytest.raises(GenerationError, match="not finite"):
        results()


def test_the_receipt_names_what_was_checked_and_is_the_same_each_time(command, device):
    first, second = command(), command()
    assert (first.exit_code, first.stdout) == (0, second.stdout)
    assert re.match(
        rf"Model +model\d* \(llama\)\nDrafters +copies, grammars\nDevice +{device}.*\nBuild +Lanewise", first.stdout
    )
    assert len(re.findall(r" [0-9a-f]{12}  pass$", first.stdout, re.MULTILINE)) == 42
    assert first.stdout.splitlines()[-1].startswith("PASS: 42 checks, 1,100 rows")


@pytest.mark.usefixtures("matmul_that_follows_the_row_count")
def test_a_failure_names_its_row_and_sets_the_exit_status(command):
    outcome = command()
    assert outcome.exit_code == 1
    assert re.search(r"FAIL, stream 0: the logits after \d+ tokens differ", outcome.stdout)
    assert outcome.stdout.splitlines()[-1].startswith("FAIL: ")

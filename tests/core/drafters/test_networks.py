"""The drafters' own guesses. Replies cannot judge them: a wrong drafter changes only the speed."""

import random
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch

from lanewise import Engine
from lanewise.core.drafters import blocks, steps
from lanewise.core.drafters.dflash2 import SelectingDrafter
from lanewise.core.drafters.likeliest import likeliest
from lanewise.core.errors import ModelError, SetupError
from lanewise.core.lanes.backoff import DraftBackoff
from lanewise.core.lanes.drafts import Prices
from lanewise.core.memory.pages import pages_for
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, solo, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.drafters import tiny_dflash, tiny_qwen35_mtp
from tests.families.qwen35.models import MOE, tiny_qwen35
from tests.families.ricursive.models import tiny_ricursive
from tests.support.dflash2 import tiny_dflash2
from tests.support.launches import assert_launches_are_registered
from tests.support.models import FIXTURES, VOCAB, random_tokens

PAIRS = {
    "dflash": lambda folder: (tiny_qwen35(folder / "target"), tiny_dflash(folder / "drafter")),
    "dflash2": lambda folder: (tiny_ricursive(folder / "target"), tiny_dflash2(folder / "drafter")),
    "qwen-dflash2": lambda folder: (tiny_qwen35(folder / "target"), tiny_dflash2(folder / "drafter")),
    "mtp": lambda folder: (tiny_qwen35_mtp(folder / "target"), None),
    "moe-dflash": lambda folder: (tiny_qwen35(folder / "target", **MOE), tiny_dflash(folder / "drafter")),
    "moe-mtp": lambda folder: (tiny_qwen35_mtp(folder / "target", **MOE), None),
    "small-model": lambda folder: (tiny_llama(folder / "target"), tiny_qwen35(folder / "drafter")),
}
FREE_STEPS = Prices(round_ms=1e9, row_ms=0.0)


def load(device, target, drafter, **options):
    return assemble(Options(str(target), drafter=drafter and str(drafter), device=device, context=512, **options))


@pytest.fixture(scope="module", autouse=True)
def kept_logits():
    """A recording keeps only the likeliest tokens. Here they hold on to their logits."""

    def keeping(ops, logits, *arguments):
        found = likeliest(ops, logits, *arguments)
        found.logits = logits
        return found

    with patch.object(blocks, "likeliest", keeping), patch.object(steps, "likeliest", keeping):
        yield


@pytest.fixture(scope="module", params=PAIRS)
def lanes(request, tmp_path_factory, device, kept_logits):
    return load(device, *PAIRS[request.param](tmp_path_factory.mktemp("pair")))


@pytest.fixture
def guesses(monkeypatch):
    """The logits of the drafter's passes, by the seed and position of the draw that each row guesses."""
    noted, real = {}, blocks.candidates
    selected = SelectingDrafter._candidates

    def note(logits, draws):
        noted.update(
            {(sampling.seed, at): row.cpu().clone() for (sampling, at), row in zip(draws, logits, strict=False)}
        )

    def selecting(drafter, guessed, anchors, draws):
        note(guessed, draws)
        return selected(drafter, guessed, anchors, draws)

    for module in (blocks, steps):
        monkeypatch.setattr(module, "candidates", lambda found, draws: note(found.logits, draws) or real(found, draws))
    monkeypatch.setattr(SelectingDrafter, "_candidates", selecting)
    return noted


def work_ahead(lanes, monkeypatch, ahead=True):
    """As on a GPU."""
    monkeypatch.setattr(lanes.scheduler.drafters[-1], "_works_ahead", ahead, raising=False)


def guesses_after(lanes, requests, rounds, guesses, drafters=(), cached=False):
    """Asks the real drafter once, after these rounds. Returns each stream's tokens and what was guessed then."""
    network_drafter, streams = lanes.scheduler.drafters[-1], {}
    served = rescheduled(lanes, [*drafters, network_drafter], cached=cached)
    for index, request in enumerate(requests):
        served.submit(index, request)
    for _ in range(rounds):
        served.advance(lambda stream, *_: streams.setdefault(stream.id, stream))
    guesses.clear()
    network_drafter._step_ms = 0.0
    network_drafter.propose(dict.fromkeys(streams.values(), 2), FREE_STEPS)
    for index in streams:
        served.cancel(index)
    return [stream.tokens for stream in streams.values()], dict(guesses)


@pytest.mark.parametrize(("resting", "ahead"), [(False, False), (False, True), (True, False)])
def test_guesses_after_many_rounds_are_those_of_a_fresh_stream(lanes, guesses, resting, ahead, monkeypatch):
    work_ahead(lanes, monkeypatch, ahead)
    requests = [Request(tuple(random_tokens(size, size)), Sampling(size, 0), 300) for size in (1, 30, 150)]
    replies = [found.tokens for found in solo(lanes, requests)]
    monkeypatch.setattr("lanewise.core.lanes.backoff.DraftBackoff.due", lambda *_: not resting)
    sequences, together = guesses_after(lanes, requests, 25, guesses, [ScriptedDrafter(replies, VOCAB, 0)])
    for request, tokens in zip(requests, sequences, strict=True):
        _, fresh = guesses_after(lanes, [replace(request, prompt=tuple(tokens[:-1]))], 1, guesses)
        assert min(at for _, at in fresh) == len(tokens) - 1
        assert len(fresh) >= 2
        assert all(torch.equal(logits, together[key]) for key, logits in fresh.items())


@pytest.mark.parametrize("lanes", ["dflash", "dflash2"], indirect=True)
@pytest.mark.parametrize(("settings", "ahead"), [({}, True), ({"min_tokens": 90}, False)])
def test_drafting_ahead_changes_no_reply_and_keeps_no_page_too_many(lanes, monkeypatch, settings, ahead):
    work_ahead(lanes, monkeypatch)
    requests = [Request(tuple(random_tokens(50 + n, n)), Sampling(n), 90, **settings) for n in range(3)]
    replies, drafter = [found.tokens for found in solo(lanes, requests)], lanes.scheduler.drafters[-1]
    requests = [replace(request, stop_token_ids=(reply[70],)) for request, reply in zip(requests, replies, strict=True)]
    plain, served = solo(lanes, requests), rescheduled(lanes, [ScriptedDrafter(replies, VOCAB, 0), drafter])
    advance, passes = served.advance, []

    def checked(observer):
        updates = advance(observer)
        passes.append(drafter._ahead)
        for state in drafter._states.values():
            own = state.allocation
            assert all(len(pages) == pages_for(kind, own.length) for kind, pages in own.pages.items())
        return updates

    served.advance = checked
    assert [difference(*pair) for pair in zip(trace(served, requests), plain, strict=True)] == [None] * 3
    assert any(passes) == ahead


@pytest.mark.parametrize("lanes", ["dflash", "dflash2"], indirect=True)
def test_drafting_ahead_outlives_pauses_rests_and_the_end_of_the_context(lanes, monkeypatch):
    work_ahead(lanes, monkeypatch)
    rng, drafter = random.Random(0), lanes.scheduler.drafters[-1]
    monkeypatch.setattr(DraftBackoff, "due", lambda *_: rng.random() < 0.9)
    requests = [Request(tuple(random_tokens(size, size)), Sampling(size), 80) for size in (1, 60, 470, 505)]
    plain = solo(lanes, requests)
    served = rescheduled(lanes, [ScriptedDrafter([found.tokens for found in plain], VOCAB, 0), drafter], cached=True)
    with patch.object(drafter, "_guess_after", wraps=drafter._guess_after) as ahead:
        drafted = trace(served, requests, arrivals=(0, 0, 2, 9), pauses=(7, 16, 22))
    lanes.cache.clear()
    assert [difference(*pair) for pair in zip(drafted, plain, strict=True)] == [None] * 4
    assert ahead.called
    assert not any(allocator.held_tokens for allocator in drafter.pool.allocators.values())


@pytest.mark.parametrize("streams", [1, 2, 8])
@pytest.mark.parametrize("temperature", [0, 1])
def test_drafted_equals_plain_with_every_draft_of_the_real_drafter(lanes, streams, temperature):
    requests = [Request(tuple(random_tokens(9 * n + 1, n)), Sampling(n, temperature), 24) for n in range(streams)]
    drafted = trace(rescheduled(lanes, lanes.scheduler.drafters), requests)
    assert [difference(*pair) for pair in zip(drafted, solo(lanes, requests), strict=True)] == [None] * streams
    assert sum(found.finish.drafted for found in drafted) > 0


@pytest.mark.parametrize("pair", ["dflash", "dflash2", "qwen-dflash2", "moe-mtp"])
def test_a_drafter_launches_only_registered_kernels(pair, tmp_path):
    target, drafter = PAIRS[pair](tmp_path)
    family = "ricursive" if pair == "dflash2" else "qwen35"
    assert_launches_are_registered(family, target, drafter=drafter and str(drafter))


def test_a_reply_can_run_to_the_end_of_the_context(lanes):
    (found,) = trace(rescheduled(lanes, lanes.scheduler.drafters), [Request(tuple(random_tokens(500)), Sampling(0))])
    assert len(found.tokens) == 12


def test_a_model_that_drafts_for_itself_is_right_and_no_tree_outgrows_the_budget(tmp_path, device):
    target = tiny_qwen35(tmp_path)
    lanes, widths = load(device, target, target, budget=5), []
    served = rescheduled(lanes, lanes.scheduler.drafters[-1:])
    served.scheduler._clock = count().__next__  # rounds seem to take seconds, as on a busy machine
    served.runner.run = lambda windows, *others, run=served.runner.run: (
        widths.append(len(windows[0].draft_parents)) or run(windows, *others)
    )
    (found,) = trace(served, [Request((1, 2, 3), Sampling(0, 0), 60)])
    assert max(widths) == 5
    assert found.finish.rounds <= 31


@pytest.mark.skipif(not FIXTURES.exists(), reason="no fixtures beside the checkout")
@pytest.mark.parametrize("case", [0, 1])
def test_a_served_dflash_gives_its_recorded_logits(guesses, case):
    folder = FIXTURES / "qwen35"
    recorded, tokens = (np.load(folder / f"{name}.expected.npz") for name in ("tiny-dflash", "tiny-qwen35-bf16"))
    prompt, anchor = tokens["tokens"][: recorded["context_lengths"][case]], int(recorded["block_tokens"][case, 0])
    request = Request(tuple(prompt.tolist()), Sampling(0, 0, logit_bias={anchor: 100}), ignore_eos=True)
    _, found = guesses_after(
        load("cpu", folder / "tiny-qwen35-bf16.gguf", folder / "tiny-dflash"), [request], 1, guesses
    )
    torch.testing.assert_close(
        torch.stack([*found.values()]), torch.tensor(recorded["logits"][case]), rtol=0, atol=1e-3
    )


@pytest.mark.skipif(not FIXTURES.exists(), reason="no fixtures beside the checkout")
def test_a_served_mtp_head_gives_its_recorded_logits(guesses):
    recorded = np.load(FIXTURES / "qwen35" / "tiny-qwen35-bf16.expected.npz")
    *prompt, pending = recorded["tokens"][:41].tolist()
    request = Request(tuple(prompt), Sampling(0, 0, logit_bias={pending: 100}), ignore_eos=True)
    _, found = guesses_after(load("cpu", FIXTURES / "qwen35" / "tiny-qwen35-bf16.gguf", None), [request], 1, guesses)
    torch.testing.assert_close(found[0, 40], torch.tensor(recorded["mtp_logits"][39]), rtol=0, atol=1e-3)


def test_no_drafts_loads_no_drafter_and_calibrates_nothing(tmp_path, device):
    summary = load(device, tiny_qwen35_mtp(tmp_path), "no such drafter", no_drafts=True).summary
    assert (summary.drafters, summary.costs) == ((), None)


def test_only_the_first_start_calibrates(tmp_path, device, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    options, first, second = Options(str(tiny_llama(tmp_path / "model")), device=device, context=64), [], []
    assert assemble(options, first.append).summary.costs == assemble(options, second.append).summary.costs
    assert first == [*second, "Timing rounds, once for this model and device"]


@pytest.mark.parametrize(
    ("drafter", "options", "error", "message"),
    [
        (lambda folder: tiny_llama(folder, vocab_size=448), {}, ModelError, "drafter small has 448 tokens"),
        (tiny_llama, {"drafter_mask_token": 3}, SetupError, "--drafter-mask-token does not apply to small"),
        (tiny_dflash, {}, ModelError, "small: this drafter is for a target of 4 layers, not 2"),
        (lambda folder: None, {"drafter_bits": 4}, SetupError, "--drafter-bits needs a drafter"),
    ],
)
def test_a_drafter_that_does_not_belong_is_refused_by_name(tmp_path, drafter, options, error, message):
    with pytest.raises(error, match=message):
        Engine(tiny_llama(tmp_path / "target"), drafter=drafter(tmp_path / "small"), device="cpu", **options)


def test_a_small_model_can_be_kept_in_fewer_bits(tmp_path):
    pair = tiny_llama(tmp_path / "target"), tiny_llama(tmp_path / "small")
    sizes = [load("cpu", *pair, drafter_bits=bits).summary.weight_bytes for bits in (None, 8, 4)]
    assert sizes[0] > sizes[1] > sizes[2]


def test_a_drafter_that_leaves_no_room_is_refused_by_name(tmp_path, monkeypatch):
    pair = tiny_qwen35(tmp_path / "target"), tiny_dflash(tmp_path / "small")
    alone = load("cpu", pair[0], None, parallel=1).summary
    free_bytes = alone.state_bytes + alone.workspace_bytes
    monkeypatch.setattr("lanewise.core.kernels.cpu.CpuOps.free_bytes", lambda self: free_bytes)
    with pytest.raises(SetupError, match=r"with the drafter small, .* would fit"):
        load("cpu", *pair, parallel=1)


def test_a_resumed_drafter_guesses_what_a_fresh_one_does(lanes, guesses):
    lanes.cache.clear()
    (first,) = trace(
        rescheduled(lanes, lanes.scheduler.drafters, cached=True), [Request((*random_tokens(90),), Sampling(0), 9)]
    )
    second = Request((*first.sequence, *random_tokens(20, 1)), Sampling(1, 0), 30, checkpoints=(1,))
    assert lanes.cache.find(b"", np.array(second.prompt), [lanes.scheduler.drafters[-1].pool]).length == 98
    _, resumed = guesses_after(lanes, [second], 1, guesses, cached=True)
    _, fresh = guesses_after(lanes, [second], 1, guesses)
    assert len(fresh) >= 2
    assert all(torch.equal(logits, resumed[key]) for key, logits in fresh.items())


def test_a_prefix_without_the_drafters_state_serves_only_requests_without_drafts(lanes):
    lanes.cache.clear()
    requests = [
        Request((*random_tokens(90),), Sampling(0), 3, draft=draft) for draft in (False, False, True, True, False)
    ]
    assert [trace(lanes, [request])[0].finish.cached_tokens for request in requests] == [0, 89, 0, 89, 89]

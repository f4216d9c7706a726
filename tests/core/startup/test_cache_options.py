"""Cache types and `--fa-window` through the engine: the equalities hold within each, and memory shrinks."""

import random
from dataclasses import replace

import pytest
import torch

from lanewise.core.errors import SetupError
from lanewise.core.family import families
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import CACHE_TYPES, Options
from lanewise.core.startup.assembly import assemble
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.families.llama.models import tiny_llama
from tests.families.qwen35.drafters import tiny_qwen35_mtp
from tests.support.kernels import relative_error
from tests.support.models import VOCAB, random_tokens
from tests.support.suite import models_of

SETTINGS = {
    **{name: {"cache_type_k": name, "cache_type_v": name} for name in CACHE_TYPES},
    "keys-alone": {"cache_type_k": "q8_0"},
    "window": {"fa_window": 40},
    "window-of-two-types": {"fa_window": 40, "cache_type_k": "tq3_0", "cache_type_v": "q5_1"},
}
TOKENS = random_tokens(100)


@pytest.fixture(scope="module")
def options(tmp_path_factory, device):
    target = str(tiny_llama(tmp_path_factory.mktemp("llama")))
    return Options(target, device=device, context=512, parallel=3, no_drafts=True)


def tiny(name, folder, **config):
    (family,) = (family for family in families() if family.name == name)
    return str(models_of(family).tiny(folder, **config))


def logits(options):
    return torch.stack(list(solo(assemble(options), [scoring(TOKENS)])[0].logits.values()))


def asking(rng, start, more):
    return Request((*start, *rng.choices(range(VOCAB), k=more)), Sampling(rng.getrandbits(32)), 16, ignore_eos=True)


def assert_equalities(options, folder):
    rng, options = random.Random(0), replace(options, no_drafts=False, kv_cache_dir=str(folder))
    lanes, requests = assemble(options), [asking(rng, (), more) for more in (3, 55, 250)]
    plain = solo(lanes, requests)
    trees = ScriptedDrafter([found.tokens for found in plain], VOCAB, 0)
    drafted = trace(rescheduled(lanes, [trees, *lanes.scheduler.drafters], cached=True), requests, [2, 1, 0])
    assert sum(got.finish.accepted for got in drafted)
    scored = trace(rescheduled(lanes, rows=37), [scoring(found.sequence) for found in plain])
    assert [difference(*pair) for pair in zip(drafted + scored, 2 * plain, strict=True)] == [None] * 6

    for restarted in (False, True):
        if restarted:
            lanes.close()
            lanes = assemble(options)
        turn = asking(rng, plain[-1].sequence, 9)
        (resumed,) = trace(rescheduled(lanes, cached=True), [turn])
        assert resumed.finish.cached_tokens == len(plain[-1].sequence) - 1
        assert difference(resumed, *solo(lanes, [turn])) is None


@pytest.mark.parametrize("setting", SETTINGS)
def test_drafted_batched_prefilled_and_resumed_rows_equal_plain_ones(options, setting, tmp_path):
    assert_equalities(replace(options, context=320, **SETTINGS[setting]), tmp_path)


@pytest.mark.parametrize("name", ["qwen3", "qwen35", "laguna", "ricursive"])
def test_every_family_with_heads_takes_a_type_and_a_window(options, name, tmp_path):
    options = replace(options, target=tiny(name, tmp_path, head_dim=64))
    default, changed = logits(options), logits(replace(options, cache_type_k="q8_0", cache_type_v="q8_0", fa_window=50))
    errors = torch.tensor(list(map(relative_error, changed, default)))
    assert 0 < errors[:50].median() < min(0.05, errors[70:].median() / 3)


def test_a_built_in_drafter_keeps_the_default_cache(options, tmp_path):
    target = str(tiny_qwen35_mtp(tmp_path / "model"))
    options = replace(options, target=target, context=320, **SETTINGS["window-of-two-types"])
    lanes = assemble(replace(options, no_drafts=False))
    (kind,) = lanes.scheduler.drafters[-1].pool.allocators
    assert kind.types is None
    assert_equalities(options, tmp_path / "cache")


def test_a_window_is_that_of_a_model_trained_with_one(options, tmp_path):
    sliding = logits(replace(options, target=str(tiny_llama(tmp_path, window=24))))
    assert torch.equal(logits(replace(options, fa_window=24)), sliding)


def test_a_window_as_long_as_the_context_changes_nothing(options):
    default, windowed = assemble(options), assemble(replace(options, fa_window=options.context))
    assert repr(windowed.runner.model.state) == repr(default.runner.model.state)
    assert windowed.summary.state_bytes == default.summary.state_bytes


def test_the_pool_and_its_plan_shrink(options):
    def taken(**settings):
        lanes = assemble(replace(options, **settings))
        nbytes = sum(pool.data.nbytes for pool in lanes.runner.pool.layer_pools.values())
        return nbytes, lanes.summary.state_bytes - nbytes

    (half, rest), (q4_0, q4_0_rest), (tq3_0, _) = (taken(**SETTINGS[name]) for name in ("f16", "q4_0", "tq3_0"))
    assert (16 * q4_0 / half, 16 * tq3_0 / half, q4_0_rest) == (4.5, 3.5, rest)
    assert taken(fa_window=40, **SETTINGS["f16"])[0] < 0.6 * half


def test_a_prefix_on_disk_serves_only_its_own_types_and_window(options, tmp_path):
    request, cached = asking(random.Random(0), (), 300), []
    for setting in ("f16", "bf16", "window", "bf16"):
        lanes = assemble(replace(options, kv_cache_dir=str(tmp_path), **SETTINGS[setting]))
        cached.append(trace(lanes, [request])[0].finish.cached_tokens > 0)
        lanes.close()
    assert cached == [False, False, False, True]


@pytest.mark.parametrize("setting", [{"cache_type_k": "q8_0"}, {"cache_type_v": "f16"}, {"fa_window": 64}])
def test_a_family_with_a_compressed_cache_refuses(setting):
    with pytest.raises(SetupError, match=r"does not apply to the deepseek4 family.*--cache-rounding"):
        assemble(Options(synthetic="deepseek4-flash", device="cpu", **setting))


def test_heads_that_are_no_whole_blocks_are_refused(options, tmp_path):
    with pytest.raises(SetupError, match=r"--cache-type-v tq3_0 needs heads of a multiple of 32 values.* have 48"):
        assemble(replace(options, target=str(tiny_llama(tmp_path, head_dim=48)), cache_type_v="tq3_0"))

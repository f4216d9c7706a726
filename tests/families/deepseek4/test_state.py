"""The promise at the ends of blocks, and under cache rounding. The tiny indexer prunes from position 27 on."""

from dataclasses import replace

import pytest
import torch

from lanewise.core.errors import SetupError
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.verify.scripted import ScriptedDrafter
from lanewise.verify.tracing import difference, rescheduled, scoring, solo, trace
from tests.families.llama.models import MODELS as LLAMA
from tests.support.models import VOCAB, random_tokens

TOKENS = tuple(random_tokens(270))


@pytest.fixture(scope="module")
def both(tiny, device):
    options = Options(str(tiny), device=device, context=320, parallel=4)
    return {rounded: assemble(replace(options, cache_rounding=rounded)) for rounded in (False, True)}


@pytest.fixture(params=[False, True], ids=["exact", "rounded"])
def lanes(request, both):
    return both[request.param]


def asking(length, tokens=16):
    return Request(TOKENS[:length], Sampling(length, temperature=1), max_tokens=tokens, ignore_eos=True)


def test_drafts_that_end_blocks_and_are_rejected_leave_no_trace(lanes):
    requests = [asking(length) for length in (22, 119, 126, 250)]
    plain = solo(lanes, requests)
    for seed in range(3):
        drafted = trace(rescheduled(lanes, [ScriptedDrafter([own.tokens for own in plain], VOCAB, seed)]), requests)
        assert [difference(*pair) for pair in zip(drafted, plain, strict=True)] == [None] * 4


def test_chunks_may_end_anywhere_in_a_block(lanes):
    (decoded,) = trace(rescheduled(lanes, rows=1), [scoring(TOKENS)])
    for rows in (2, 5, 127, 128, 129, 256):
        assert difference(trace(rescheduled(lanes, rows=rows), [scoring(TOKENS)])[0], decoded) is None


@pytest.mark.parametrize("checkpoint", [127, 128, 129, 131, 132, 256])
def test_a_prefix_resumes_anywhere_in_a_block(lanes, checkpoint):
    lanes.cache.clear()
    trace(rescheduled(lanes, cached=True), [replace(asking(checkpoint + 2, 1), checkpoints=(checkpoint,))])
    request = replace(asking(checkpoint, 4), prompt=(*TOKENS[:checkpoint], *TOKENS[:9]))
    (resumed,) = trace(rescheduled(lanes, cached=True), [request])
    assert resumed.finish.cached_tokens == checkpoint
    assert difference(resumed, solo(lanes, [request])[0]) is None


def test_many_prefixes_are_kept_though_each_holds_a_page_that_could_serve_8192_tokens(tiny, device):
    lanes = assemble(Options(str(tiny), device=device, context=1024, parallel=1, no_drafts=True))
    requests = [replace(asking(0, 1), prompt=(first, *TOKENS[:130]), checkpoints=(129,)) for first in range(8)]
    trace(lanes, requests)
    assert all(found.finish.cached_tokens >= 129 for found in trace(lanes, requests))


def test_rounding_moves_logits_a_little_and_shrinks_the_cache(both):
    exact, rounded = (torch.stack([*solo(own, [scoring(TOKENS[:24])])[0].logits.values()]) for own in both.values())
    assert 0 < (exact - rounded).abs().median() < 0.1
    assert both[True].summary.state_bytes < both[False].summary.state_bytes
    assert [2 * codec.width(torch.float16) for codec in (Codec(512, 448, 8), Codec(128, 128, 4))] == [592, 80]


def test_a_prefix_on_disk_serves_only_the_rounding_that_wrote_it(tiny, device, tmp_path):
    def cached_tokens(rounded):
        options = Options(str(tiny), device=device, context=320, parallel=1, no_drafts=True, cache_rounding=rounded)
        lanes = assemble(replace(options, kv_cache_dir=str(tmp_path)))
        (found,) = trace(rescheduled(lanes, cached=True), [replace(asking(270, 1), checkpoints=(260,))])
        lanes.close()
        return found.finish.cached_tokens > 0

    assert [cached_tokens(rounded) for rounded in (False, True, True, False)] == [False, False, True, True]


def test_a_family_that_was_trained_without_rounding_refuses_it(tmp_path):
    with pytest.raises(SetupError, match=r"--cache-rounding does not apply .* llama"):
        assemble(Options(str(LLAMA.tiny(tmp_path)), device="cpu", cache_rounding=True))

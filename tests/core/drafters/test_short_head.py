import math
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from lanewise.core.drafters import short_head
from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.lanes.drafts import Prices
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.blocks import decode
from lanewise.verify.tracing import rescheduled
from tests.families.qwen35.drafters import tiny_dflash, tiny_qwen35_mtp

SKIPPED = range(128, 320)  # of 384


def load(target, kind, device):
    drafter = str(tiny_dflash(target.parent / "drafter")) if kind == "dflash" else None
    with patch.multiple(short_head, FIRST=128, LAST=64):
        return assemble(Options(str(target), drafter=drafter, device=device, context=64, parallel=2))


@pytest.fixture(scope="module", params=["dflash", "mtp"])
def lanes(request, tmp_path_factory, device):
    return load(tiny_qwen35_mtp(tmp_path_factory.mktemp("pair") / "target"), request.param, device)


def first_guesses(lanes, *prompts, wary_tokens=4):
    return [found.tokens[0].tolist() for found in candidates_of(lanes, prompts, wary_tokens)]


def candidates_of(lanes, prompts, wary_tokens):
    """Each stream's candidates for the tokens after its pending one, which is 5."""
    drafter, streams = lanes.scheduler.drafters[-1], []
    served, drafter.wary_tokens = rescheduled(lanes, [drafter]), wary_tokens
    for index, prompt in enumerate(prompts):
        served.submit(index, Request(prompt, Sampling(0, 0, logit_bias={5: 100}), ignore_eos=True))
    served.advance(lambda stream, *_: streams.append(stream))
    drafter.propose(dict.fromkeys(streams, 1), Prices(1.0, 0.0))
    found = [drafter._states[stream].guessed[1] for stream in sorted(streams, key=attrgetter("id"))]
    for index in range(len(prompts)):
        served.cancel(index)
    return found


def test_a_short_head_ranks_the_tokens_that_it_keeps_as_the_whole_one_does(lanes):
    for prompt in [(200, 1, 2, first) for first in range(5)]:
        (short,), (whole,) = (first_guesses(lanes, prompt, wary_tokens=count) for count in (4, 5))
        kept = [token for token in whole if token not in SKIPPED]
        assert kept != whole
        assert short[: len(kept)] == kept
        assert not any(token in SKIPPED for token in short)


def test_one_stream_with_a_rare_token_brings_back_the_whole_head(lanes):
    common, _ = first_guesses(lanes, (200, 1, 2, 3), (1, 319))
    assert [common] == first_guesses(lanes, (200, 1, 2, 3), wary_tokens=5)


def test_control_tokens_at_the_end_are_not_rare(lanes):
    (found,) = first_guesses(lanes, (127, 320, 383))
    assert not any(token in SKIPPED for token in found)


def test_a_short_head_shares_the_whole_ones_memory(lanes):
    whole, short = lanes.runner.model.output, short_head.shortened(lanes.scheduler.drafters[-1].network, SKIPPED)
    places = {tensor.untyped_storage().data_ptr() for tensor in whole.parts[0].tensors}
    head = short_head._holder(short).output
    assert {tensor.untyped_storage().data_ptr() for part in head.parts for tensor in part.tensors} == places
    x = lanes.runner.model.ops.operand(torch.ones(1, whole.columns, device=lanes.runner.model.ops.device))
    logits, kept = (lanes.runner.model.ops.matmul(x, matrix)[0] for matrix in (whole, head))
    torch.testing.assert_close(kept, torch.cat([logits[: SKIPPED.start], logits[SKIPPED.stop :]]))


def test_a_small_vocabulary_has_no_short_head(lanes):
    assert not short_head.skipped_by(lanes.scheduler.drafters[-1].network)


@pytest.mark.parametrize("wary_tokens", [4, 5], ids=["short", "whole"])
@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_after_an_update_that_changes_the_tables_scales_a_drafter_guesses_as_a_fresh_one(
    tmp_path, monkeypatch, device, kind, wary_tokens
):
    """A GPU keeps floats under a power of two, which its recordings hold. Here the CPU's matrices get one too."""
    pack = CpuOps._pack

    def scaled(self, stored, experts=1):
        return pack(self, stored, experts).times(2.0 ** math.frexp(decode(stored).abs().max())[1])

    monkeypatch.setattr(CpuOps, "_pack", scaled)
    updated = load(tiny_qwen35_mtp(tmp_path / "old"), kind, device)
    file = tiny_qwen35_mtp(tmp_path / "new") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    larger = {name: 4 * tensor for name, tensor in weights.items() if "embed_tokens" in name or "lm_head" in name}
    updated.update_weights(larger)
    save_file(weights | larger, file)
    fresh = load(file.parent, kind, device)
    (ours,), (theirs,) = (candidates_of(each, [(200, 1, 2, 3)], wary_tokens) for each in (updated, fresh))
    assert (ours.tokens.tolist(), ours.beliefs.tolist()) == (theirs.tokens.tolist(), theirs.beliefs.tolist())

"""Hopper's streamed matmul: how it is cut up, what a recording learns for it, and its bits."""

from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from lanewise.core.kernels.gpu.hopper import readers, shares
from lanewise.core.kernels.gpu.launch import Chip
from lanewise.core.kernels.gpu.lookahead import Lookahead
from lanewise.core.kernels.ops import Matrix, Operand
from lanewise.core.weights.formats import BF16, IQ1_S, IQ2_S, IQ2_XXS, IQ3_S, NVFP4, Q4_K, Q5_K, Q6_K, Q8_0
from lanewise.core.weights.matrices import Packed
from lanewise.core.weights.synthetic import random_matrix

H100 = Chip(90, 132, 227 << 10)


def shaped(columns, *parts):
    return Matrix(tuple(Packed(form, rows, columns, ()) for form, rows in parts), tuple(rows for _, rows in parts))


MATRICES = [
    shaped(5120, (Q4_K, 34_816)),
    shaped(17_408, (Q6_K, 5120)),
    shaped(5120, (Q6_K, 10_240), (Q4_K, 6240)),
    shaped(5120, (IQ2_XXS, 17_408), (IQ3_S, 17_408)),
    shaped(5120, (IQ2_S, 10_240), (BF16, 96)),
    shaped(1024, (BF16, 248_320)),
    shaped(2304, (Q5_K, 1000), (Q8_0, 72), (NVFP4, 520), (BF16, 7)),
]


@pytest.mark.parametrize("weights", MATRICES)
def test_programs_cover_the_matrix_and_fit_a_processor(weights):
    for rows in (*range(1, 260), 641, 2048):
        cut = shares.shares_for(H100, weights, rows)
        for part, strips, programs in zip(weights.parts, cut.strips, cut.programs, strict=True):
            assert (programs - 1) * strips * shares.STRIP < part.rows <= programs * strips * shares.STRIP
            step_bytes = strips * readers.READERS[part.format].slot_bytes
            needed = cut.height.shared_bytes(step_bytes, cut.stages, readers.table_bytes(weights))
            assert needed <= cut.shared_bytes <= H100.shared_bytes
        assert 32 * cut.warps <= cut.height.threads


@pytest.mark.parametrize("weights", MATRICES)
def test_no_prompt_needs_a_variant_that_the_recorded_rounds_lack(weights):
    def variants(counts):
        return {(cut.height, cut.stages) for cut in (shares.shares_for(H100, weights, rows) for rows in counts)}

    assert variants(range(129, 2049)) <= variants((96, 128))


def test_other_chips_formats_and_small_matrices_stay_with_triton():
    assert shares.suits(H100, MATRICES[0])
    assert not shares.suits(Chip(86, 82, 99 << 10), MATRICES[0])
    assert not shares.suits(H100, shaped(5120, (Q4_K, 8192), (IQ1_S, 8192)))
    assert not shares.suits(H100, shaped(512, (Q4_K, 512)))


def test_a_norm_that_was_made_ahead_serves_only_the_very_same_norm():
    lookahead, weights, ready = Lookahead(), MATRICES[1], Operand(torch.zeros(1))
    out, norm, other = torch.zeros(3, 1)

    def asked(x, weight, eps, launches):
        lookahead.sequel(weights).norm = norm, 1e-6
        lookahead.multiplied(weights, out, 5, ready)
        return lookahead.normed(x, weight, eps, launches)

    assert asked(out, norm, 1e-6, 5) is ready
    for differing in ((other, norm, 1e-6, 5), (out, other, 1e-6, 5), (out, norm, 1e-5, 5), (out, norm, 1e-6, 6)):
        assert asked(*differing) is None


@pytest.mark.gpu
@pytest.mark.parametrize("form", [Q4_K, Q5_K, Q6_K, Q8_0, NVFP4, BF16, IQ2_XXS, IQ3_S], ids=lambda form: form.name)
def test_it_gives_tritons_bits_while_the_memory_is_saturated(ops, form):
    """Loads from shared memory then wait behind the copies of weights, which exposes a slot that is freed too soon."""
    generator = torch.Generator(ops.device).manual_seed(0)
    weights = ops.pack(random_matrix(form, 81_920, 5120, generator))
    if not shares.rows_taken(ops.chip, weights, 1):
        pytest.skip("needs Hopper and NVRTC")
    x = torch.randn(300, 5120, generator=generator, device=ops.device)
    with patch.object(shares, "rows_taken", return_value=0):
        expected = ops.matmul(ops.operand(x), weights)
    for rows in (8, 16, 32, 64, 96, 128, 300) * 20:
        assert torch.equal(ops.matmul(ops.operand(x[:rows]), weights), expected[:rows])

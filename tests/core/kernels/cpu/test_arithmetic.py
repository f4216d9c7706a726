import math

import pytest
import torch

from lanewise.core.contract.guards import Lender
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared import Attend
from lanewise.core.contract.values import Diet
from lanewise.core.kernels.cpu import CpuOps, attention, matmul, sampler
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import exp, read, write
from lanewise.core.kernels.cpu.vectors import LANES
from lanewise.core.weights.formats import F32, FORMATS, Stored
from tests.support.kernels import randn


@Kernel
def exponentiate(task, x, out):
    for start in range(0, len(x), LANES):
        write(out, start, exp(read(x, start, 0.0)))


@Kernel
def rank(task, scores, out):
    for i in range(len(scores)):
        out[i] = sampler._rank(scores[i])


def apply(kernel, x, dtype=torch.float32):
    out = torch.empty(len(x), dtype=dtype)
    kernel(x, out).run()
    return out


def test_exp_is_within_two_ulps():
    x = torch.linspace(-87, 88, 100_003)
    assert (apply(exponentiate, x) / x.double().exp() - 1).abs().max() < 2 * 2.0**-23


def test_exp_is_exact_at_its_edges():
    *results, nan = apply(exponentiate, torch.tensor([-math.inf, -1e30, 0, 1e30, math.inf, math.nan])).tolist()
    assert results == [0, 0, 1, math.inf, math.inf]
    assert math.isnan(nan)


def test_ranks_compare_as_scores_do():
    scores = torch.tensor([-math.inf, -3e38, -1, -1e-45, -0.0, 0.0, 1e-45, 1, 3e38])
    ranks = apply(rank, scores, torch.int64)
    assert torch.equal(ranks[:, None] >= ranks, scores[:, None] >= scores)
    assert 0 <= ranks.min() <= ranks.max() < 2**32


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_packed_weights_are_no_larger_than_the_files(form):
    stored = Stored(form, torch.zeros(128, form.row_bytes(512), dtype=torch.uint8))
    (part,) = CpuOps().pack(stored).parts
    assert sum(tensor.nbytes for tensor in part.tensors) == stored.data.nbytes


@pytest.mark.parametrize("tile", sorted({*matmul.WIDE_TILES, *matmul.NARROW_TILES}), ids=str)
def test_any_tile_and_thread_count_gives_a_product_the_same_bits(tile):
    x, residual, weights = randn(13, 37), randn(13, 203, seed=1), randn(203, 37, seed=2)
    ops, guarded = CpuOps(threads=1), torch.full((14, 204), math.nan)
    matrix = ops.pack(Stored(F32, weights.view(torch.uint8)))
    expected = ops.matmul(ops.operand(x), matrix, residual)
    torch.testing.assert_close(expected, x @ weights.T + residual)

    CpuOps(threads=3).launch(matmul.matmul(x, matrix.parts[0], residual, guarded[:-1, :-1], tile, threads=3))
    assert torch.equal(guarded[:-1, :-1], expected)
    assert guarded[-1].isnan().all()
    assert guarded[:, -1].isnan().all()


def test_any_registers_and_thread_count_give_attention_the_same_bits(monkeypatch):
    case, rig = Attend(4, 2, 64), Rig("cpu")
    inputs = case.inputs(rig, Diet.RANDOM)

    def attend(wide, threads):
        monkeypatch.setattr(attention, "has_wide_registers", lambda: wide)
        monkeypatch.setattr(Rig, "ops", CpuOps(threads))
        return case.run(rig, inputs, case.ways(rig)[0], Lender()).values

    assert torch.equal(attend(wide=True, threads=1), attend(wide=False, threads=3))

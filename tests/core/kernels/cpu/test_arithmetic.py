import math

import numba
import pytest
import torch

from lanewise.core.contract.guards import Lender
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared import Attend
from lanewise.core.contract.values import Diet
from lanewise.core.kernels.cpu import CpuOps, attention, pairs, sampler
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import exp, read, write
from lanewise.core.kernels.cpu.products import floats, integers
from lanewise.core.kernels.cpu.products.tasks import Tile
from lanewise.core.kernels.cpu.vectors import LANES
from lanewise.core.weights.formats import F32, FORMATS, Q4_K, Stored
from lanewise.core.weights.matrices import Packed
from lanewise.core.weights.synthetic import random_matrix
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


def product_by(monkeypatch, tile, stored, x, residual):
    """With three threads, into a tensor whose edges must stay as they are."""
    for module in (floats, integers):
        monkeypatch.setattr(module, "tile_for", lambda form, rows: tile)
    ops, guarded = CpuOps(threads=3), torch.full((len(x) + 1, stored.rows + 1), math.nan)
    ops._matmul(ops.operand(x), ops.pack(stored).parts[0], residual, guarded[:-1, :-1])
    assert guarded[-1].isnan().all()
    assert guarded[:, -1].isnan().all()
    return guarded[:-1, :-1]


@pytest.mark.parametrize("tile", sorted({*floats.WIDE_TILES, *floats.NARROW_TILES}), ids=str)
def test_any_tile_and_thread_count_gives_a_product_the_same_bits(tile, monkeypatch):
    x, residual, weights = randn(13, 37), randn(13, 203, seed=1), randn(203, 37, seed=2)
    ops, stored = CpuOps(threads=1), Stored(F32, weights.view(torch.uint8))
    expected = ops.matmul(ops.operand(x), ops.pack(stored), residual)
    torch.testing.assert_close(expected, x @ weights.T + residual)
    assert torch.equal(product_by(monkeypatch, tile, stored, x, residual), expected)


@pytest.mark.parametrize("features", [(), ("sse2",)], ids=["portable", "sse2"])
def test_any_host_gives_an_integer_product_the_same_bits(features, monkeypatch, tmp_path):
    x, residual, stored = randn(101, 768), randn(101, 70, seed=1), random_matrix(Q4_K, 70, 768, torch.Generator())
    ops = CpuOps(threads=1)
    expected = ops.matmul(ops.operand(x), ops.pack(stored), residual)
    monkeypatch.setattr(pairs, "has_feature", features.__contains__)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    tile = Tile(3, 32) if features else Tile(2, 4)  # that no host takes, so that each is compiled here
    assert torch.equal(product_by(monkeypatch, tile, stored, x, residual), expected)


@pytest.mark.parametrize("outlier", [1, 30, 1e6])
def test_rows_lose_less_as_integers_than_as_float16(outlier):
    x = randn(8, 1024)
    x[:, ::200] *= outlier
    (rounded,) = CpuOps()._rounded(x, Packed(Q4_K, 4096, 1024, ()))
    values = rounded.pairs.contiguous().view(torch.int16) * rounded.steps.repeat_interleave(32, 1)
    scales = 2.0 ** (14 - x.abs().amax(1, keepdim=True).log2().floor())
    assert (values - x).norm() < ((x * scales).half() / scales - x).norm()
    assert torch.equal(rounded.sums, values.view(8, -1, 32).sum(2))


@pytest.mark.parametrize("value", [0, 1e-44, 1e-36, 32767.9, -32767.9, 65535.9, 1e38])
def test_no_finite_value_overflows_its_integer(value):
    _, rounded = CpuOps()._rounded(torch.full((1, 32), float(value)), Packed(Q4_K, 1, 32, ()))
    values = rounded.pairs.contiguous().view(torch.int16) * rounded.steps
    torch.testing.assert_close(values, torch.full((1, 32), float(value)), rtol=2**-15, atol=2**-126)


def test_any_registers_and_thread_count_give_attention_the_same_bits(monkeypatch):
    case, rig = Attend(4, 2, 64), Rig("cpu")
    inputs = case.inputs(rig, Diet.RANDOM)

    def attend(wide, threads):
        monkeypatch.setattr(attention, "has_wide_registers", lambda: wide)
        monkeypatch.setattr(Rig, "ops", CpuOps(threads))
        return case.run(rig, inputs, case.ways(rig)[0], Lender()).values

    assert torch.equal(attend(wide=True, threads=1), attend(wide=False, threads=3))

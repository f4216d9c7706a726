from dataclasses import replace
from functools import partial

import pytest
import torch

from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import (
    BF16,
    FORMATS,
    FP8_32,
    INT4_32,
    INT8_32,
    IQ1_M,
    NVFP4,
    Q4_K,
    Q6_K,
    Q8_0,
    Stored,
)
from lanewise.core.weights.repack import fp8_blocks
from lanewise.core.weights.synthetic import random_matrix
from tests.support.kernels import randn, relative_error, tolerance

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)


def matrix(form, rows, columns, seed=0):
    return random_matrix(form, rows, columns, torch.Generator().manual_seed(seed))


def product(ops, x, weights, residual=None):
    return ops.matmul(ops.operand(x.to(ops.device)), weights, residual).cpu()


@pytest.mark.interpreter
@every_format
def test_a_product_is_that_of_the_decoded_weights(ops, form):
    if ops.kind == "cpu" and form in (FP8_32, INT4_32, INT8_32, IQ1_M):
        pytest.skip("only its decoder differs from another format's; the sweep compiles its product")
    stored = matrix(form, 72, 1280 if form.block > 32 else 1184)
    x, residual = randn(3, stored.columns), randn(3, 72, seed=1)
    got = product(ops, x, ops.pack(stored), residual.to(ops.device))
    assert relative_error(got, x.double() @ decode(stored).double().T + residual) < tolerance(ops)


@pytest.mark.interpreter
@every_format
def test_an_embedding_is_a_decoded_row(ops, form):
    stored, tokens = matrix(form, 130, 512 if form.block > 32 else 160), torch.tensor([129, 0, 64, 7, 7])
    got = ops.embed(ops.pack(stored), tokens.int().to(ops.device))
    assert relative_error(got, decode(stored)[tokens].double()) < tolerance(ops)


@pytest.mark.interpreter
def test_projections_of_several_formats_stack(ops):
    parts = [matrix(form, rows, 256, rows) for form, rows in [(Q6_K, 80), (Q4_K, 64), (Q4_K, 6), (Q8_0, 5)]]
    x, weights = randn(300, 256), ops.pack(*parts)
    expected = x.double() @ torch.cat([decode(part) for part in parts]).double().T
    assert (weights.sizes, len(weights.parts)) == ((80, 64, 6, 5), 3)
    assert relative_error(product(ops, x, weights), expected) < tolerance(ops)


@pytest.mark.interpreter
def test_bf16_weights_beyond_the_range_of_f16_stay_exact(ops):
    values = (randn(64, 128).sign() * (1 + randn(64, 128).abs()) * 10.0 ** torch.linspace(-1, 7, 128)).bfloat16()
    table = ops.pack(Stored(BF16, values.view(torch.uint8)))
    assert torch.equal(ops.embed(table, torch.arange(64, dtype=torch.int32, device=ops.device)).cpu(), values.float())


@pytest.mark.interpreter
def test_every_fp8_code_is_exact_under_a_power_of_two_and_a_nan_spoils_its_row(ops):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128).repeat(2, 1)
    codes[:2, -1] = 0
    scales = 2.0 ** torch.tensor([-20.0, -9, -12, -16]).expand(4, 4)
    table = ops.pack(Stored(FP8_32, fp8_blocks(FP8_32, codes, scales).view(4, -1)))
    got = ops.embed(table, torch.arange(4, dtype=torch.int32, device=ops.device)).cpu()
    expected = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(32, 1)
    assert torch.equal(got[:2], expected[:2])
    assert got[2:, -1].isnan().all()


@pytest.fixture
def hoppers_tile(ops, monkeypatch):
    """Has the interpreter take Hopper's tiles. Gives the one for a matrix and so many rows."""
    from lanewise.core.kernels.gpu import matmul, tiles

    choose = partial(tiles.tile_for, replace(ops.chip, ptx=90))
    if ops.device.type == "cpu":
        monkeypatch.setattr(matmul, "tile_for", lambda chip, *choice: choose(*choice))
    return choose


@pytest.mark.gpu
@pytest.mark.interpreter
@pytest.mark.parametrize("rows", [35, 80, 90])
def test_hoppers_tiles_with_a_tail_multiply_every_row(ops, rows, hoppers_tile):
    stored, x = matrix(NVFP4, 136, 704), randn(rows, 704)
    weights = ops.pack(stored)
    assert hoppers_tile(*weights.parts, rows).tail
    assert relative_error(product(ops, x, weights), x.double() @ decode(stored).double().T) < tolerance(ops)


@pytest.mark.gpu
@pytest.mark.interpreter
@pytest.mark.parametrize(("columns", "height"), [(256, 256), (704, 128)], ids=["one-segment", "two"])
def test_hoppers_tallest_tiles_write_every_slice_of_their_rows(ops, columns, height, hoppers_tile):
    stored, x = matrix(NVFP4, 72, columns), randn(650, columns)
    weights = ops.pack(stored)
    assert hoppers_tile(*weights.parts, len(x)).rows == height
    assert relative_error(product(ops, x, weights), x.double() @ decode(stored).double().T) < tolerance(ops)

"""What comes back from each cache type. The contract judges attention over them."""

import gguf
import pytest
import torch

from lanewise.core.kernels.ops import Attention
from lanewise.core.kernels.rounding import rotated, rounded
from lanewise.core.lanes.window import Window
from lanewise.core.options import CACHE_TYPES
from lanewise.core.state.cache_types import TYPES, packing_of
from lanewise.core.state.kinds import Pages
from tests.support.kernels import randn, relative_error
from tests.support.networks import Stage

GGML = ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
SIZE = 64


def packing(name, heads=1, size=SIZE):
    return packing_of((TYPES[name],) * 2, heads, size)


def samples(heads):
    """Normal heads at several scales. One is zero, and one has ties: for the largest, and between codes."""
    x = randn(heads, SIZE) * torch.logspace(-2, 3, heads)[:, None]
    x[1], x[2] = 0, torch.arange(SIZE) % 32 - 15.5
    x[2, 32] = -127
    return x


def read_back(ops, name, values):
    """A stream's first row sees only itself, and so gets its own values."""
    types, heads = (TYPES[name],) * 2, len(values)
    stage = Stage(ops, [kind := Pages((0,), packing(name, heads).width, types=types)])
    v = stage.padded(values[None])
    attention = Attention(torch.zeros(SIZE // 2, device=ops.device), types=types)
    layout = stage.lay_out(Window(stage.allocation(), [0]))
    return ops.attend(0 * v, v, v, attention, stage.pools[kind, 0], layout)[0].view(heads, SIZE).cpu()


@pytest.mark.parametrize(("name", "bits"), list(zip(CACHE_TYPES, [16, 16, 8.5, 6, 5.5, 5, 4.5, 3.125], strict=True)))
def test_an_entry_takes_only_its_bits(name, bits):
    assert 16 * packing(name, 4, 256).width == bits * 2 * 4 * 256


@pytest.mark.parametrize("name", GGML)
def test_the_reference_rounds_as_ggml_does(name):
    x, form = samples(500), gguf.GGMLQuantizationType[name.upper()]
    theirs = gguf.quants.dequantize(gguf.quants.quantize(x.numpy(), form), form)
    assert torch.equal(rounded(x, packing(name).values).float(), torch.from_numpy(theirs))


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["f16", "bf16", *GGML])
def test_a_value_comes_back_as_the_reference_rounds_it(ops, name):
    x = samples(4)
    expected = rounded(x, packing(name).values).to(ops.cache_type).float()
    assert torch.equal(read_back(ops, name, x), expected)


@pytest.mark.interpreter
def test_rotated_values_come_back_as_the_reference_rounds_them(ops):
    x = samples(4)[[0, 3]]
    errors = map(relative_error, read_back(ops, "tq3_0", x), rounded(x, packing("tq3_0").values))
    assert max(errors) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.interpreter
@pytest.mark.parametrize("name", CACHE_TYPES)
def test_huge_values_saturate(ops, name):
    x = randn(4, SIZE).sign() * torch.tensor([[3e38], [1e6], [65504], [0]])
    x[3] = rotated(torch.eye(SIZE)[0] * 1e6, packing(name).values, back=True)
    got = read_back(ops, name, x)
    assert got.isfinite().all()
    assert (got.abs().amax(1) > 1e3).all()


@pytest.mark.parametrize("size", [32, 64, 96, 128, 256])
def test_tq3_0_has_the_error_of_three_bits_at_any_head_size(size):
    x, side = randn(400, size), packing("tq3_0", size=size).values
    assert 0.17 < relative_error(rounded(x, side), x) < 0.19
    assert torch.allclose(rotated(rotated(x, side), side, back=True), x.double())

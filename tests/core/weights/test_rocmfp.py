"""Lucebox's formats, which the gguf package does not know."""

import numpy as np
import pytest
import torch

from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import ROCMFP4, ROCMFP_FORMATS, Stored
from tests.support.models import FIXTURES

every_format = pytest.mark.parametrize("form", ROCMFP_FORMATS, ids=lambda form: form.name)


@pytest.mark.skipif(not FIXTURES.exists(), reason="no fixtures beside the checkout")
@every_format
def test_blocks_decode_exactly_as_luceboxs_own_code_does(form):
    found = np.load(FIXTURES / "deepseek4" / "rocmfp_blocks.npz")
    (name,) = (key.removesuffix("_type_id") for key in found if key.endswith("_id") and found[key] == form.ggml_id)
    np.testing.assert_array_equal(decode(Stored(form, torch.tensor(found[f"{name}_blocks"]))), found[f"{name}_values"])


@pytest.mark.parametrize(("byte", "scale"), [(1, 2**-10), (8, 2**-7), (0x40, 1), (0x7E, 224), (0x7F, 0), (0xC0, 0)])
def test_a_scale_is_half_an_8_bit_float_and_an_invalid_one_is_zero(byte, scale):
    block = torch.tensor([[0xF7] * 16 + [byte, 0x40]], dtype=torch.uint8)
    assert decode(Stored(ROCMFP4, block)).tolist() == [[10 * scale] * 16 + [-10] * 16]


@pytest.mark.interpreter
@every_format
def test_a_back_end_decodes_any_bytes_exactly(ops, form):
    data = torch.randint(256, (16, form.row_bytes(288)), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(16, dtype=torch.int32, device=ops.device)
    assert torch.equal(ops.embed(ops.pack(Stored(form, data)), rows).cpu(), decode(Stored(form, data)))

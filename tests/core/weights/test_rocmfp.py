"""Lucebox's formats, which the gguf package does not know."""

import numpy as np
import pytest
import torch

from lanewise.core.errors import ModelError
from lanewise.core.weights import rocmfp
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo
from lanewise.core.weights.formats import ROCMFP2, ROCMFP4, ROCMFP_FORMATS, Stored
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


@pytest.mark.parametrize("tails", [0.0, 0.5, 1.0], ids=["normal", "uneven columns", "outlier columns"])
def test_two_bit_blocks_with_an_offset_are_refused_and_those_with_two_scales_are_not(tails):
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(64, 2048, generator=random) * torch.randn(2048, generator=random).mul(tails).exp() / 20
    blocks = weights.view(-1, 32)

    def read(scales):
        nearest = (scales[..., None] - rocmfp.scales(torch.arange(0x7F))).abs().argmin(-1)
        data = torch.cat([torch.zeros(len(blocks), 8), nearest], 1).byte().flatten()
        file = type("File", (Checkpoint,), {"_read": lambda self, name: data})
        return file("model", "gguf", "", {}, {"w": TensorInfo(ROCMFP2, (64, 2048))}, None).matrix("w", 64, 2048)

    assert read(blocks.view(-1, 2, 16).abs().amax(2) / 2).rows == 64
    low, high = blocks.aminmax(dim=1)
    with pytest.raises(ModelError, match="the tensor w has the affine form of Q2_0_ROCMFP2"):
        read(torch.stack([(high - low) / 3, -low], 1))


@pytest.mark.interpreter
@every_format
def test_a_back_end_decodes_any_bytes_exactly(ops, form):
    data = torch.randint(256, (16, form.row_bytes(288)), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(16, dtype=torch.int32, device=ops.device)
    assert torch.equal(ops.embed(ops.pack(Stored(form, data)), rows).cpu(), decode(Stored(form, data)))

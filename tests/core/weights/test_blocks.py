import gguf
import numpy as np
import pytest
import torch

from lanewise.core.weights.bits import fields
from lanewise.core.weights.blocks import decode, unpack
from lanewise.core.weights.formats import (
    FLOAT_TYPES,
    FORMATS,
    FP8_FORMATS,
    GRID_FORMATS,
    LEVEL_FORMATS,
    ROCMFP_FORMATS,
    TERNARY_FORMATS,
    Stored,
)
from lanewise.core.weights.grids import grid, points

QUANTISED = [form for form in FORMATS if form not in FLOAT_TYPES]
IN_GGUFS = [form for form in FORMATS if form.ggml_id >= 0 and form not in ROCMFP_FORMATS]


def random_bytes(form, rows=5, columns=768):
    """Any bytes are valid blocks, with scales of every size and sign."""
    generator = torch.Generator().manual_seed(form.ggml_id)
    return Stored(form, torch.randint(256, (rows, form.row_bytes(columns)), dtype=torch.uint8, generator=generator))


@pytest.mark.parametrize("form", IN_GGUFS, ids=lambda form: form.name)
def test_a_format_has_the_id_and_sizes_that_ggml_gives_it(form):
    kind = gguf.GGMLQuantizationType[form.name]
    assert (form.ggml_id, form.block, form.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("form", IN_GGUFS, ids=lambda form: form.name)
def test_a_format_decodes_exactly_as_the_gguf_package_does(form):
    stored = random_bytes(form, rows=128)  # enough to meet every point of a grid and every exponent of MXFP4
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored.data.numpy(), gguf.GGMLQuantizationType(form.ggml_id))
    np.testing.assert_array_equal(decode(stored).numpy(), expected)


@pytest.mark.parametrize("form", QUANTISED, ids=lambda form: form.name)
def test_unpacking_gives_a_code_for_each_weight_and_leaves_the_blocks_alone(form):
    stored = random_bytes(form)
    parts = unpack(stored)
    assert (parts.codes.dtype, parts.codes.shape) == (torch.uint8, (5, 768))
    assert parts.scales.dtype == torch.float32
    assert torch.equal(stored.data, random_bytes(form).data)
    levels = 256 if form in FP8_FORMATS else 16 * (form in LEVEL_FORMATS + GRID_FORMATS + TERNARY_FORMATS)
    assert len(parts.levels) in ((0, 16) if form in ROCMFP_FORMATS else (levels,))


@pytest.mark.parametrize("form", GRID_FORMATS, ids=lambda form: form.name)
def test_a_weight_of_a_grid_format_is_a_signed_and_scaled_magnitude_of_its_point(form):
    stored = random_bytes(form)
    parts = points(stored)
    values = grid(form)[parts.indices.int()].flatten(1) * (1.0 - 2 * fields(parts.signs, 1))
    weights = values.view(*parts.scales.shape, -1) * parts.scales[..., None]
    np.testing.assert_array_equal(weights.flatten(1), decode(stored))


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
@pytest.mark.parametrize("rows", [slice(1, 4), slice(0, 5, 2), torch.tensor([4, 0, 4])], ids=str)
def test_rows_can_be_taken_before_or_after_decoding(form, rows):
    stored = random_bytes(form)
    np.testing.assert_array_equal(decode(stored.take(rows)), decode(stored)[rows])

import gguf
import pytest
import torch

from lanewise.core.weights import quantise as quantising
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import BF16, F16, F32, FLOAT_TYPES, IQ3_S, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, Stored
from lanewise.core.weights.quantise import narrowed, quantise
from lanewise.core.weights.synthetic import random_matrix
from tests.support.kernels import randn


def awkward_weights():
    weights = randn(37, 256) * torch.logspace(-4, 3, 37)[:, None]
    weights[0] = 0
    weights[1] = torch.arange(256) % 32 - 15.5  # with the peak below, every step ends in a half
    weights[1, ::32] = 127
    weights[2, :32] = torch.tensor([-3.0, 3.0] * 16)  # peaks of both signs
    return weights


def random_stored(form, columns=256):
    return random_matrix(form, 5, columns, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", [Q8_0, Q4_0], ids=lambda form: form.name)
@pytest.mark.parametrize("source", [F32, F16, BF16, Q6_K], ids=lambda form: form.name)
def test_blocks_are_those_of_the_gguf_package(ops, monkeypatch, source, form):
    monkeypatch.setattr(quantising, "_SLAB", 1000)
    stored = random_stored(source)
    if source in FLOAT_TYPES:
        stored = Stored(source, awkward_weights().to(FLOAT_TYPES[source]).view(torch.uint8))
    expected = gguf.quantize(decode(stored).numpy(), gguf.GGMLQuantizationType[form.name])
    result = quantise(stored, form, ops.device)
    assert result.format == form
    assert torch.equal(result.data.cpu(), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("source", "at_8", "at_4"),
    [(BF16, Q8_0, Q4_0), (Q8_0, Q8_0, Q4_0), (Q5_K, Q5_K, Q4_0), (Q4_K, Q4_K, Q4_K), (IQ3_S, IQ3_S, IQ3_S)],
)
def test_only_wider_matrices_are_narrowed(source, at_8, at_4):
    assert [narrowed(random_stored(source), bits, torch.device("cpu")).format for bits in (8, 4)] == [at_8, at_4]


def test_rows_that_are_not_whole_blocks_stay_as_they_are():
    stored = random_stored(BF16, columns=48)
    assert narrowed(stored, 4, torch.device("cpu")) is stored

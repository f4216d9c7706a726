import pytest
import torch

from lanewise.core.weights.blocks import decode
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import F32, FORMATS, Q4_K
from lanewise.core.weights.synthetic import Blueprint, random_matrix, synthesize

TENSORS = {"a": TensorInfo(Q4_K, (4, 256)), "b": TensorInfo(Q4_K, (4, 256)), "norm": TensorInfo(F32, (8,))}


def toy():
    return synthesize("toy", Blueprint("toy", {"size": 3}, TENSORS, {"norm": 1.0}), torch.device("cpu"))


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_weights_are_centred_with_the_deviation_that_keeps_a_product_at_unit_size(form):
    weights = decode(random_matrix(form, 128, 4096, torch.Generator().manual_seed(0))) * 4096**0.5
    assert weights.mean().item() == pytest.approx(0, abs=0.03)
    assert weights.std().item() == pytest.approx(1, abs=0.06)


def test_a_tensor_is_the_same_each_time_and_unlike_its_neighbours():
    assert torch.equal(toy().matrix("a", 4, 256).data, toy().matrix("a", 4, 256).data)
    assert not torch.equal(toy().matrix("a", 4, 256).data, toy().matrix("b", 4, 256).data)


def test_a_blueprint_reads_like_a_gguf():
    checkpoint = toy()
    assert (checkpoint.dialect, checkpoint.settings.integer("size"), checkpoint.nbytes) == ("gguf", 3, 8 * 144 + 32)
    assert torch.equal(checkpoint.floats("norm", 8), torch.ones(8))

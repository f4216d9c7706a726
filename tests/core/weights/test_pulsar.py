"""pulsar's private types, whose ids mean other things in any other file."""

import gguf
import numpy as np
import pytest
import torch

from lanewise.core.weights.formats import IQ2_XXS
from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.synthetic import random_matrix
from tests.support import pulsar
from tests.support.files import refused, write_gguf
from tests.support.kernels import randn

ATTENTION, _ = pulsar.small_floats(randn(128, 128), 41)


def opened(folder, **tensors):
    return open_checkpoint(str(pulsar.described(write_gguf(folder / "a.gguf", pulsar.stand_ins(tensors)), tensors)))


@pytest.mark.parametrize("kind", [38, 39, 40, 41])
@pytest.mark.parametrize("shape", [(256, 256), (3, 136, 160)], ids=["whole tiles", "padded stack"])
def test_small_floats_are_read_exactly(tmp_path, kind, shape):
    tensor, exact = pulsar.small_floats(randn(*shape) * torch.logspace(-6, 6, shape[-2])[:, None], kind)
    assert torch.equal(opened(tmp_path, attention=ATTENTION, a=tensor).floats("a", *shape), exact)


@pytest.mark.parametrize("kind", [42, 43])
def test_the_blocks_of_iq2_xxs_are_put_together_again(tmp_path, kind):
    shape, blocks = (3, 5, 512), random_matrix(IQ2_XXS, 15, 512, torch.Generator().manual_seed(0)).data
    stored = opened(tmp_path, attention=ATTENTION, a=pulsar.iq2_xxs(blocks.numpy(), shape, kind)).matrix("a", *shape)
    assert stored.format == IQ2_XXS
    assert torch.equal(stored.data, blocks)


def test_type_39_is_ggmls_unless_the_file_holds_pulsars_fp8(tmp_path):
    tensor, exact = pulsar.small_floats(randn(4, 64), 39)
    as_ggml = torch.tensor(gguf.dequantize(tensor[0].reshape(4, -1), gguf.GGMLQuantizationType.MXFP4))
    assert not torch.equal(as_ggml, exact)
    assert torch.equal(opened(tmp_path / "ggml", a=tensor).floats("a", 4, 64), as_ggml)
    other, _ = pulsar.small_floats(randn(1, 32), 38)
    assert torch.equal(opened(tmp_path / "pulsar", a=tensor, other=other).floats("a", 4, 64), exact)


@pytest.mark.parametrize(("kind", "nbytes", "owner"), [(41, 2304, "ggml's Q1_0"), (42, 4608, "ggml's Q2_0")])
def test_the_same_ids_in_another_file_are_refused_by_name(tmp_path, kind, nbytes, owner):
    tensor = np.zeros(nbytes, np.uint8), kind, (128, 128)
    with refused(f"a has the unsupported type {kind} .{owner}"):
        opened(tmp_path, a=tensor, b=tensor)


def test_a_damaged_tensor_is_refused(tmp_path):
    data, kind, shape = ATTENTION
    with refused("the tensors a and b overlap"):
        opened(tmp_path / "short", a=(data[:-64], kind, shape), b=ATTENTION)
    with refused("the tensor a holds a scale that is not finite"):
        opened(tmp_path, a=(np.append(data[:-1], np.uint8(255)), kind, shape), b=ATTENTION).matrix("a", *shape)

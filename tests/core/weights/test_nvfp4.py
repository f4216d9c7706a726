"""NVFP4 as ModelOpt and llama.cpp write it."""

import gguf
import numpy as np
import pytest
import torch

from lanewise.core.kernels.ops import Router
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.formats import NVFP4
from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.stacks import Place
from lanewise.core.weights.synthetic import random_matrix
from tests.support.files import refused, write_gguf, write_safetensors
from tests.support.kernels import randn, relative_error, tolerance
from tests.support.nvfp4 import MODELOPT, dequantised, quantised


def tensors_of(name, codes, scales, scale):
    return {
        f"{name}.weight": torch.as_tensor(codes, dtype=torch.uint8),
        f"{name}.weight_scale": torch.as_tensor(scales, dtype=torch.uint8).view(torch.float8_e4m3fn),
        f"{name}.weight_scale_2": torch.tensor(scale),
        f"{name}.input_scale": torch.tensor(3.0),
    }


def opened(folder, *shards):
    return open_checkpoint(str(write_safetensors(folder, *shards, quantization_config=MODELOPT)))


def rows_of(ops, stored):
    return ops.embed(ops.pack(stored), torch.arange(stored.rows, dtype=torch.int32, device=ops.device)).cpu()


@pytest.mark.interpreter
def test_the_low_nibble_comes_first_and_both_scales_multiply(tmp_path, ops):
    stored = opened(tmp_path, tensors_of("a", [[0xA7] * 8], [[0x3C]], 0.25)).matrix("a.weight", 1, 16)
    assert decode(stored).tolist() == rows_of(ops, stored).tolist() == [[2.25, -0.375] * 8]


@pytest.mark.interpreter
def test_every_code_under_every_scale_is_decoded_exactly(tmp_path, ops):
    codes = torch.randint(256, (256, 256), generator=torch.Generator().manual_seed(0))
    tensors = tensors_of("a", codes, (torch.arange(256)[:, None] + torch.arange(32)) % 256, 0.0123)
    stored, expected = opened(tmp_path, tensors).matrix("a.weight", 256, 512), dequantised(tensors, "a.weight")
    np.testing.assert_array_equal(decode(stored), expected)
    np.testing.assert_array_equal(rows_of(ops, stored), expected)


@pytest.mark.interpreter
def test_stacked_projections_keep_their_own_global_scales(tmp_path, ops):
    weights = {"a.weight": randn(70, 48), "b.weight": -randn(70, 48), "c.weight": 100 * randn(6, 48, seed=1)}
    tensors = {part: values for name in weights for part, values in quantised(name, weights[name]).items()}
    checkpoint, x = opened(tmp_path, tensors), randn(3, 48, seed=2)
    matrix = ops.pack(*(checkpoint.matrix(name, *values.shape) for name, values in weights.items()))
    assert [part.rows for part in matrix.parts] == [140, 6]  # equal scales share a launch
    products = ops.matmul(ops.operand(x.to(ops.device)), matrix).split(matrix.sizes, 1)
    for name, product in zip(weights, products, strict=True):
        assert relative_error(product, x.double() @ dequantised(tensors, name).double().T) < tolerance(ops)


def test_a_matrix_may_lie_in_several_shards_and_shows_as_one_tensor(tmp_path):
    tensors = quantised("a.weight", randn(4, 32)) | {"attention.k_proj.k_scale": torch.tensor(1.0)}
    checkpoint = opened(tmp_path, *({name: values} for name, values in tensors.items()))
    assert {name: info.shape for name, info in checkpoint.tensors.items()} == {"a.weight": (4, 32)}
    assert torch.equal(checkpoint.floats("a.weight", 4, 32), dequantised(tensors, "a.weight"))


def test_both_scales_are_part_of_the_fingerprint(tmp_path):
    scales = [(0x3C, 1.0), (0x3D, 1.0), (0x3C, 2.0)]
    files = [opened(tmp_path / str(pair), tensors_of("a", [[1] * 8], [[pair[0]]], pair[1])) for pair in scales]
    assert len({checkpoint.fingerprint() for checkpoint in files}) == 3


@pytest.mark.parametrize("scale", [None, 0.375])
def test_a_gguf_may_keep_a_global_scale_beside_a_matrix(tmp_path, scale):
    blocks, kind = random_matrix(NVFP4, 4, 128, torch.Generator().manual_seed(0)).data, gguf.GGMLQuantizationType.NVFP4
    beside = {"a.scale": np.float32([scale]), "a.input_scale": np.float32([3])} if scale else {}
    path = write_gguf(tmp_path / "a.gguf", beside, lambda file: file.add_tensor("a.weight", blocks.numpy(), None, kind))
    checkpoint = open_checkpoint(str(path))
    assert list(checkpoint.tensors) == ["a.weight"]
    expected = gguf.dequantize(blocks.numpy(), kind) * (scale or 1)
    np.testing.assert_array_equal(checkpoint.floats("a.weight", 4, 128), expected)


@pytest.mark.interpreter
def test_each_expert_keeps_its_own_global_scale(tmp_path, ops):
    sizes = {"gate": (1, 30, 0.01), "up": (1, 30, 0.01), "other": (5, 1, 2)}
    weights = {f"{name}{n}.weight": size * randn(8, 48) for name in sizes for n, size in enumerate(sizes[name])}
    tensors = {part: values for name in weights for part, values in quantised(name, weights[name]).items()}
    checkpoint, x = opened(tmp_path, tensors), randn(3, 48, seed=2)
    stacks = [Place(tuple(f"{name}{n}.weight" for n in range(3)), (8, 48)).read(checkpoint) for name in sizes]
    exact = torch.stack([dequantised(tensors, name) for name in weights]).view(3, 3, 8, 48)
    assert torch.equal(decode(stacks[0].take(slice(6, 18))), exact[0].flatten(0, 1)[6:18])

    experts, slots = ops.pack_experts(3, 1, *stacks), torch.zeros(3, dtype=torch.int32, device=ops.device)
    assert [part.rows for part in experts.parts] == [16, 8]  # equal scales share a launch
    routes = ops.route(torch.eye(3, device=ops.device), Router(1), slots)
    for n, product in enumerate(ops.expert_matmul(ops.operand(x.to(ops.device)), experts, routes)):
        assert relative_error(product, exact[:, n].flatten(0, 1).double() @ x[n].double()) < tolerance(ops)


def stack_in_gguf(path, scales):
    blocks, kind = random_matrix(NVFP4, 12, 64, torch.Generator().manual_seed(0)).data, gguf.GGMLQuantizationType.NVFP4
    stack, beside = blocks.view(3, 4, -1).numpy(), {"a.scale": np.float32(scales), "a.input_scale": np.float32(scales)}
    write_gguf(path, beside, lambda file: file.add_tensor("a.weight", stack, None, kind))
    return open_checkpoint(str(path)), gguf.dequantize(stack, kind)


def test_a_gguf_may_keep_a_global_scale_for_each_expert(tmp_path):
    checkpoint, values = stack_in_gguf(tmp_path / "a.gguf", scales := [0.5, 3, 0.01])
    assert list(checkpoint.tensors) == ["a.weight"]
    np.testing.assert_array_equal(checkpoint.floats("a.weight", 3, 4, 64), values * np.float32(scales)[:, None, None])
    assert checkpoint.fingerprint() != stack_in_gguf(tmp_path / "b.gguf", [0.5, 3, 0.010000002])[0].fingerprint()
    with refused("a.scale must be a single number, or one for each expert"):
        stack_in_gguf(tmp_path / "c.gguf", [1, 2])[0].check("a.weight", 3, 4, 64)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"a.weight_scale": None}, "a.weight_scale is missing"),
        ({"a.weight_scale_2": None}, "a.weight_scale_2 is missing"),
        ({"a.weight_scale": torch.ones(4, 2)}, r"a.weight_scale must be F8_E4M3 of the shape \[4, 2\]"),
        ({"a.weight_scale": torch.ones(4, 1).to(torch.float8_e4m3fn)}, r"of the shape \[4, 2\]"),
        ({"a.weight_scale_2": torch.ones(4)}, "a.weight_scale_2 must be a single number"),
        ({"a.weight_scale_2": torch.tensor(torch.nan)}, "a.weight_scale_2 holds a scale that is not finite"),
        ({"a.weight": torch.zeros(4, 12, dtype=torch.uint8)}, "a.weight is not a matrix of whole NVFP4 blocks"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, changes, cause):
    tensors = quantised("a.weight", randn(4, 32)) | changes
    with refused(cause):
        opened(tmp_path, {name: part for name, part in tensors.items() if part is not None}).matrix("a.weight", 4, 32)


def test_modelopts_other_formats_are_refused_by_name(tmp_path):
    write_safetensors(tmp_path, {"a": randn(4)}, quantization_config=MODELOPT | {"quant_algo": "W4A8_AWQ"})
    with refused(r"quantised safetensors \(modelopt W4A8_AWQ\) are not supported"):
        open_checkpoint(str(tmp_path))

"""Files that the compressed-tensors library writes, against what it reads back from them."""

import copy
import json

import pytest
import torch

from lanewise.core.weights.formats import FP8_32, FP8_128, INT4_32, INT4_128, INT8_32, NVFP4_MODELOPT, Q4_0
from lanewise.core.weights.source import open_checkpoint
from lanewise.core.weights.unimplemented import refuse_unimplemented
from tests.support.files import refused, write_safetensors
from tests.support.kernels import randn

library = pytest.importorskip("compressed_tensors")

SHAPE = (200, 384)
FLOAT, GROUPS = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "float8_e4m3fn"}
ROWS = {"type": "int", "strategy": "channel"}


def compressed(*schemes, dtype=torch.bfloat16):
    """A module for each scheme: the config, the tensors, and the library's own decompression in float32."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = torch.nn.Sequential(*(torch.nn.Linear(*SHAPE[::-1], bias=False, dtype=dtype) for _ in schemes))
    groups = {f"group_{n}": {"targets": [str(n)], "weights": own} for n, own in enumerate(schemes)}
    for n, own in enumerate(schemes):
        if own["type"] == "float" and own["num_bits"] == 8:
            groups[f"group_{n}"]["input_activations"] = FLOAT | {"strategy": "tensor"}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups), show_progress=False)
    generator = torch.Generator().manual_seed(0)
    for n, (module, own) in enumerate(zip(model, schemes, strict=True)):
        module.weight.data.copy_(randn(*SHAPE, seed=n))
        step = 100 if own is NVFP4 else 0.02 if own["num_bits"] == 8 else 0.4
        module.weight_scale.data.uniform_(step / 2, step, generator=generator)
        if own is NVFP4:
            module.weight_global_scale.data.fill_(173.3)
        if not own.get("symmetric", True):
            module.weight_zero_point.data.random_(-8, 8, generator=generator)

    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    config = json.loads(compressor.quantization_config.model_dump_json()) | {"quantization_status": "compressed"}
    tensors, exact = {name: values.clone() for name, values in model.state_dict().items()}, copy.deepcopy(model)
    for module, own in zip(exact, schemes, strict=True):
        if own is not NVFP4:
            module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(exact)
    return config, tensors, [module.weight.detach() for module in exact]


def opened(folder, config, tensors):
    kept = {name: values for name, values in tensors.items() if values is not None}
    return open_checkpoint(str(write_safetensors(folder, kept, quantization_config=config)))


CASES = {
    "FP8, one scale": (FLOAT | {"strategy": "tensor"}, FP8_128),
    "FP8, by rows": (FLOAT | {"strategy": "channel"}, FP8_128),
    "FP8, by blocks": (FLOAT | {"strategy": "block", "block_structure": [128, 128]}, FP8_128),
    "FP8, by groups": (FLOAT | {"strategy": "group", "group_size": 64}, FP8_32),
    "4 bits": (GROUPS, INT4_128),
    "4 bits, zero points": (GROUPS | {"symmetric": False}, INT4_128),
    "4 bits, small groups": (GROUPS | {"symmetric": False, "group_size": 32}, INT4_32),
    "2 bits": (GROUPS | {"num_bits": 2}, INT4_128),
    "8 bits, by rows": (ROWS | {"num_bits": 8}, INT8_32),
    "8 bits, zero points": (GROUPS | {"num_bits": 8, "symmetric": False}, INT8_32),
}


@pytest.mark.parametrize(("scheme", "form"), CASES.values(), ids=CASES)
def test_a_matrix_has_exactly_the_values_that_the_library_reads(tmp_path, scheme, form):
    config, tensors, (exact,) = compressed(scheme)
    checkpoint = opened(tmp_path, config, tensors)
    assert {name: info.format for name, info in checkpoint.tensors.items()} == {"0.weight": form}
    assert torch.equal(checkpoint.floats("0.weight", *SHAPE), exact)


def test_symmetric_groups_with_float16_scales_are_q4_0(tmp_path):
    config, tensors, (exact,) = compressed(GROUPS, dtype=torch.float16)
    checkpoint = opened(tmp_path, config, tensors)
    assert checkpoint.info("0.weight").format == Q4_0
    assert torch.equal(checkpoint.floats("0.weight", *SHAPE), exact)


def test_nvfp4_is_divided_by_its_global_scale_and_may_lie_beside_fp8(tmp_path):
    config, tensors, (narrow, wide) = compressed(NVFP4, FLOAT | {"strategy": "channel"})
    checkpoint = opened(tmp_path, config, tensors)
    assert [checkpoint.info(f"{n}.weight").format for n in (0, 1)] == [NVFP4_MODELOPT, FP8_128]
    assert len(checkpoint.tensors) == 2
    torch.testing.assert_close(checkpoint.floats("0.weight", *SHAPE).bfloat16(), narrow, rtol=2**-7, atol=0)  # its type
    assert torch.equal(checkpoint.floats("1.weight", *SHAPE), wide)
    with refused("0.weight_global_scale holds a scale that cannot be divided by"):
        opened(tmp_path / "0", config, tensors | {"0.weight_global_scale": torch.zeros(1)}).matrix("0.weight", *SHAPE)


def test_the_stated_shape_tells_widths_apart_and_headers_alone_refuse_neither(tmp_path):
    config, tensors, exact = compressed(ROWS | {"num_bits": 4}, ROWS | {"num_bits": 8})
    blank = {name: 0 * values for name, values in tensors.items()}
    checkpoint, outline = opened(tmp_path / "whole", config, tensors), opened(tmp_path / "outline", config, blank)
    for n in (0, 1):
        assert torch.equal(checkpoint.floats(f"{n}.weight", *SHAPE), exact[n])
        assert outline.check(f"{n}.weight", *SHAPE).shape == SHAPE
        with refused(r"weight_shape holds \[0, 0\]"):
            outline.matrix(f"{n}.weight", *SHAPE)


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        ({}, {"0.weight_zero_point": None}, "0.weight_zero_point is missing"),
        ({}, {"0.weight_g_idx": torch.zeros(384, dtype=torch.int32)}, "act-order"),
        ({}, {"0.weight_shape": torch.tensor([200, 380])}, r"holds \[200, 380\]"),
        ({"group_size": 64}, {}, "does not fit exactly one of the config_groups"),
        ({"symmetric": True}, {}, "does not fit exactly one of the config_groups"),
        ({"actorder": "group"}, {}, "act-order"),
        ({"num_bits": 6}, {}, "this width of integers"),
    ],
)
def test_a_layout_that_is_not_read_is_refused_by_name(tmp_path, settings, changes, cause):
    config, tensors, _ = compressed(GROUPS | {"symmetric": False})
    config["config_groups"]["group_0"]["weights"] |= settings
    with refused(cause):
        opened(tmp_path, config, tensors | changes).matrix("0.weight", *SHAPE)


def test_rotations_pass_only_if_all_were_multiplied_into_the_weights(tmp_path):
    from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme

    def rotated(*locations):
        uses = [TransformArgs(targets=["0"], location=location) for location in locations]
        transforms = TransformConfig(config_groups={"R1": TransformScheme(type="hadamard", apply=uses, head_dim=128)})
        return opened(tmp_path, config | {"transform_config": transforms.model_dump(mode="json")}, tensors)

    config, tensors, _ = compressed(GROUPS)
    refuse_unimplemented(rotated("weight_input", "weight_output"), own_settings=True)
    for online in ("input", "output", "q_attn", "k_cache"):
        with refused("a rotation or other transform"):
            refuse_unimplemented(rotated("weight_input", online), own_settings=True)


def test_the_librarys_other_formats_are_refused_by_name(tmp_path):
    config, tensors, _ = compressed(GROUPS)
    with refused("sparse storage is not supported"):
        opened(tmp_path, config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, tensors)
    config["config_groups"]["group_0"]["format"] = "int-quantized"
    with refused(r"\(compressed-tensors int-quantized\)"):
        opened(tmp_path, config, tensors)

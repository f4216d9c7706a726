"""FP8, GPTQ, AutoRound and AWQ: each matrix shows as one tensor of exactly its values, or is refused by name."""

import json
from functools import partial

import pytest
import torch

from lanewise.core.weights.formats import FP8_32, FP8_128, INT4_32, INT4_128, INT8_32, MXFP4, Q4_0, Q8_0
from lanewise.core.weights.source import open_checkpoint
from tests.support.files import refused, write_safetensors
from tests.support.kernels import randn
from tests.support.quantisers import AWQ, BLOCK_FP8, GPTQ, MIXED, Scheme, awq, fp4, fp8, gptq

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
WIDE, RAGGED = (200, 384), (200, 160)  # both end inside a block of rows, and the second inside one of columns


def changed(scheme, write=None, **config):
    return Scheme(scheme.config | config, write or scheme.write)


def opened(folder, config, tensors):
    kept = {name: values for name, values in tensors.items() if values is not None}
    return open_checkpoint(str(write_safetensors(folder, kept, quantization_config=config)))


CASES = {
    "block FP8": (BLOCK_FP8, WIDE, FP8_128),
    "block FP8, cut short": (BLOCK_FP8, RAGGED, FP8_32),
    "block FP8, one block": (BLOCK_FP8, (64, 96), FP8_32),
    "block FP8, float32 scales": (changed(BLOCK_FP8, partial(BLOCK_FP8.write, dtype=torch.float32)), WIDE, FP8_128),
    "DeepSeek's FP8": (
        changed(BLOCK_FP8, partial(BLOCK_FP8.write, scale="scale", dtype=torch.float8_e8m0fnu)),
        WIDE,
        FP8_128,
    ),
    "DeepSeek's FP4": (changed(BLOCK_FP8, fp4), RAGGED, MXFP4),
    "FP8, one scale": (changed(BLOCK_FP8, fp8, weight_block_size=None), WIDE, FP8_128),
    "ModelOpt's FP8": (MIXED, RAGGED, FP8_32),
    "GPTQ": (GPTQ, WIDE, INT4_128),
    "GPTQ, cut short": (GPTQ, (200, 192), INT4_32),
    "GPTQ, symmetric": (changed(GPTQ, partial(gptq, symmetric=True), sym=True), WIDE, Q4_0),
    "GPTQ, bfloat16": (changed(GPTQ, partial(gptq, symmetric=True, dtype=torch.bfloat16), sym=True), WIDE, INT4_128),
    "GPTQ, version 2": (changed(GPTQ, partial(gptq, zero_offset=0), checkpoint_format="gptq_v2"), WIDE, INT4_128),
    "GPTQ, whole rows": (changed(GPTQ, partial(gptq, group=160), group_size=-1, desc_act=True), RAGGED, INT4_32),
    "GPTQ, 8 bits": (changed(GPTQ, partial(gptq, bits=8), bits=8), WIDE, INT8_32),
    "GPTQ, 2 bits": (changed(GPTQ, partial(gptq, bits=2, group=64), bits=2, group_size=64), (208, 384), INT4_32),
    "AutoRound, a module's own sizes": (
        Scheme(
            AUTO_ROUND | {"extra_config": {"a": {"bits": 8, "group_size": 32}, "b": {"bits": 16}}},
            partial(gptq, bits=8, group=32, symmetric=True),
        ),
        WIDE,
        Q8_0,
    ),
    "AutoRound, a module's own zero points": (
        Scheme(AUTO_ROUND | {"extra_config": {"a": {"sym": False}}}, gptq),
        WIDE,
        INT4_128,
    ),
    "AutoRound, as AWQ": (Scheme(AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq), WIDE, INT4_128),
    "AutoRound, an older one": (
        Scheme(AUTO_ROUND | {"backend": "auto_round:gptq:exllamav2"}, partial(gptq, symmetric=True)),
        WIDE,
        Q4_0,
    ),
    "AWQ": (AWQ, WIDE, INT4_128),
    "AWQ, small groups": (changed(AWQ, partial(awq, group=32), group_size=32), RAGGED, INT4_32),
}


@pytest.mark.parametrize(("scheme", "shape", "form"), CASES.values(), ids=CASES)
def test_a_matrix_shows_as_one_tensor_of_exactly_its_values(tmp_path, scheme, shape, form):
    tensors, exact = scheme.write("a", randn(*shape) * torch.logspace(-3, 0, shape[0])[:, None])
    checkpoint = opened(tmp_path, scheme.config, tensors | {"attention.k_scale": torch.tensor(1.0)})
    assert {name: info.format for name, info in checkpoint.tensors.items()} == {"a.weight": form}
    assert torch.equal(checkpoint.floats("a.weight", *shape), exact)


def test_a_stack_of_experts_has_blocks_for_each(tmp_path):
    written = [BLOCK_FP8.write("a", randn(*RAGGED, seed=seed)) for seed in range(3)]
    tensors = {name.replace(".weight", ""): torch.stack([own[name] for own, _ in written]) for name in written[0][0]}
    expected = torch.stack([exact for _, exact in written])
    assert torch.equal(opened(tmp_path, BLOCK_FP8.config, tensors).floats("a", 3, *RAGGED), expected)


def test_mxfp4_blocks_may_have_an_axis_of_their_own(tmp_path):
    tensors, exact = fp4("a", randn(12, 64))
    codes, scales = (part.view(torch.uint8) for part in tensors.values())
    stack = {"a_blocks": codes.view(3, 4, 2, 16), "a_scales": scales.view(3, 4, 2)}
    assert torch.equal(opened(tmp_path, {"quant_method": "mxfp4"}, stack).floats("a", 3, 4, 64), exact.view(3, 4, 64))


def test_an_older_export_of_modelopt_keeps_its_method_in_a_file_of_its_own(tmp_path):
    tensors, exact = MIXED.write("a", randn(*WIDE))
    (write_safetensors(tmp_path, tensors) / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    assert torch.equal(open_checkpoint(str(tmp_path)).floats("a.weight", *WIDE), exact)


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        (BLOCK_FP8, {"a.weight_scale_inv": None}, "a.weight_scale_inv is missing"),
        (BLOCK_FP8, {"a.weight_scale_inv": torch.ones(3, 2)}, r"\[3, 2\], which no size of block fits"),
        (BLOCK_FP8, {"a.weight_scale_inv": torch.ones(1)}, "no size of block fits"),
        (BLOCK_FP8, {"a.weight_scale_inv": torch.ones(2, 3, dtype=torch.uint8)}, "must be F32 or .*, not U8"),
        (BLOCK_FP8, {"a.weight": torch.ones(200, 380).to(torch.float8_e4m3fn)}, "a multiple of 32 wide"),
        (changed(BLOCK_FP8, partial(fp8, block=(8, 16)), weight_block_size=[8, 16]), {}, "blocks 16 wide"),
        (changed(BLOCK_FP8, fp4), {"a.scale": torch.ones(200, 6, dtype=torch.uint8)}, "a scale for each 32"),
        (GPTQ, {"a.qzeros": None}, "a.qzeros is missing"),
        (GPTQ, {"a.qzeros": torch.zeros(3, 19, dtype=torch.int32)}, "codes of 3.04 bits"),
        (GPTQ, {"a.scales": torch.ones(200, 3)}, r"a.scales must be .* \[3, 200\]"),
        (GPTQ, {"a.qweight": torch.zeros(0, 200, dtype=torch.int32)}, "a.qweight must be I32"),
        (GPTQ, {"a.weight": torch.ones(WIDE)}, "a.weight is there twice"),
        (changed(GPTQ, group_size=64), {}, "3 groups in 384 columns"),
        (changed(GPTQ, partial(gptq, group=16), group_size=16), {}, "must be multiples of 32"),
        (changed(AWQ, gptq), {}, r"a.qzeros must be I32 of the shape \[3, 200\]"),
        (changed(GPTQ, awq), {}, "a.qzeros is for codes of 32 bits"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_from_their_headers(tmp_path, scheme, changes, cause):
    checkpoint = opened(tmp_path, scheme.config, scheme.write("a", randn(*WIDE))[0] | changes)
    assert list(checkpoint.tensors) == ["a.weight"]  # so a model that never asks for it loads
    with refused(cause):
        checkpoint.check("a.weight", *WIDE)


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        (BLOCK_FP8, {"a.weight_scale_inv": torch.full((2, 3), torch.inf)}, "holds a scale that is not finite"),
        (changed(BLOCK_FP8, fp4), {"a.scale": torch.full((200, 12), 255, dtype=torch.uint8)}, "not finite"),
        (GPTQ, {"a.g_idx": torch.arange(384, dtype=torch.int32) % 3}, "a.g_idx reorders the columns"),
        (changed(GPTQ, partial(gptq, symmetric=True, zero_offset=0), sym=True), {}, "zero points off the middle"),
        (changed(GPTQ, partial(gptq, symmetric=True, zero_offset=0, dtype=torch.bfloat16), sym=True), {}, "the middle"),
    ],
)
def test_values_that_would_give_other_weights_are_refused_as_they_are_read(tmp_path, scheme, changes, cause):
    checkpoint = opened(tmp_path, scheme.config, scheme.write("a", randn(*WIDE))[0] | changes)
    with refused(cause):
        checkpoint.matrix("a.weight", *WIDE)


def test_a_part_that_the_method_does_not_have_stays_for_the_loader_to_refuse(tmp_path):
    tensors = BLOCK_FP8.write("a", randn(*WIDE))[0] | {"a.weight_zero_point": torch.ones(2, 3)}
    assert set(opened(tmp_path, BLOCK_FP8.config, tensors).tensors) == {"a.weight", "a.weight_zero_point"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantised safetensors \(bitsandbytes\)"),
        ({"bits": 4, "group_size": 64}, r"\(unnamed method\)"),
        (BLOCK_FP8.config | {"fmt": "e5m2"}, "this kind of FP8"),
        (BLOCK_FP8.config | {"weight_block_size": [0, 128]}, "must be two positive numbers"),
        (MIXED.config | {"quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, r"\(modelopt MXFP8\)"),
        (GPTQ.config | {"desc_act": True}, "act-order"),
        (GPTQ.config | {"bits": 3}, "this width of integers"),
        (GPTQ.config | {"checkpoint_format": "marlin"}, r"\(gptq marlin\)"),
        (GPTQ.config | {"dynamic": {str(n): {"group_size": 32 * n} for n in range(1, 30)}}, "29 sizes of groups"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "this type of AutoRound"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "auto-round auto_round:llm_compressor"),
        (AUTO_ROUND | {"backend": "auto_round:exllamav2"}, "auto-round auto_round:exllamav2"),
        (AWQ.config | {"version": "gemv"}, "this layout of AWQ"),
    ],
)
def test_another_method_or_layout_is_refused_from_the_config(tmp_path, config, cause):
    with refused(cause):
        opened(tmp_path, config, {"a": torch.ones(1)})

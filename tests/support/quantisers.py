"""Writes quantised safetensors by arithmetic alone. Shares no code with the readers that it tests.

A writer takes a module's name and its weights. It gives the tensors of the file, and the float32 that those stand for.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from tests.support import nvfp4
from tests.support.files import write_safetensors

Written = tuple[dict[str, Tensor], Tensor]

_UNQUANTISED = ("embed", "in_proj_a", "in_proj_b", "mlp.gate.", "router", "expert_gate")


class Scheme(NamedTuple):
    config: Mapping[str, Any]
    write: Callable[[str, Tensor], Written]


def peaks(values: Tensor, height: int, width: int) -> Tensor:
    """Of each block, where those at the edges are cut short."""
    return torch.nn.functional.max_pool2d(values.abs()[None], (height, width), ceil_mode=True)[0]


def spread(blocks: Tensor, height: int, width: int, like: Tensor) -> Tensor:
    return blocks.float()[torch.arange(like.shape[0]) // height][:, torch.arange(like.shape[1]) // width]


def fp8(module, values, block=None, scale="weight_scale_inv", dtype=torch.bfloat16) -> Written:
    """Without a block, there is one scale."""
    height, width = (min(size, own) for size, own in zip(block or values.shape, values.shape, strict=True))
    scales = peaks(values, height, width) / 440
    scales = (scales.log2().ceil().exp2() if dtype == torch.float8_e8m0fnu else scales).to(dtype)
    codes = (values / spread(scales, height, width, values)).to(torch.float8_e4m3fn)
    tensors = {f"{module}.weight": codes, f"{module}.{scale}": scales if block else scales[0, 0]}
    return tensors, codes.float() * spread(scales, height, width, values)


def fp4(module, values) -> Written:
    """As DeepSeek keeps an expert."""
    magnitudes, scales = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), (peaks(values, 1, 32) / 6).log2().ceil().exp2()
    steps = values / spread(scales, 1, 32, values)
    codes = (steps.abs()[..., None] - magnitudes).abs().argmin(2) + 8 * (steps < 0)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    tensors = {f"{module}.weight": packed, f"{module}.scale": scales.to(torch.float8_e8m0fnu)}
    return tensors, (-1) ** (codes // 8) * magnitudes[codes % 8] * spread(scales, 1, 32, values)


def modelopt(module, values) -> Written:
    """NVFP4 in the feed-forward networks, and FP8 elsewhere."""
    if ".mlp." not in module:
        tensors, exact = fp8(module, values, scale="weight_scale", dtype=torch.float32)
        return tensors | {f"{module}.input_scale": torch.tensor(0.1)}, exact
    tensors = nvfp4.quantised(f"{module}.weight", values)
    return tensors, nvfp4.dequantised(tensors, f"{module}.weight")


def gptq(module, values, bits=4, group=128, symmetric=False, zero_offset=1, dtype=torch.float16) -> Written:
    codes, scales, zeros, exact = _integers(values, bits, group, symmetric, dtype)
    tensors = {
        "qweight": _words(codes, bits).T,
        "qzeros": _words((zeros.T - zero_offset) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": torch.arange(values.shape[1], dtype=torch.int32) // group,
    }
    return {f"{module}.{name}": part.contiguous() for name, part in tensors.items()}, exact


def awq(module, values, group=128) -> Written:
    codes, scales, zeros, exact = _integers(values, 4, group, False, torch.float16)
    order = torch.arange(len(values)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": _words(codes[order].T, 4), "qzeros": _words(zeros[order].T, 4), "scales": scales.T}
    return {f"{module}.{name}": part.contiguous() for name, part in tensors.items()}, exact


def _integers(values, bits, group, symmetric, dtype):
    group = min(group, values.shape[1])
    scales = (peaks(values, 1, group) / 2 ** (bits - 1)).to(dtype)
    zeros = torch.randint(2**bits, scales.shape, generator=torch.Generator().manual_seed(0))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    step, zero = (spread(blocks, 1, group, values) for blocks in (scales, zeros))
    codes = (values / step + zero).round().clamp(0, 2**bits - 1)
    return codes.long(), scales, zeros, (codes - zero) * step


def _words(codes: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first."""
    return (codes.unflatten(1, (-1, 32 // bits)) * 2 ** torch.arange(0, 32, bits)).sum(2).to(torch.int32)


BLOCK_FP8 = Scheme({"quant_method": "fp8", "weight_block_size": [128, 128]}, partial(fp8, block=(128, 128)))
MIXED = Scheme({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, modelopt)
GPTQ = Scheme({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}, gptq)
AWQ = Scheme({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, awq)


def quantised_twins(source: Path, folder: Path, scheme: Scheme) -> tuple[Path, Path]:
    """A tiny model with its projections quantised, and the same values in float32."""
    config, packed, plain = json.loads((source / "config.json").read_text()), {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        tensors, plain[name] = {name: values}, values
        is_projection = values.ndim == 2 and name.endswith(".weight") and not any(own in name for own in _UNQUANTISED)
        if is_projection and values.shape[0] % 8 == 0 == values.shape[1] % 32:
            tensors, plain[name] = scheme.write(name.removesuffix(".weight"), values.float())
        packed |= tensors
    quantised = write_safetensors(folder / "quantised", packed, **config | {"quantization_config": scheme.config})
    return quantised, write_safetensors(folder / "plain", plain, **config)

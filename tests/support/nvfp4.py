"""Writes and reads ModelOpt's NVFP4 tensors by arithmetic alone. Shares no code with the readers that it tests."""

from collections.abc import Mapping

import torch
from torch import Tensor

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantised(name: str, values: Tensor) -> dict[str, Tensor]:
    """The tensors that stand for a matrix."""
    groups, scale = values.float().unflatten(1, (-1, 16)), values.float().abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * scale)).to(torch.float8_e4m3fn)
    steps = (groups / (scale * scales.float()[..., None])).flatten(1)
    codes = (steps.abs()[..., None] - _MAGNITUDES).abs().argmin(2) + 8 * (steps < 0)
    return {
        name: (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8),
        f"{name}_scale": scales,
        f"{name}_scale_2": scale,
        name.replace(".weight", ".input_scale"): torch.tensor(0.02),
    }


def dequantised(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    packed, scales = tensors[name].long(), tensors[f"{name}_scale"].view(torch.uint8).long()
    codes = torch.stack([packed % 16, packed // 16], 2).flatten(1)
    exponents, mantissas = scales // 8 % 16, scales % 8
    sizes = torch.where(exponents > 0, 2.0 ** (exponents - 7) * (1 + mantissas / 8), mantissas * 2.0**-9)
    sizes = (-1) ** (scales // 128) * sizes.masked_fill(scales % 128 == 127, torch.nan)
    return (-1) ** (codes // 8) * _MAGNITUDES[codes % 8] * sizes.repeat_interleave(16, 1) * tensors[f"{name}_scale_2"]

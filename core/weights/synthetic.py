"""Random weights at a real model's shapes and types, made on the device as they are asked for."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lanewise.core.weights import formats, random_scales
from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo
from lanewise.core.weights.formats import FLOAT_TYPES, I32, MXFP4, NVFP4_FORMATS, Q4_K, Q6_K, Format, Stored

# Where a block keeps its float16 scales, and the values that give random codes a mean of 0 and a deviation of 1.
_UNIT_SCALES = {
    formats.Q8_0: (0, [1 / 74]),
    formats.Q4_0: (0, [1 / 4.64]),
    formats.Q4_1: (0, [1 / 4.61, -7.5 / 4.61]),
    formats.Q5_0: (0, [1 / 9.25]),
    formats.Q5_1: (0, [1 / 9.23, -15.5 / 9.23]),
    formats.Q2_K: (80, [1 / 13.9, 1.5 / 13.9]),
    formats.Q3_K: (108, [1 / 43.3]),
    formats.Q4_K: (0, [1 / 250, 7.5 / 250]),
    formats.Q5_K: (0, [1 / 527, 15.5 / 527]),
    formats.Q6_K: (208, [1 / 1400]),
    formats.IQ4_NL: (0, [1 / 67.6]),
    formats.IQ4_XS: (0, [1 / 1250]),
    formats.IQ1_S: (0, [1 / 7.3]),
    formats.IQ2_XXS: (0, [1 / 53.4]),
    formats.IQ2_XS: (0, [1 / 55.9]),
    formats.IQ2_S: (0, [1 / 56.4]),
    formats.IQ3_XXS: (0, [1 / 143]),
    formats.IQ3_S: (0, [1 / 141]),
}
_OFF_CENTRE = (formats.Q4_0, formats.Q5_0, formats.IQ4_NL)  # their codes' mean, which scales of either sign cancel
_MXFP4_DEVIATION = 5.85  # of its levels
_NVFP4_DEVIATION = 2.93 * 145.5  # of its codes, times that of scales from 64 to 240
_ROCMFP_DEVIATIONS = {  # of their levels, times that of scales from 1/2 to 15/8
    formats.ROCMFP2: 0.984 * 1.137,
    formats.ROCMFP3: 2.29 * 1.137,
    formats.ROCMFP4: 5.36 * 1.137,
    formats.ROCMFP4_FAST: 5.36 * 1.137,
    formats.ROCMFP6: 18.04 * 1.137,
    formats.ROCMFP8: 73.9 * 1.137,
}
_CENTRED = [byte for byte in range(256) if sum(byte >> at & 3 for at in (0, 2, 4, 6)) == 4]  # four ROCmFP2 codes


@dataclass(frozen=True)
class Blueprint:
    """The header of a GGUF that does not exist."""

    architecture: str
    settings: Mapping[str, Any]  # without the architecture's prefix
    tensors: Mapping[str, TensorInfo]
    constants: Mapping[str, float] = field(default_factory=dict)  # float tensors that hold one value throughout
    deviations: Mapping[str, float] = field(default_factory=dict)  # of the matrices that depart from the usual one
    id_counts: Mapping[str, int] = field(default_factory=dict)  # I32 tensors, which hold random ids below these


def synthesize(name: str, blueprint: Blueprint, device: torch.device) -> Checkpoint:
    """A tensor's values follow from its name and the kind of device."""
    architecture = blueprint.architecture
    metadata = {f"{architecture}.{key}": value for key, value in blueprint.settings.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.ggml.model": "none"}
    return _Synthetic(name, "gguf", architecture, metadata, blueprint.tensors, None, blueprint, device)


def random_matrix(
    form: Format, rows: int, columns: int, generator: torch.Generator, deviation: float | None = None
) -> Stored:
    """On the generator's device. The usual deviation is columns ** -0.5."""
    deviation, device = deviation or columns**-0.5, generator.device
    if form in FLOAT_TYPES:
        values = torch.empty(rows, columns, dtype=FLOAT_TYPES[form], device=device)
        return Stored(form, values.normal_(0, deviation, generator=generator).view(torch.uint8))

    blocks = torch.empty(rows * columns // form.block, form.block_bytes, dtype=torch.uint8, device=device)
    blocks.random_(generator=generator)
    if form in NVFP4_FORMATS:
        blocks[:, : form.block // 16].random_(0x68, 0x78, generator=generator)
    elif form in _ROCMFP_DEVIATIONS:
        blocks[:, form.block_bytes // 4 * 4 :].random_(0x38, 0x48, generator=generator)
        if form == formats.ROCMFP2:
            blocks[:, :8] = blocks.new_tensor(_CENTRED)[blocks[:, :8].int() % len(_CENTRED)]
    elif form in random_scales.DEVIATIONS:
        random_scales.set_scales(form, blocks, deviation, generator)
    elif form == MXFP4:
        blocks[:, 0] = 128 + _exponents(deviation / _MXFP4_DEVIATION, len(blocks), generator)
    else:
        offset, unit = _UNIT_SCALES[form]
        scales = blocks[:, offset : offset + 2 * len(unit)].view(torch.float16)
        scales[:] = torch.tensor(unit, device=device) * deviation
        if form in _OFF_CENTRE:
            scales[::2] *= -1
    return Stored(form, blocks.view(rows, -1), _global_scale(form, deviation))


def _global_scale(form: Format, deviation: float) -> float:
    unscaled = _NVFP4_DEVIATION if form in NVFP4_FORMATS else _ROCMFP_DEVIATIONS.get(form)
    return float(torch.tensor(deviation / unscaled)) if unscaled else 1.0  # a float32


def _exponents(scale: float, count: int, generator: torch.Generator) -> Tensor:
    """Of the powers of two on either side of a scale, mixed so that their mean square is the scale's."""
    fraction, above = math.frexp(scale)
    share_above = (4 * fraction**2 - 1) / 3
    return above - 1 + (torch.rand(count, generator=generator, device=generator.device) < share_above)


def q4_k_m_format(layer: int, layers: int) -> Format:
    """The format that a Q4_K_M file gives to this layer's more sensitive matrices."""
    eighth = layers // 8
    is_outer = not eighth <= layer < 7 * layers // 8
    return Q6_K if is_outer or (layer - eighth) % 3 == 2 else Q4_K


@dataclass(frozen=True, eq=False, repr=False)
class _Synthetic(Checkpoint):
    blueprint: Blueprint
    device: torch.device

    def _scale(self, name: str) -> float:
        info = self.tensors[name]
        return _global_scale(info.format, self.blueprint.deviations.get(name) or info.columns**-0.5)

    def _read(self, name: str) -> Tensor:
        info, constants = self.tensors[name], self.blueprint.constants
        if name in constants:
            values = torch.full(info.shape, constants[name], dtype=FLOAT_TYPES[info.format], device=self.device)
            return values.view(torch.uint8)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        if info.format == I32:
            ids = torch.empty(info.shape, dtype=torch.int32, device=self.device)
            return ids.random_(self.blueprint.id_counts[name], generator=generator).view(torch.uint8)
        return random_matrix(info.format, info.rows, info.columns, generator, self.blueprint.deviations.get(name)).data

"""Random weights for a case, and what a back end may make of each."""

from dataclasses import dataclass, replace
from importlib import import_module

import torch
from torch import Tensor

from lanewise.core.contract.bounds import HALF, HALF_FLOOR, STEP
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Values
from lanewise.core.kernels.ops import Matrix
from lanewise.core.weights.blocks import decode, unpack
from lanewise.core.weights.formats import FLOAT_TYPES, FORMATS, FP8_32, NVFP4, Format, Stored
from lanewise.core.weights.synthetic import random_matrix

HOST_ROWS = 208  # of a matrix on the CPU, where their count orders no sum
_SAMPLE, _EXPERT_SAMPLE = 256, 40  # rows of a matrix, and of each expert, that the reference reads
_OWN_SCALES = (NVFP4, FP8_32)  # each of their experts gets a global scale; their twins' share one

Stack = tuple[int, int]  # how many experts there are, and how many a row uses


@dataclass(frozen=True, eq=False)
class Weights:
    packed: Matrix
    picked: Tensor  # the rows that the reference reads: the last, and others spread evenly
    values: Tensor  # float64 [picked, columns], of one expert after another
    errors: Tensor
    row_parts: int = 0  # of 16-bit integers, if a row is rounded to those


def formats_on(rig: Rig) -> list[Format]:
    module = "cpu.decoders" if rig.kind == "cpu" else "gpu.formats"
    return [form for form in FORMATS if form in import_module(f"lanewise.core.kernels.{module}").DECODERS]


def random_weights(values: Values, form: Format, rows: int, columns: int, experts: Stack | None = None) -> Weights:
    count = experts[0] if experts else 1
    if values.rig.device is None:  # a compiler needs only the shape
        some = weights_of(values.rig, _random_stack(values, form, count, 1, columns), experts)
        return replace(
            some, packed=replace(some.packed, parts=(replace(some.packed.parts[0], rows=rows),), sizes=(rows,))
        )
    stored = _random_stack(values, form, count, rows, columns)
    if form in FLOAT_TYPES:
        values.plant(stored.data.view(FLOAT_TYPES[form]))
    return weights_of(values.rig, stored, experts)


def _random_stack(values: Values, form: Format, count: int, rows: int, columns: int) -> Stored:
    stored = random_matrix(form, count * rows, columns, values.generator)
    if count > 1 and form in _OWN_SCALES:
        return replace(stored, scale=stored.scale * torch.linspace(1, 0.3, count))
    return stored


def weights_of(rig: Rig, stored: Stored, experts: Stack | None = None) -> Weights:
    rows, device = stored.rows // (experts[0] if experts else 1), stored.data.device
    size = min(rows, _EXPERT_SAMPLE if experts else _SAMPLE)
    picked = torch.linspace(0, rows - 1, size, dtype=torch.float64).round().long().to(device)
    sample = stored.take((torch.arange(0, stored.rows, rows, device=device)[:, None] + picked).flatten())
    values, packed = (
        decode(sample).double(),
        rig.ops.pack_experts(*experts, stored) if experts else rig.ops.pack(stored),
    )
    floor = HALF_FLOOR * packed.parts[0].scale * (max(stored.scales) if len(stored.scales) > 1 else 1)
    if stored.format in FLOAT_TYPES:
        errors = HALF * values.abs() + floor if rig.halves else 0 * values
    else:
        errors = _decoding_errors(rig, sample, values, floor)
    return Weights(packed, picked, values, errors, _row_parts(rig, stored.format, rows * stored.columns))


def _row_parts(rig: Rig, form: Format, weights: int) -> int:
    if rig.kind != "cpu":
        return 0
    from lanewise.core.kernels.cpu.decoders import LINEAR_DECODERS
    from lanewise.core.kernels.cpu.products.rounding import part_count

    return part_count(weights) if form in LINEAR_DECODERS else 0


def _decoding_errors(rig: Rig, stored: Stored, values: Tensor, floor: float) -> Tensor:
    """A weight is code * scale - minimum. The scale, the product, the minimum and the difference may each round."""
    parts = unpack(stored)
    group = stored.columns // parts.scales.shape[1]
    minimums = 0 * values if parts.minimums is None else parts.minimums.double().abs().repeat_interleave(group, 1)
    products = values.abs() + minimums
    terms = 2 * products + minimums + values.abs()
    if not rig.halves:
        return STEP * terms
    codes = (products / parts.scales.double().abs().repeat_interleave(group, 1)).nan_to_num(0, 0)
    return HALF * terms + floor * (codes + 3)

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
from lanewise.core.weights.formats import FLOAT_TYPES, FORMATS, Format, Stored
from lanewise.core.weights.synthetic import random_matrix

HOST_ROWS = 208  # of a matrix on the CPU, where their count orders no sum
_SAMPLE = 256  # rows of a matrix that the reference reads


@dataclass(frozen=True, eq=False)
class Weights:
    packed: Matrix
    picked: Tensor  # the rows that the reference reads: the last, and others spread evenly
    values: Tensor  # float64 [picked, columns]
    errors: Tensor


def formats_on(rig: Rig) -> list[Format]:
    module = "cpu.decoders" if rig.kind == "cpu" else "gpu.formats"
    return [form for form in FORMATS if form in import_module(f"lanewise.core.kernels.{module}").DECODERS]


def random_weights(values: Values, form: Format, rows: int, columns: int) -> Weights:
    if values.rig.device is None:  # a compiler needs only the shape
        some = weights_of(values.rig, random_matrix(form, 1, columns, values.generator))
        return replace(some, packed=Matrix((replace(some.packed.parts[0], rows=rows),), (rows,)))
    stored = random_matrix(form, rows, columns, values.generator)
    if form in FLOAT_TYPES:
        values.plant(stored.data.view(FLOAT_TYPES[form]))
    return weights_of(values.rig, stored)


def weights_of(rig: Rig, stored: Stored) -> Weights:
    picked = torch.linspace(0, stored.rows - 1, min(stored.rows, _SAMPLE), dtype=torch.float64).round().long()
    sample = stored.take(picked := picked.to(stored.data.device))
    values, packed = decode(sample).double(), rig.ops.pack(stored)
    floor = HALF_FLOOR * packed.parts[0].scale
    if stored.format in FLOAT_TYPES:
        errors = HALF * values.abs() + floor if rig.kind == "gpu" else 0 * values
    else:
        errors = _decoding_errors(rig, sample, values, floor)
    return Weights(packed, picked, values, errors)


def _decoding_errors(rig: Rig, stored: Stored, values: Tensor, floor: float) -> Tensor:
    """A weight is code * scale - minimum. The scale, the product, the minimum and the difference may each round."""
    parts = unpack(stored)
    group = stored.columns // parts.scales.shape[1]
    minimums = 0 * values if parts.minimums is None else parts.minimums.double().abs().repeat_interleave(group, 1)
    products = values.abs() + minimums
    terms = 2 * products + minimums + values.abs()
    if rig.kind == "cpu":
        return STEP * terms
    codes = (products / parts.scales.double().abs().repeat_interleave(group, 1)).nan_to_num(0, 0)
    return HALF * terms + floor * (codes + 3)

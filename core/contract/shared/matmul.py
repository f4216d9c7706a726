"""Products with packed weights, in every format."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Case, Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.weights import HOST_ROWS, Weights, formats_on, random_weights, weights_of
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.ops import Ops
from lanewise.core.weights.formats import F16, F32, FLOAT_TYPES, FORMATS, Q4_K, Q8_0, Format, Stored

_MOST_RESULTS = 1 << 27  # in one product; a head never meets a whole prompt chunk


@dataclass(frozen=True, repr=False)
class Matmul(Rowwise):
    format: Format
    outputs: int
    columns: int

    def __repr__(self) -> str:
        return f"Matmul({self.format.name}, {self.outputs}, {self.columns})"

    @property
    def variants(self) -> Hashable:
        return self.format

    def fitted(self, rig: Rig) -> Sequence[Case]:
        if rig.device is None:  # any file may come in any format
            return [replace(self, format=form) for form in formats_on(rig) if self.columns % form.block == 0]
        outputs = min(self.outputs, HOST_ROWS) if rig.slow else self.outputs
        return [replace(self, outputs=outputs)] if self.format in formats_on(rig) else []

    def has(self, gate: Gate) -> bool:
        return gate is not Gate.SUMS or self.format in (Q8_0, *FLOAT_TYPES)  # the formats that hold any small integer

    def ways(self, rig: Rig) -> Sequence[int]:
        if rig.interpreted and self == _RICHEST:
            return 261, 65, 17, 3
        counts = [count for count in rig.row_counts if count * self.outputs <= _MOST_RESULTS]
        return list(dict.fromkeys([max(counts), *counts]))

    def make(self, values: Values) -> Inputs:
        if values.exact:
            x, residual = values.integers(0, 32, values.count, self.columns), torch.zeros(values.count, self.outputs)
            stored = integer_matrix(self.format, values.integers(0, 16, self.outputs, self.columns))
            return Inputs((x, residual.to(values.device)), weights_of(values.rig, stored), exact=True)
        x, residual = values.outliers(self.columns), values.rows(self.outputs)
        if not values.spoilt:
            x[1::4] *= x[1::4] == x[1::4].amax(1, keepdim=True)  # one term alone, so that no sum hides a weight
            for row, size in ((2, 1e-20), (6, 1e20)):
                x[row::8] *= size
                residual[row::8] *= size
        return Inputs((x, residual), random_weights(values, self.format, self.outputs, self.columns))

    def launch(self, ops: Ops, weights: Weights, x: Tensor, residual: Tensor) -> Tensor:
        return ops.matmul(ops.operand(x), weights.packed, residual)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        weights: Weights = inputs.shared
        x, residual = inputs.rows[0].double(), inputs.rows[1][:, weights.picked].double()
        product, errors = expected_product(rig, x, weights.values, weights.errors, residual, inputs)
        return Expected(product, errors, loose=not inputs.exact, columns=weights.picked)


def expected_product(
    rig: Rig, x: Tensor, weights: Tensor, weight_errors: Tensor, residual: Tensor, inputs: Inputs
) -> tuple[Tensor, Tensor]:
    """x @ weights.T + residual, and its bounds."""
    product = x @ weights.T + residual
    if inputs.exact:
        return product, torch.zeros_like(product)
    reach, sizes = x.abs() + bounds.operand(rig, x).errors, weights.abs()
    if parts := inputs.shared.row_parts:
        reach += bounds.as_integers(x, parts)
    largest = reach @ (sizes + weight_errors).T
    terms = (x != 0).sum(1, keepdim=True).double()
    return product, largest - x.abs() @ sizes.T + bounds.steps(terms + 3) * (largest + residual.abs())


def integer_matrix(form: Format, integers: Tensor) -> Stored:
    if form in FLOAT_TYPES:
        return Stored(form, integers.to(FLOAT_TYPES[form]).view(torch.uint8))
    codes = integers.to(torch.uint8).view(len(integers), -1, form.block)
    scales = integers.new_ones(*codes.shape[:2], 1, dtype=torch.float16).view(torch.uint8)
    return Stored(form, torch.cat([scales, codes], 2).flatten(1))


def _edge(form: Format) -> Matmul:
    """Three segments, the last of them short, and where the format allows it a short last step."""
    return Matmul(form, 80, 1184 if form.block <= 32 else 1280)


@dataclass(frozen=True, repr=False)
class FloatMatmul(Matmul):
    """The CPU multiplies most formats as integers. This case reaches the controls of its other kernel."""


CPU_PRODUCTS = "lanewise.core.kernels.cpu.products"
_RICHEST = _edge(Q8_0)
_GROUPS = "range(x.shape[1] // group_size)"
_STEPS = "range(2 * x.pairs.shape[1] // (together * group_size))"


def _eight_bits(value: str) -> str:
    """By Veltkamp's split."""
    return f"({value} * 65537.0 - ({value} * 65537.0 - {value}))"


MATMUL = Operation(
    "matmul",
    edges=[_RICHEST, *map(_edge, FORMATS), Matmul(Q4_K, 208, 256), Matmul(F32, 67, 37)],
    dots=True,
    cpu=[
        kernel(
            f"{CPU_PRODUCTS}.integers",
            "product",
            Control(Gate.SUMS, "keeps 8 bits of each sum", "to_float(total)", _eight_bits("to_float(total)")),
            Control(
                Gate.ROWS,
                "sums few rows backwards",
                _STEPS,
                "range(2 * x.pairs.shape[1] // (together * group_size) - 1, -1, -1)",
            ),
        ),
        kernel(
            f"{CPU_PRODUCTS}.rounding", "round_rows", Control(Gate.BOUND, "keeps 9 bits", "_BITS = 14", "_BITS = 7")
        ),
    ],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.matmul",
            "_matmul",
            Control(Gate.BOUND, "leaves out the residual", "int(residual is not None)", "0", launcher="matmul"),
            Control(Gate.SUMS, "sums in float16", "0.0), total)", "0.0), total.to(tl.float16).to(tl.float32))"),
            Control(
                Gate.ROWS,
                "has longer segments in a narrow round",
                "segment_columns(weights, columns)",
                "segment_columns(weights, columns) << (rows <= 16)",
                launcher="matmul",
            ),
            Control(Gate.LIMITS, "has too many stages", "stages=tile.stages", "stages=24", launcher="matmul"),
            Control(
                Gate.LIMITS,
                "does not wait for its dots",
                '"wgmma.wait_group.sync.aligned 0;"',
                '"mov.u32 $0, 0;"',
                chip="sm_90",
            ),
        )
    ],
)

FLOAT_MATMUL = Operation(
    "float_matmul",
    edges=[FloatMatmul(F16, 80, 1184)],
    cpu=[
        kernel(
            f"{CPU_PRODUCTS}.floats",
            "product",
            Control(
                Gate.SUMS,
                "keeps 8 bits of each sum",
                "load(sums[row], 0, lanes)))",
                f"{_eight_bits('load(sums[row], 0, lanes)')}))",
            ),
            Control(
                Gate.ROWS,
                "sums a lone row backwards",
                _GROUPS,
                f"{_GROUPS} if height > 1 else range(x.shape[1] // group_size - 1, -1, -1)",
            ),
        )
    ],
)

"""Products large enough for Hopper's streamed matmul. Gate 5 compares it with Triton's, which takes the widest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Case, Inputs, values_of
from lanewise.core.contract.registry import Control, Kernel, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.matmul import Matmul
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.shared.weights import Weights, random_weights
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.weights import formats
from lanewise.core.weights.formats import BF16, F32, GRID_FORMATS, NVFP4_FORMATS, Q4_K, Q5_K, Q6_K, Q8_0, Format

_CHIP = "sm_90"
_FORMATS = (
    *(Q8_0, formats.Q2_K, formats.Q3_K, Q4_K, Q5_K, Q6_K, formats.IQ4_NL, formats.IQ4_XS, formats.MXFP4),
    *(*GRID_FORMATS, *NVFP4_FORMATS, BF16),
)


@dataclass(frozen=True, repr=False)
class Streamed(Matmul):
    above: tuple[tuple[Format, int], ...] = ()  # other parts, which come first in the matrix, and their rows

    def __repr__(self) -> str:
        parts = ", ".join(f"{rows} of {form.name}" for form, rows in (*self.above, (self.format, self.outputs)))
        return f"{type(self).__name__}({parts}, by {self.columns})"

    @property
    def variants(self) -> Hashable:
        return self

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [self] if rig.chip == _CHIP else []

    def has(self, gate: Gate) -> bool:
        return super().has(gate) and not (self.above and gate is Gate.SUMS)

    def make(self, values: Values) -> Inputs:
        inputs = super().make(values)
        (x, residual), weights = inputs.rows, inputs.shared
        for form, rows in reversed(self.above):
            weights = _stacked(random_weights(values, form, rows, self.columns), weights)
            residual = torch.cat([values.normal(values.count, rows), residual], 1)
        return replace(inputs, rows=(x, residual), shared=weights)


@dataclass(frozen=True, repr=False)
class StreamedAndNormed(Streamed):
    """The product, and beside it its norm. The reference starts from the product that a plain matmul gives."""

    def has(self, gate: Gate) -> bool:
        return gate is not Gate.SUMS

    def make(self, values: Values) -> Inputs:
        x, residual = values.outliers(self.columns), values.rows(self.outputs)
        weights = random_weights(values, self.format, self.outputs, self.columns)
        return Inputs((x, residual), (weights.packed, values.normal(self.outputs)))

    def launch(self, ops: Ops, shared: tuple[Matrix, Tensor], x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        from lanewise.core.kernels.gpu import GpuOps

        def work() -> Tensor:
            product = ops.matmul(ops.operand(x), shared[0], residual)
            return torch.cat([product, values_of(ops.norm(product, shared[1], EPS))[:, : self.outputs]], 1)

        assert isinstance(ops, GpuOps)
        with ops.foreseeing(work):
            return work()

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        (x, residual), (weights, norm) = inputs.rows, inputs.shared
        rig.settle()
        product = rig.ops.matmul(rig.ops.operand(x), weights, residual).double()
        normed = bounds.operand(rig, reference.norm(product, norm, EPS), bounds.norm_steps(self.outputs))
        values, errors = normed.values[:, : self.outputs], normed.errors[:, : self.outputs]
        return Expected(torch.cat([product, values], 1), torch.cat([torch.zeros_like(product), errors], 1), loose=True)


def _stacked(above: Weights, below: Weights) -> Weights:
    packed = Matrix(above.packed.parts + below.packed.parts, above.packed.sizes + below.packed.sizes)
    picked = torch.cat([above.picked, above.packed.rows + below.picked])
    return Weights(packed, picked, torch.cat([above.values, below.values]), torch.cat([above.errors, below.errors]))


def _edge(form: Format) -> Streamed:
    """Eight segments of an odd length, the last of them short, and a short last strip."""
    return Streamed(form, 392, 8352 if form.block <= 32 else 8448)


def _fault(gate: Gate, fault: str, old: str, new: str, launcher: str | None = None) -> Control:
    return Control(gate, fault, old, new, launcher, _CHIP)


_MATMUL, _SEGMENTS = "lanewise.core.kernels.gpu.hopper.matmul", "lanewise.core.kernels.gpu.hopper.segments"
_STORE = "= sums[i];"

STREAMED_MATMUL = Operation(
    "streamed_matmul",
    edges=[
        *map(_edge, _FORMATS),
        Streamed(Q8_0, 10_251, 352),
        Streamed(Q4_K, 6_240, 512, above=((Q6_K, 10_240),)),
        Streamed(F32, 23, 2304, above=((Q5_K, 1000), (Q8_0, 72), (Q4_K, 520))),
        Streamed(formats.IQ2_XXS, 1000, 2304, above=((formats.IQ3_S, 520), (Q4_K, 72))),
    ],
    gpu=[
        Kernel(
            _MATMUL,
            "stream_matmul",
            (
                _fault(Gate.MEMORY, "leaves out the last row", "row(i) < job.rows &&", "row(i) < job.rows - 1 &&"),
                _fault(Gate.BOUND, "swaps two scales", "[dot / 4], dot / 2 % 2)", "[dot / 4], 1 - dot / 2 % 2)"),
                _fault(
                    Gate.SUMS, "keeps 8 bits of each sum", _STORE, "= __int_as_float(__float_as_int(sums[i]) & -65536);"
                ),
                _fault(Gate.ROWS, "takes two dots in another order", "dot = 0; dot < 2; dot++", "dot = 2; dot--;"),
                _fault(
                    Gate.LIMITS, "has too long a ring", "shares.shared_bytes,", "8 * shares.shared_bytes,", "matmul"
                ),
            ),
            cuda=True,
        ),
        kernel(_SEGMENTS, "_add", _fault(Gate.BOUND, "leaves out a segment", "range(SEGMENTS)", "range(1, SEGMENTS)")),
    ],
)

NORMED_MATMUL = Operation(
    "normed_matmul",
    edges=[
        StreamedAndNormed(Q8_0, 1120, 2944),
        StreamedAndNormed(Q4_K, 5120, 6144),
        StreamedAndNormed(Q8_0, 1000, 3200),
    ],
    gpu=[
        kernel(
            _SEGMENTS, "_add_and_norm", _fault(Gate.BOUND, "leaves out the residual", "chunk += added[index]", "pass")
        )
    ],
)

"""The GPU's operations on a rank's columns of a row, before and after the ranks exchange them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.exchange import Pieces
from lanewise.core.kernels.ops import Operand


@dataclass(frozen=True)
class Unrounded(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        return Inputs((values.outliers(self.width),))

    def launch(self, ops: Any, shared: None, x: Tensor) -> Operand:
        from lanewise.core.kernels.gpu import rows

        return rows.make_unrounded(ops.chip, rows.plain, x)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        return bounds.exact(inputs.rows[0])


@dataclass(frozen=True)
class Gathered(Rowwise):
    widths: tuple[int, ...]  # of each rank in a run
    runs: int
    result: Literal["rows", "operand", "normed"]

    def make(self, values: Values) -> Inputs:
        width = self.runs * sum(self.widths)
        return Inputs((values.outliers(width),), values.normal(width))

    def launch(self, ops: Any, weight: Tensor, x: Tensor) -> Tensor | Operand:
        from lanewise.core.kernels.gpu import gathers

        data = ops.empty(len(self.widths), len(x) * self.runs * max(self.widths)).fill_(torch.nan)
        pieces = Pieces(data, len(x), self.runs, self.widths)
        for piece, own in zip(pieces.each(), x.reshape(len(x), self.runs, -1).split(self.widths, 2), strict=True):
            piece.copy_(own)
        if self.result == "operand":
            return gathers.operand(ops.chip, pieces)
        whole, normed = gathers.in_order(ops.chip, pieces, (weight, EPS) if self.result == "normed" else None)
        return normed or whole

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        (x,) = inputs.rows
        if self.result == "normed":
            return bounds.operand(rig, reference.norm(x, inputs.shared, EPS), bounds.norm_steps(x.shape[1]))
        return bounds.exact(x) if self.result == "rows" else bounds.operand(rig, x.double())


UNROUNDED = Operation(
    "unrounded",
    edges=[Unrounded(1120), Unrounded(37)],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.rows",
            "plain",
            Control(Gate.MEMORY, "writes past its row", "index], column < WIDTH)", "index], column <= WIDTH)"),
        )
    ],
)

GATHERED = Operation(
    "gathered",
    edges=[Gathered((128, 0, 256), 3, "operand"), Gathered((544, 576), 1, "normed"), Gathered((16, 32, 32), 1, "rows")],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.gathers",
            "_in_order",
            Control(Gate.BOUND, "reads each piece from its start", "+ within - EDGES[rank])", "+ within % 16)"),
        )
    ],
)

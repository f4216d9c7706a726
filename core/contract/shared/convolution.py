"""The short convolution that some block drafters run along a block."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Ops


@dataclass(frozen=True)
class Convolve(Rowwise):
    """A row of this case is a whole window."""

    width: int
    lags: int
    group: int
    block: int

    sums = True

    def ways(self, rig: Rig) -> Sequence[int]:
        return 10, 1, 3

    def make(self, values: Values) -> Inputs:
        shapes = [(self.block, self.width), (self.block, self.lags, self.width // self.group), (self.block, self.width)]
        if values.exact:
            rows = tuple(values.integers(0, 512, values.count, *shape) for shape in shapes)
            return Inputs(rows, values.integers(0, 512, self.lags, self.width), exact=True)
        return Inputs(tuple(values.rows(*shape) for shape in shapes), values.normal(self.lags, self.width))

    def launch(self, ops: Ops, taps: Tensor, *windows: Tensor) -> Tensor:
        x, changes, residual = (tensor.flatten(0, 1) for tensor in windows)
        depths = torch.arange(len(x), dtype=torch.int32, device=ops.device) % self.block
        return ops.convolve(ops.operand(x), taps, changes, depths, residual).view(len(windows[0]), -1)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        (x, changes, residual), taps = inputs.rows, inputs.shared
        result = (reference.convolve(x, taps, changes) + residual).flatten(1)
        if inputs.exact:
            return bounds.exact(result)
        rounding = bounds.operand(rig, x.double().flatten(0, 1)).errors.view(x.shape)
        share = bounds.steps(self.lags + 3.0)
        errors = reference.convolve(rounding + share * (x.abs() + rounding), taps.abs(), changes.abs())
        return Expected(result, (errors + share * residual.abs()).flatten(1), loose=True)


CONVOLVE = Operation(
    "convolve",
    edges=[Convolve(600, lags=3, group=8, block=4), Convolve(37, lags=4, group=1, block=2)],
    cpu=[
        kernel(
            "lanewise.core.kernels.cpu.rowwise",
            "convolve",
            Control(Gate.BOUND, "forgets a window's first row", "depths[row] + 1", "max(depths[row], 1)"),
        )
    ],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.convolution",
            "_convolve",
            Control(Gate.ROWS, "reaches into the window before", "depth >= lag", "row >= lag"),
        )
    ],
)

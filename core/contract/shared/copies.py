"""The operations that move values and compute nothing."""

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
from lanewise.core.kernels.ops import Ops

_CPU, _GPU = "lanewise.core.kernels.cpu.rowwise", "lanewise.core.kernels.gpu.copies"
_LAYERS = 2


@dataclass(frozen=True)
class Take(Rowwise):
    width: int

    def make(self, values: Values) -> Inputs:
        backwards = torch.arange(values.count, dtype=torch.int32, device=values.device).flip(0)
        return Inputs((backwards,), values.rows(self.width))

    def launch(self, ops: Ops, x: Tensor, rows: Tensor) -> Tensor:
        return ops.take(x, rows)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        return bounds.exact(inputs.shared[inputs.rows[0]])


@dataclass(frozen=True)
class Move(Rowwise):
    """A row is three entries in each layer. The first is copied to the last, and the one between must stay."""

    width: int
    cached: bool  # in the cache type, or else in float32

    def ways(self, rig: Rig) -> Sequence[int]:
        return (5, 2) if rig.interpreted else (300, 1, 17)

    def make(self, values: Values) -> Inputs:
        entries = torch.stack(
            [values.rows(_LAYERS, self.width), *values.normal(2, values.count, _LAYERS, self.width)], 2
        )
        return Inputs((entries.to(values.rig.ops.cache_type if self.cached else torch.float32),))

    def launch(self, ops: Ops, shared: None, entries: Tensor) -> Tensor:
        data = ops.empty(_LAYERS, len(entries), 3, self.width, dtype=entries.dtype).copy_(entries.transpose(0, 1))
        pairs = [entry for row in range(len(entries)) for entry in (3 * row, 3 * row + 2)]
        unused = [0, 1]
        ops.move(data.flatten(1, 2), torch.tensor([len(entries), *pairs, *unused], dtype=torch.int32).to(ops.device))
        return data.transpose(0, 1)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        return bounds.exact(inputs.rows[0][:, :, [0, 1, 0]].flatten(1))


TAKE = Operation(
    "take",
    edges=[Take(2064), Take(37)],
    cpu=[kernel(_CPU, "take", Control(Gate.MEMORY, "skips a row", "copy(x[rows", "if row: copy(x[rows"))],
    gpu=[
        kernel(
            _GPU,
            "_take",
            Control(Gate.MEMORY, "writes past its row", "column, values, column <", "column, values, column <="),
        )
    ],
)

MOVE = Operation(
    "move",
    edges=[Move(2064, cached=True), Move(48, cached=False)],
    cpu=[kernel(_CPU, "move", Control(Gate.BOUND, "drops the last move", "range(moves[0])", "range(moves[0] - 1)"))],
    gpu=[kernel(_GPU, "_move", Control(Gate.BOUND, "drops the last move", "tl.load(moves),", "tl.load(moves) - 1,"))],
)

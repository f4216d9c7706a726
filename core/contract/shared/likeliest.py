"""A drafter's likeliest tokens. A result is their logits, and then their ids."""

import math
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
from lanewise.core.drafters.candidates import WIDTH
from lanewise.core.drafters.likeliest import likeliest
from lanewise.core.kernels.ops import Ops

_CPU, _GPU = (f"lanewise.core.drafters.likeliest.{kind}" for kind in ("cpu", "gpu"))


@dataclass(frozen=True)
class Likeliest(Rowwise):
    width: int
    skipped: range = range(0)

    def ways(self, rig: Rig) -> tuple[int, ...]:
        return (5, 2) if rig.interpreted else (33, 1, 16)

    def make(self, values: Values) -> Inputs:
        logits = values.rows(self.width)
        logits[1:2] = logits[1:2].round() - 9  # many ties, all below zero
        logits[2:3, -4:] += 9  # neighbours, in a group that is not full
        if values.spoilt:
            logits[3, 2:] = math.nan
        return Inputs((logits,))

    def launch(self, ops: Ops, shared: None, logits: Tensor) -> Tensor:
        return likeliest(ops, logits, WIDTH, self.skipped)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        scores, columns = inputs.rows[0].nan_to_num(-math.inf, math.inf, -math.inf).sort(descending=True, stable=True)
        tokens = columns + len(self.skipped) * (columns >= self.skipped.start)
        return bounds.exact(torch.cat([scores[:, :WIDTH], tokens[:, :WIDTH]], 1))


LIKELIEST = Operation(
    "likeliest",
    edges=[Likeliest(4500, range(1000, 1064)), Likeliest(300), Likeliest(5)],
    cpu=[kernel(_CPU, "_rank", Control(Gate.BOUND, "gives ties to the last", "1] < score", "1] <= score"))],
    gpu=[
        kernel(_GPU, "_maxima", Control(Gate.BOUND, "takes the minima", "tl.max(scores, 1)", "tl.min(scores, 1)")),
        kernel(
            _GPU, "_rank", Control(Gate.BOUND, "ignores the skipped tokens", "gap_start, gap, 0", "gap_start, 0, 0")
        ),
    ],
)

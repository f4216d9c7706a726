"""A case is an operation at one shape: its inputs, its reference, and several ways to run the same rows."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.guards import Lender
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Diet, Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.ops import Operand, Ops


@dataclass(frozen=True, eq=False)
class Inputs:
    rows: tuple[Tensor, ...]  # [rows, ...]
    shared: Any = None  # what all rows have in common, such as weights
    exact: bool = False  # whether the sums over them are exact in float32


class Results(NamedTuple):
    rows: Tensor  # which row of the inputs each result is for
    values: Tensor


def values_of(result: Tensor | Operand) -> Tensor:
    if isinstance(result, Tensor):
        return result
    return result.values if result.scales is None else result.values * result.scales[:, None]


class Case(ABC):
    """Subclasses are frozen dataclasses of sizes."""

    sums: ClassVar[bool] = False  # whether it adds values up, and so has an exact diet

    def fitted(self, rig: Rig) -> Sequence["Case"]:
        """What stands for this case on a rig."""
        return [self]

    def has(self, gate: Gate) -> bool:
        return self.sums or gate is not Gate.SUMS

    def stack_bytes(self, rig: Rig) -> int:
        """The local memory that each thread may have: for spilt registers, and for sin and cos to reduce an angle."""
        return 512

    @property
    def variants(self) -> Hashable:
        """Equal for cases that may well launch the same compiled code."""
        return self

    @abstractmethod
    def make(self, values: Values) -> Inputs: ...

    @abstractmethod
    def inputs(self, rig: Rig, diet: Diet) -> Inputs: ...

    @abstractmethod
    def expected(self, rig: Rig, inputs: Inputs) -> Expected: ...

    @abstractmethod
    def ways(self, rig: Rig) -> Sequence[int]:
        """The most rows that run together, for each way to run. The first way gives every row, in order."""

    @abstractmethod
    def run(self, rig: Rig, inputs: Inputs, way: int, lender: Lender) -> Results: ...

    @abstractmethod
    def rehearse(self, rig: Rig) -> None:
        """Make every launch that serving could, on a rig that runs nothing."""


class Rowwise(Case):
    """An operation whose rows know nothing of each other. It runs on random picks of them."""

    @abstractmethod
    def launch(self, ops: Ops, shared: Any, /, *rows: Any) -> Tensor | Operand:
        """Torch's kernels must not make anything here that a kernel reads before it awaits its inputs."""

    def ways(self, rig: Rig) -> Sequence[int]:
        return rig.row_counts

    def inputs(self, rig: Rig, diet: Diet) -> Inputs:
        count = self.ways(rig)[0]
        return self.make(Values(rig, diet, count, range(count)))

    def run(self, rig: Rig, inputs: Inputs, way: int, lender: Lender) -> Results:
        count = len(inputs.rows[0])
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(way))
        picked = (torch.arange(count) if way == count else shuffled[:way]).to(rig.ops.device)
        with lender.lend([tensor[picked] for tensor in inputs.rows], inputs.shared) as rows:
            rig.settle()
            result = self.launch(rig.ops, inputs.shared, *rows)
        return Results(picked, values_of(result).flatten(1))

    def rehearse(self, rig: Rig) -> None:
        inputs = self.make(Values(rig, Diet.RANDOM, 1, ()))
        for count in self.ways(rig):
            rows = [x.new_empty(count, *x.shape[1:]) if x.ndim > 1 else x.repeat(count) for x in inputs.rows]
            self.launch(rig.ops, inputs.shared, *rows)

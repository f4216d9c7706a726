"""Attention over keys and values in the types that a user may choose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lanewise.core.contract.bounds import HALF, HALF_FLOOR, steps
from lanewise.core.contract.cases import Case, Inputs
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.shared.attention import Attend
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import Attention
from lanewise.core.kernels.rounding import rotated, rounded
from lanewise.core.state.cache_types import LARGEST_HALF, TYPES, Packing, Side, Types, packing_of
from lanewise.core.state.kinds import Kind, Pages, Ring


@dataclass(frozen=True)
class AttendPacked(Attend):
    """Rounding is not continuous, so keys reach it exactly: they turn by zero, and have no norm."""

    keys: str = "q4_0"
    values: str = "q4_0"

    sums = False

    @property
    def types(self) -> Types:
        return TYPES[self.keys], TYPES[self.values]

    @property
    def packing(self) -> Packing:
        return packing_of(self.types, self.kv_heads, self.size)

    def fitted(self, rig: Rig) -> Sequence[Case]:
        """The interpreter is too slow for more. A test reads every type back in it."""
        return super().fitted(rig) if not rig.interpreted or self == ATTEND_PACKED.edges[0] else []

    def kinds(self) -> Sequence[Kind]:
        width, types = self.packing.width, self.types
        return [Ring((0,), width, self.window, types=types) if self.window else Pages((0,), width, types=types)]

    def make(self, values: Values) -> Inputs:
        """A rotation is inexact, so what is to be rotated lies at the centroids already, far from any edge."""
        inputs = super().make(values)
        (q, *kv), sides = inputs.rows, (self.packing.keys, self.packing.values)
        for x, side in zip(kv, sides, strict=True):
            if side.form.rotated:
                x.copy_(rounded(x.nan_to_num(0, 0, 0), side).where(x.isfinite(), x))
        return Inputs((q, *kv), replace(inputs.shared.unturned(), types=self.types))

    def _heads(self, rig: Rig, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        (q, k, v), keys = inputs.rows, self.packing.keys
        q, k = (reference.turn(x, None, inputs.shared) for x in (q, k))
        if rig.halves:
            q = rotated(q.clamp(-LARGEST_HALF, LARGEST_HALF), keys).clamp(-LARGEST_HALF, LARGEST_HALF)
            k = k.where(~v.isnan(), v)
        else:
            q = rotated(q, keys)
        return q, rotated(rounded(k, keys), keys), rounded(v, self.packing.values)

    def _head_errors(self, turned: Tensor, attention: Attention, halves: bool) -> Tensor:
        side = self.packing.keys
        return _decoding(side, halves) * turned.abs() + _lengths(turned, side) * steps(16.0) + HALF_FLOOR * halves

    def _value_errors(self, v: Tensor, halves: bool) -> Tensor:
        """Turned back, an error may gather in one value of its group. So may those of the float32 sums."""
        side = self.packing.values
        return _decoding(side, halves) * (2 * _lengths(v, side) if side.form.rotated else v.abs())


def _decoding(side: Side, halves: bool) -> float:
    """The relative error. A rotated group's scale may fall on either side of a tie, and a GPU rounds the centroids."""
    return (HALF * halves + steps(1.0)) * (1 + side.form.rotated) + 2 * HALF * side.form.rotated


def _lengths(x: Tensor, side: Side) -> Tensor:
    """Of the rotated group that each value lies in."""
    groups = x.reshape(-1, side.group)
    return groups.square().sum(1, keepdim=True).sqrt().expand_as(groups).reshape(x.shape) * side.form.rotated


_CPU, _GPU = "lanewise.core.kernels.cpu.attention", "lanewise.core.kernels.gpu.attention"

ATTEND_PACKED = Operation(
    "attend_packed",
    edges=[  # each type once for keys, and once for values
        AttendPacked(2, 1, 64, keys="tq3_0", values="tq3_0"),
        AttendPacked(2, 2, 96, keys="q4_0", values="q5_1", window=40),
        AttendPacked(2, 1, 64, keys="q5_1", values="q8_0"),
        AttendPacked(2, 1, 128, keys="q8_0", values="q4_0"),
        AttendPacked(2, 1, 64, keys="q4_1", values="bf16"),
        AttendPacked(2, 1, 64, keys="q5_0", values="f16"),
        AttendPacked(2, 1, 64, keys="f16", values="q4_1"),
        AttendPacked(2, 1, 64, keys="bf16", values="q5_0"),
    ],
    dots=True,
    cpu=[
        kernel(_CPU, "_rotate", Control(Gate.BOUND, "turns queries back", "keys.group, 0)", "keys.group, 1)")),
        kernel(_CPU, "_attend", Control(Gate.ROWS, "keeps a decoy's key", "held[i] != entries[i]", "held[i] < 0")),
    ],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.heads",
            "_prepare_heads",
            Control(Gate.BOUND, "turns queries back", "K_SIDE.group, 0)", "K_SIDE.group, 1)"),
        ),
        kernel(_GPU, "_attend", Control(Gate.BOUND, "reads keys as values", "WIDTH, V_SIDE", "WIDTH, K_SIDE")),
        kernel(_GPU, "_finish", Control(Gate.BOUND, "turns the result on", "ROTATED, 1)", "ROTATED, 0)")),
    ],
)

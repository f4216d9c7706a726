"""What block drafters ask of attention: rows that see their whole window, and keys and values without queries."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract.bounds import HALF, HALF_FLOOR, Expected
from lanewise.core.contract.cases import Inputs
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.rounds import Paths, chunk
from lanewise.core.contract.shared.attention import Attend
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.kinds import Kind, Pools

_BLOCKS = 2  # at the end of each stream


@dataclass(frozen=True)
class AttendBlock(Attend):
    """A row's result follows its window, so every way cuts a stream alike: one long window, and then blocks."""

    block: int = 16

    def lengths(self, rig: Rig) -> Sequence[int]:
        """On a device a block of 16 crosses the edge of a tile, and on a GPU that of a segment."""
        return (536, 130, 40) if rig.device == "cuda" else super().lengths(rig)

    def ways(self, rig: Rig) -> Sequence[int]:
        """All streams together, and then one at a time."""
        return sum(self.lengths(rig)), max(self.lengths(rig))

    def windows(self, rig: Rig, rng: random.Random, live: Mapping[Allocation, range], way: int, total: int) -> Paths:
        allocations = list(live) if way == self.ways(rig)[0] else [rng.choice(list(live))]
        return dict(
            chunk(allocation, live[allocation][: self._reach(len(live[allocation]))]) for allocation in allocations
        )

    def make(self, values: Values) -> Inputs:
        inputs = super().make(values)
        return replace(inputs, shared=replace(inputs.shared, causal=False))

    def _visible(self, tokens: int, device: torch.device) -> Tensor:
        age = torch.arange(tokens, device=device)[:, None] - torch.arange(tokens, device=device)
        reaches = torch.tensor([self._reach(tokens - position) for position in range(tokens)], device=device)
        return (-age < reaches[:, None]) & (age < (self.window or tokens))

    def _reach(self, ahead: int) -> int:
        """The rows to the end of the window, from one that is so many from the end of its stream."""
        return ahead - min((ahead - 1) // self.block, _BLOCKS) * self.block


@dataclass(frozen=True)
class Remember(Attend):
    """A result is the row's scratch entry."""

    sums = False

    def launch(
        self, ops: Ops, attention: Attention, pools: Pools, kinds: Sequence[Kind], layout: Layout, *qkv: Tensor
    ) -> Tensor:
        (_, k, v), cache = qkv, pools[kinds[0], 0]
        ops.remember(k, v, attention, cache, layout)
        return cache.data[: len(k)]

    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected:
        (_, k, v), halves = self._heads(rig, inputs), rig.halves
        v = v.masked_fill(v.isnan() & halves, 0)
        errors = self._head_errors(k, inputs.shared, halves), (HALF * v.abs() + HALF_FLOOR) * halves
        return Expected(torch.cat([k, v], 1).flatten(1), torch.cat(errors, 1).flatten(1), loose=True)


_CPU, _GPU = "lanewise.core.kernels.cpu.attention", "lanewise.core.kernels.gpu.attention"

ATTEND_BLOCK = Operation(
    "attend_block",
    edges=[AttendBlock(2, 1, 48, rotated=24, block=5), AttendBlock(1, 1, 128, normed=True, window=40, block=7)],
    dots=True,
    cpu=[kernel(_CPU, "_attend", Control(Gate.BOUND, "sees no later row", "int(layout.run_ends[row]) - row", "1"))],
    gpu=[kernel(_GPU, "_attend", Control(Gate.BOUND, "sees no later row", "<= newest[", "<= position["))],
)

REMEMBER = Operation(
    "remember",
    edges=[Remember(1, 1, 128, normed=True), Remember(2, 2, 48, rotated=24, window=40)],
    cpu=[kernel(_CPU, "_rotate", Control(Gate.BOUND, "skips the keys' norm", "normed, k_norm", "False, k_norm"))],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.heads",
            "_prepare_heads",
            Control(Gate.BOUND, "skips the keys' norm", "there, k_norm,", "there, None,"),
        )
    ],
)

"""Attention, with the norm and rotation before it, over pages or a ring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract.bounds import CALL, HALF, HALF_FLOOR, Expected, norm_steps, steps
from lanewise.core.contract.cases import Case, Inputs
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.rounds import Sequential
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Ops
from lanewise.core.state.kinds import Kind, Pages, Pools, Ring

_WINDOWS = {"cpu": 128, "interpreter": 7}  # at most, so that the short streams there outgrow them
_SHORTEST_TILE = 16  # keys between two rescalings of a running softmax


@dataclass(frozen=True)
class Attend(Sequential):
    heads: int
    kv_heads: int
    size: int
    rotated: int | None = None  # values of a head that turn; by default all
    normed: bool = False
    window: int = 0

    sums = True

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [replace(self, window=min(self.window, _WINDOWS.get(rig.name, self.window)))]

    def stack_bytes(self, rig: Rig) -> int:
        """On Hopper, 64 sums of a large head fill half of the registers. That tile is the one that has been timed."""
        return 1024 if rig.chip == "sm_90" and 128 < self.size <= 256 else super().stack_bytes(rig)

    def kinds(self) -> Sequence[Kind]:
        width = 2 * self.kv_heads * self.size
        return [Ring((0,), width, self.window) if self.window else Pages((0,), width)]

    def lengths(self, rig: Rig) -> Sequence[int]:
        return (16, 3) if rig.interpreted else (150, 70, 9) if rig.slow else (600, 130, 40)

    def make(self, values: Values) -> Inputs:
        frequencies = 1e4 ** -torch.linspace(0, 1, (self.rotated or self.size) // 2, device=values.device)
        q_norm, k_norm = (1 + 0.2 * values.normal(self.size) if self.normed else None for _ in range(2))
        q, k, v = (values.rows(heads, self.size) for heads in (self.heads, self.kv_heads, self.kv_heads))
        if values.exact:  # every weight is then 1
            q, v = 0 * q, values.integers(1024, 2048, *v.shape)
        return Inputs((q, k, v), Attention(frequencies, q_norm, k_norm, eps=1e-6), values.exact)

    def launch(
        self, ops: Ops, attention: Attention, pools: Pools, kinds: Sequence[Kind], layout: Layout, *qkv: Tensor
    ) -> Tensor:
        q, k, v = qkv
        return ops.attend(q, k, v, attention, pools[kinds[0], 0], layout)

    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected:
        (q, k, v), attention, halves = self._heads(rig, inputs), inputs.shared, rig.halves
        q_errors, k_errors = (self._head_errors(x, attention, halves) for x in (q, k))
        seen = self._visible(len(q), q.device)
        weights = reference.attention_weights(q, k, seen, attention)
        result = reference.weighted(weights, v, seen)
        if inputs.exact:
            return Expected(result, steps(2.0 * CALL) * result)

        # Scores that are off by at most d move each weight by a factor within exp(2 d).
        sizes = reference.scores(q.abs(), k.abs())
        largest = reference.scores(q.abs() + q_errors, k.abs() + k_errors)
        drift = (largest - sizes + steps(self.size + 2.0 * CALL) * largest).masked_fill(~seen, 0).amax(-1, keepdim=True)
        drift += self._score_error(attention)
        keys = seen.sum(-1, keepdim=True).double()
        shares = (2 * drift).expm1() + 2 * steps(keys + 2 * CALL * (keys / _SHORTEST_TILE + 2)) + 2 * HALF * halves
        errors = reference.weighted(weights * shares + HALF_FLOOR * halves * seen, v.abs(), seen) + HALF_FLOOR * halves
        errors += reference.weighted(weights * (1 + shares), self._value_errors(v, halves), seen)
        return Expected(result, errors, loose=True)

    def _score_error(self, attention: Attention) -> float:
        """Beyond that of a dot product."""
        return 0.0

    def _value_errors(self, v: Tensor, halves: bool) -> Tensor:
        """Beyond one rounding to float16."""
        return torch.zeros_like(v)

    def _visible(self, tokens: int, device: torch.device) -> Tensor:
        return reference.visible(tokens, self.window, device)

    def _heads(self, rig: Rig, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as they meet."""
        q, k, v = self._turned(inputs)
        if rig.halves:  # the stated rule: the cache type saturates, and a NaN in a value moves to its key
            q, k, v = (x.clamp(-65504, 65504) for x in (q, k, v))
            k = k.masked_fill(v.isnan(), math.nan)
        return q, k, v

    def _turned(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        return reference.heads(inputs.rows[0], inputs.rows[1], inputs.rows[2], inputs.shared)

    def _head_errors(self, turned: Tensor, attention: Attention, halves: bool) -> Tensor:
        """A rotation keeps each pair's length, which bounds both of the products in either of its results."""
        pairs = len(attention.frequencies)
        lengths = turned[..., :pairs].hypot(turned[..., pairs : 2 * pairs])
        sizes = torch.cat([2 * lengths, 2 * lengths, turned[..., 2 * pairs :].abs()], -1)
        errors = sizes * steps(CALL + 2.0 + self.normed * norm_steps(self.size))
        return errors + (HALF * (turned.abs() + errors) + HALF_FLOOR) * halves


_CPU, _GPU = "lanewise.core.kernels.cpu.attention", "lanewise.core.kernels.gpu.attention"

ATTEND = Operation(
    "attend",
    edges=[Attend(2, 1, 48, rotated=24), Attend(1, 1, 128, normed=True, window=40)],
    dots=True,
    cpu=[
        kernel(_CPU, "_rotate", Control(Gate.BOUND, "has a wrong sign", "b * cos + a * sin", "b * cos - a * sin")),
        kernel(_CPU, "_attend", Control(Gate.ROWS, "follows the first lineage", "layout.lineages[row] + i", "i")),
    ],
    gpu=[
        kernel(
            "lanewise.core.kernels.gpu.heads",
            "_prepare_heads",
            Control(Gate.NON_FINITE, "drops a value's NaN", "tl.where(broken, value.to(tl.float16), key)", "key"),
        ),
        kernel(
            _GPU,
            "_attend",
            Control(Gate.BOUND, "sees other branches", "(run_end == end) | (start < shared)", "run_end > 0"),
            Control(Gate.SUMS, "sums in float16", ":], total,", ":], total.to(tl.float16).to(tl.float32),"),
            Control(Gate.ROWS, "tiles keys by the row count", "block, keys,", "block, keys >> split,", "attend"),
            Control(Gate.LIMITS, "has the registers of one warp", "warps=warps", "warps=1", "attend"),
        ),
        kernel(_GPU, "_finish", Control(Gate.MEMORY, "skips a head", "(own < HEADS)", "(own < HEADS - 1)")),
    ],
)

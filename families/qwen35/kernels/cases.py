"""The cases that this family's own kernels are judged by."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot, silu

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import CALL, Expected, steps
from lanewise.core.contract.cases import Case, Inputs, Rowwise
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.rounds import Paths, Sequential
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.kinds import Kind, Pools
from lanewise.families.qwen35.kernels import kernels_for, reference
from lanewise.families.qwen35.kernels.interface import CHUNK, Delta

_TAPS = 4


@dataclass(frozen=True)
class DeltaNet(Sequential):
    key_heads: int
    value_heads: int
    size: int

    sums = True

    def kinds(self) -> Sequence[Kind]:
        delta = Delta(self.key_heads, self.value_heads, self.size, *torch.zeros(3))
        return delta.state((0,), _TAPS, lag=CHUNK - 1 if self.size == HopperDeltaNet.size else 0)

    def lengths(self, rig: Rig) -> Sequence[int]:
        return (12, 2) if rig.interpreted else (36, 12, 5) if rig.slow else (150, 60, 20)

    def windows(self, rig: Rig, rng: random.Random, live: Mapping[Allocation, range], way: int, total: int) -> Paths:
        """Small trees have no certain row, as when the model drafts for another."""
        paths = super().windows(rig, rng, live, way, total)
        for window in [window for window in paths if 0 < len(window.draft_parents) < 8]:
            paths[replace(window, draft_parents=(-1, *window.draft_parents))] = paths.pop(window)
        return paths

    def make(self, values: Values) -> Inputs:
        heads, channels = self.value_heads, (2 * self.key_heads + self.value_heads) * self.size
        conv, a, dt_bias = values.normal(_TAPS, channels), -(values.normal(heads) - 2).exp(), 3 * values.normal(heads)
        qkv, alpha, beta = values.rows(channels), values.rows(heads), values.rows(heads)
        if values.exact:  # each token stores integers under a one-hot key, nothing decays, and queries add them all up
            conv[:-1], conv[-1], alpha[:], beta[:] = 0, 1, -200, 200
            keys = one_hot(values.integers(0, self.size, values.count, self.key_heads).long(), self.size).flatten(1)
            stored = values.integers(2**16, 2**17, values.count, heads * self.size)
            qkv = torch.cat([1024 * torch.ones_like(keys), 1024 * keys, stored], 1)
        return Inputs((qkv, alpha, beta), Delta(self.key_heads, heads, self.size, conv, a, dt_bias), values.exact)

    def launch(
        self, ops: Ops, delta: Delta, pools: Pools, kinds: Sequence[Kind], layout: Layout, *rows: Tensor
    ) -> Tensor:
        (qkv, alpha, beta), kernels = rows, kernels_for(ops)
        conv_inputs, trail, recurrence = (pools[kind, 0] for kind in kinds)
        made = kernels.delta_steps(qkv, alpha, beta, delta, conv_inputs, trail, layout)
        return kernels.delta_recur(made, delta, recurrence, trail, layout)

    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected:
        (qkv, alpha, beta), delta = inputs.rows, inputs.shared
        made = reference.delta_steps(qkv, alpha, beta, delta)
        walk = zip(reference.states(made), made.q, strict=True)
        pairs = [(reference.read(state, q), state.square().sum(1).sqrt()) for state, q in walk]
        reads, lengths = (torch.stack(parts) for parts in zip(*pairs, strict=True))
        if inputs.exact:
            return Expected(reads.flatten(1), steps(self.size + 8.0 * CALL) * reads.flatten(1))
        return Expected(reads.flatten(1), self._errors(inputs, made, lengths).flatten(1), loose=True)

    def _errors(self, inputs: Inputs, made: reference.Steps, lengths: Tensor) -> Tensor:
        """To first order. A step never lengthens a column of the state, so neither can it lengthen a column's error.

        `lengths` are those of the columns after each token: [tokens, value heads, size].
        """
        (qkv, alpha, _), delta = inputs.rows, inputs.shared
        mixing = steps(_TAPS + 4.0 * CALL) * reference.convolve(qkv.abs(), delta.conv.abs())
        q, k, _ = reference.split_heads(silu(reference.convolve(qkv, delta.conv)), delta)
        q_errors, k_errors, v_errors = reference.split_heads(mixing, delta)
        summing = steps(self.size + 2.0 * CALL)
        q_turn, k_turn = (2 * _length(e) / _length(x) + summing for x, e in ((q, q_errors), (k, k_errors)))
        decay_errors = steps(2.0 * CALL) * (1 + delta.a.abs() * (1 + alpha.abs() + delta.dt_bias.abs()))

        before = torch.cat([0 * lengths[:1], lengths[:-1]])
        fresh = before * (decay_errors[..., None] + 2 * k_turn + summing) + made.v.abs() * (k_turn + summing) + v_errors
        for token in range(1, len(fresh)):
            fresh[token] += made.decays[token, :, None] * fresh[token - 1]
        errors: Tensor = (fresh + lengths * (q_turn + summing)) * self.size**-0.5
        return errors


@dataclass(frozen=True)
class HopperDeltaNet(DeltaNet):
    """With heads of 128, whose recurrence has a CUDA C++ form on that chip."""

    size: int = 128

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [self] if rig.chip == "sm_90" else []

    def lengths(self, rig: Rig) -> Sequence[int]:
        """More streams than there are programs for, so that each takes several."""
        return *super().lengths(rig), *(3,) * 31


def _length(x: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True).sqrt()


@dataclass(frozen=True)
class GatedNorm(Rowwise):
    heads: int
    size: int

    sums = True

    def make(self, values: Values) -> Inputs:
        width, largest = self.heads * self.size, int((2**24 / self.size) ** 0.5)
        x = values.integers(0, largest, values.count, width) if values.exact else values.outliers(width)
        return Inputs((x, 4 * values.rows(width)), values.normal(self.size), values.exact)

    def launch(self, ops: Ops, weight: Tensor, x: Tensor, z: Tensor) -> Operand:
        return kernels_for(ops).gated_norm(x, z, weight, EPS)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        x, z = inputs.rows
        count = bounds.norm_steps(0 if inputs.exact else self.size) + bounds.sigmoid_steps(z) + 1
        return bounds.operand(rig, reference.gated_norm(x, z, inputs.shared, EPS), count)

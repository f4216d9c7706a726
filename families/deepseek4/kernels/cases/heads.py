"""The kernels that make entries. A result is the values that an entry stands for."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract.bounds import CALL, FLUSHED, HALF, HALF_FLOOR, Expected, steps
from lanewise.core.contract.cases import Case, Inputs, Rowwise
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.rounds import Paths, Sequential, chunk
from lanewise.core.contract.shared.rows import EPS
from lanewise.core.contract.values import Values
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.kinds import Kind, Pages, Pools, Trail
from lanewise.families.deepseek4.kernels import kernels_for, reference
from lanewise.families.deepseek4.kernels.cases.rowwise import normed
from lanewise.families.deepseek4.kernels.codecs import ROUNDINGS, Codec
from lanewise.families.deepseek4.kernels.interface import Compressor, Head

PAIRS = 32
HOST_HEADS = 10  # on the CPU, where their count orders no sum


def frequencies(device: torch.device) -> Tensor:
    return torch.logspace(0, -4, PAIRS, device=device)


def rotated(x: Tensor, errors: Tensor, head: Head, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Heads that may be off by so much, after their rotation. Either result of a pair may take on both errors."""
    turning = slice(x.shape[2] - 2 * PAIRS, None)
    errors = errors.clone()
    both = torch.unflatten(errors + x.abs() * steps(CALL + 2.0), 2, (-1, 2)).sum(3).repeat_interleave(2, 2)
    errors[..., turning] = both[..., turning]
    return reference.rotate(x, head.frequencies, positions), errors


def _entries(rig: Rig, x: Tensor, errors: Tensor, head: Head, positions: Tensor) -> Expected:
    """From heads [rows, heads, size]. A code may be half a step off the value before it was rounded."""
    codec = head.codec
    x, errors = rotated(*((x, errors) if head.norm is None else normed(x, errors, head.norm)), head, positions)
    if codec.bits:
        rounding = ROUNDINGS[codec.bits]
        if rounding.hadamard:
            errors = (errors + x.abs() * steps(12.0)).sum(2, keepdim=True).expand_as(x) * codec.size**-0.5
            x = reference.hadamard(x)
        groups = torch.unflatten((x.abs() + errors)[..., : codec.rounded], 2, (-1, rounding.group))
        scales = 2 * groups.amax(3, keepdim=True).clamp(min=rounding.least_peak) / rounding.largest
        half_steps = groups.maximum(scales * 2.0**rounding.least_exponent) * 2.0 ** -(rounding.mantissa + 1)
        errors = errors + torch.nn.functional.pad(half_steps.flatten(2), (0, codec.size - codec.rounded))
        x = x.where(reference.stored(x, codec).isfinite(), torch.nan)
    errors = errors + ((x.abs() + errors) * HALF + HALF_FLOOR) * rig.halves + FLUSHED
    return Expected(x.flatten(1), errors.flatten(1), loose=True)


@dataclass(frozen=True)
class Turn(Rowwise):
    heads: int
    codec: Codec
    normed: bool = True

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [replace(self, heads=min(self.heads, HOST_HEADS)) if rig.slow else self]

    def make(self, values: Values) -> Inputs:
        size, positions = self.codec.size, values.integers(0, 2**20, values.count).int()
        head = Head(self.codec, frequencies(values.device), values.normal(size) if self.normed else None, EPS)
        return Inputs(((values.outliers if self.normed else values.rows)(self.heads * size), positions), head)

    def launch(self, ops: Ops, head: Head, x: Tensor, positions: Tensor) -> Tensor:
        return reference.unpacked(kernels_for(ops).turn(x, head, positions), self.codec).view(len(x), -1)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        x = torch.unflatten(inputs.rows[0].double(), 1, (self.heads, -1))
        return _entries(rig, x, torch.zeros_like(x), inputs.shared, inputs.rows[1])


@dataclass(frozen=True)
class Stateful(Sequential):
    """A case's kinds are the same on every back end, so its entries have room for either cache type."""

    codec: Codec

    @property
    def room(self) -> int:
        return self.codec.width(torch.float16)

    def windows(self, rig: Rig, rng: random.Random, live: Mapping[Allocation, range], way: int, total: int) -> Paths:
        """Every row takes programs of its own, so the interpreter has no time for trees in gate 1's many streams."""
        if rig.interpreted and total > sum(self.lengths(rig)) and way != self.ways(rig)[0]:
            return dict(chunk(allocation, ahead[:3]) for allocation, ahead in live.items())
        return super().windows(rig, rng, live, way, total)


@dataclass(frozen=True)
class Compress(Stateful):
    """A row that ends no block gives zeros."""

    ratio: int
    overlap: int = 1

    def kinds(self) -> Sequence[Kind]:
        pending = Trail((0,), 2 * self.overlap * self.codec.size, self.overlap * self.ratio - 1)
        return pending, Pages((0,), self.room, self.ratio)

    def lengths(self, rig: Rig) -> Sequence[int]:
        return (14, 2) if rig.interpreted else (2 * self.ratio + 30, self.ratio + 13, 5)

    def make(self, values: Values) -> Inputs:
        width = self.overlap * self.codec.size
        head = Head(self.codec, frequencies(values.device), values.normal(self.codec.size), EPS)
        return Inputs((2 * values.rows(2 * width),), Compressor(values.normal(self.ratio, width), head))

    def launch(
        self, ops: Ops, compressor: Compressor, pools: Pools, kinds: Sequence[Kind], layout: Layout, x: Tensor
    ) -> Tensor:
        pending, pages = (pools[kind, 0] for kind in kinds)
        kernels_for(ops).compress(x, compressor, pending, pages, layout)
        ends = (layout.positions + 1) % self.ratio == 0
        return reference.unpacked(pages.data[: len(x)], self.codec).where(ends[:, None], 0)

    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected:
        (x,), compressor = inputs.rows, inputs.shared
        values, gates = reference.pools(x, compressor)
        terms, largest = gates.softmax(1) * values, gates.abs().nan_to_num(0, 0, 0).amax(1, keepdim=True)
        errors = terms.abs().sum(1, keepdim=True) * steps(8 * largest + 2 * compressor.pool * (CALL + 2))
        firsts = torch.arange(len(terms), device=x.device) * self.ratio
        blocks = _entries(rig, terms.sum(1, keepdim=True), errors, compressor.head, firsts)
        results, errors = values.new_zeros(2, len(x), self.codec.size)
        results[firsts + self.ratio - 1], errors[firsts + self.ratio - 1] = blocks.values, blocks.errors
        return Expected(results, errors, loose=True)

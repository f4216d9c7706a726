"""The kernels that read entries. Each row brings its own key, and that of the block which it may end."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract import bounds
from lanewise.core.contract.bounds import CALL, HALF, HALF_FLOOR, Expected, steps
from lanewise.core.contract.cases import Case, Inputs, values_of
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.rounds import Paths, chunk
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.kinds import Kind, Pages, Pools, Ring
from lanewise.families.deepseek4.kernels import kernels_for, reference
from lanewise.families.deepseek4.kernels.cases.heads import Stateful, frequencies, rotated
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.families.deepseek4.kernels.interface import Attending, Compressed, Head

_BLOCK = 5  # rows in a window that is not causal
_HOST_COUNT, _HOST_WINDOW, _HOST_HEADS = 6, 24, 16  # on the CPU, so that its short streams outgrow the first two
_SHORTEST_TILE = 16  # keys between two rescalings of a running softmax


def _written(ops: Ops, x: Tensor, codec: Codec, layout: Layout, out: Tensor | None = None) -> Tensor:
    """Entries of rows that are neither normed nor turned."""
    if codec.bits:
        return kernels_for(ops).turn(x, Head(codec, 0 * frequencies(x.device)), layout.positions, out)
    entries = x.reshape(-1, codec.size).to(ops.cache_type)
    return entries if out is None else out[: len(entries)].copy_(entries)


def _held(rig: Rig, x: Tensor, codec: Codec) -> Tensor:
    """What `_written` makes of rows: [rows, heads, size]."""
    heads = torch.unflatten(x, 1, (-1, codec.size))
    if codec.bits:
        heads = reference.stored(reference.rotate(heads, 0 * frequencies(x.device), x.new_zeros(len(x))), codec)
    return heads.to(rig.ops.cache_type).double()


@dataclass(frozen=True)
class Select(Stateful):
    """Inputs are small integers, so scores are exact, and many tie. One key in each stream has a NaN."""

    heads: int
    ratio: int
    count: int

    def fitted(self, rig: Rig) -> Sequence[Case]:
        return [replace(self, count=min(self.count, _HOST_COUNT)) if rig.slow else self]

    def has(self, gate: Gate) -> bool:
        """The streams of gate 1 are too short to choose from."""
        return gate is not Gate.NON_FINITE and super().has(gate)

    def kinds(self) -> Sequence[Kind]:
        return [Pages((0,), self.room, self.ratio)]

    def lengths(self, rig: Rig) -> Sequence[int]:
        return (12,) if rig.interpreted else (self.ratio * (self.count + 70), self.ratio * self.count + 9, 5)

    def make(self, values: Values) -> Inputs:
        size = self.codec.size
        queries, keys = (values.integers(-1, 2, values.count, width) for width in (self.heads * size, size))
        keys[::3] = keys[0].clone()
        keys[2 * self.ratio - 1 :: 101, 0] = torch.nan
        return Inputs((queries, values.integers(-1, 2, values.count, self.heads), keys))

    def launch(
        self, ops: Ops, shared: None, pools: Pools, kinds: Sequence[Kind], layout: Layout, *rows: Tensor
    ) -> Tensor:
        (queries, weights, keys), pages = rows, pools[kinds[0], 0]
        _written(ops, keys, self.codec, layout, pages.data)
        queries = _written(ops, queries, self.codec, layout)
        return kernels_for(ops).select(queries, weights, self.codec, Compressed(pages, self.ratio), self.count, layout)

    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected:
        queries, weights, keys = inputs.rows
        keys = _held(rig, keys, self.codec)[self.ratio - 1 :: self.ratio, 0]
        seen = reference.finished(len(queries), self.ratio, keys.device)
        return bounds.exact(reference.select(_held(rig, queries, self.codec), weights, keys, seen, self.count))


@dataclass(frozen=True)
class Attend(Stateful):
    """With a count, a row attends to so many of its blocks, evenly spaced."""

    heads: int
    groups: int
    window: int
    ratio: int = 0
    count: int = 0
    causal: bool = True

    sums = True

    def fitted(self, rig: Rig) -> Sequence[Case]:
        if not rig.slow:
            return [self]
        heads, count = min(self.heads, _HOST_HEADS), min(self.count, _HOST_COUNT)
        return [replace(self, heads=heads, window=min(self.window, _HOST_WINDOW), count=count)]

    def kinds(self) -> Sequence[Kind]:
        return [
            Ring((0,), self.room, self.window),
            *[Pages((0,), self.room, self.ratio or 1)] * bool(self.ratio),
        ]

    def lengths(self, rig: Rig) -> Sequence[int]:
        longest = max(self.window, self.ratio * (self.count or 1)) + 40
        return (8,) if rig.interpreted else (longest, 30, 5)

    def windows(self, rig: Rig, rng: random.Random, live: Mapping[Allocation, range], way: int, total: int) -> Paths:
        """Blocks stay the same in every way: at first all streams run together, and then each alone."""
        if self.causal:
            return super().windows(rig, rng, live, way, total)
        running = list(live.items())[: None if way == self.ways(rig)[0] else 1]
        return dict(chunk(allocation, ahead[:_BLOCK]) for allocation, ahead in running)

    def make(self, values: Values) -> Inputs:
        size, turns, sinks = self.codec.size, frequencies(values.device), 2 * values.normal(self.heads)
        queries, near, far = values.rows(self.heads * size), values.rows(size), values.rows(size)
        if values.exact:  # every weight is then 1
            queries, turns, sinks = 0 * queries, 0 * turns, 0 * sinks
            near, far = values.integers(1024, 2048, 2, values.count, size)
        return Inputs(
            (queries, near, far), Attending(Head(self.codec, turns), sinks, self.groups, self.causal), values.exact
        )

    def launch(
        self, ops: Ops, attending: Attending, pools: Pools, kinds: Sequence[Kind], layout: Layout, *rows: Tensor
    ) -> Tensor:
        (queries, *keys), (window, *pages) = rows, (pools[kind, 0] for kind in kinds)
        for own, pool in zip(keys, (window, *pages), strict=False):
            _written(ops, own, self.codec, layout, pool.data)
        compressed = Compressed(pages[0], self.ratio, self._chosen(layout.positions)) if pages else None
        entries = _written(ops, queries, Codec(self.codec.size), layout)
        out = kernels_for(ops).attend(entries, attending, window, compressed, layout)
        return values_of(out).view(len(queries), -1)

    def expected_of_stream(self, rig: Rig, inputs: Inputs) -> Expected:
        (queries, near, far), attending, halves = inputs.rows, inputs.shared, rig.halves
        queries, positions = _held(rig, queries, Codec(self.codec.size)), torch.arange(len(near), device=near.device)
        keys = _held(rig, torch.cat([near, far[self.ratio - 1 :: self.ratio]]) if self.ratio else near, self.codec)[
            :, 0
        ]
        seen = self._visible(positions)
        weights = reference.attention_weights(queries, keys, attending.sinks.double(), seen)

        # Scores that are off by at most d move each weight by a factor within exp(2 d).
        sizes = (queries.abs() @ keys.abs().T * self.codec.size**-0.5).masked_fill(~seen[:, None], 0)
        drift = steps(self.codec.size + 2.0 * CALL) * sizes.amax(2, keepdim=True) + steps(16.0 * CALL)
        count = seen.sum(1)[:, None, None].double()
        shares = (2 * drift).expm1() + 2 * steps(count + 2 * CALL * (count / _SHORTEST_TILE + 2)) + 2 * HALF * halves
        slack = weights * steps(2.0 * CALL) if inputs.exact else weights * shares + HALF_FLOOR * halves
        mixed, errors = reference.weighted(weights, keys, seen), reference.weighted(slack, keys.abs(), seen)
        mixed, errors = (x.view(len(x) * self.groups, -1) for x in rotated(mixed, errors, attending.head, -positions))
        errors = errors + bounds.operand(rig, mixed.abs() + errors).errors
        return Expected(mixed.view(len(near), -1), errors.view(len(near), -1), loose=True)

    def _chosen(self, positions: Tensor) -> Tensor | None:
        if not self.count:
            return None
        blocks, place = (positions[:, None] + 1) // self.ratio, torch.arange(self.count, device=positions.device)
        return (place * blocks.clamp(min=self.count) // self.count).where(place < blocks, -1).int()

    def _visible(self, positions: Tensor) -> Tensor:
        """[tokens, tokens + blocks]."""
        oldest, end = positions + 1 - self.window, positions + 1
        if not self.causal:
            oldest, end = positions // _BLOCK * _BLOCK - self.window, (positions // _BLOCK + 1) * _BLOCK
        near = (positions >= oldest[:, None]) & (positions < end[:, None])
        if not self.ratio:
            return near
        far = reference.finished(len(positions), self.ratio, positions.device)
        if (chosen := self._chosen(positions)) is not None:
            far &= (chosen[..., None] == torch.arange(far.shape[1], device=far.device)).any(1)
        return torch.cat([near, far], 1)

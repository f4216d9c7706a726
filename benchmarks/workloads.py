"""Launches to time, at the shapes of Qwen3.5 27B. The CPU gets a smaller matrix and shorter contexts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Ops
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.memory.extents import reach_of
from lanewise.core.memory.plan import DEPTH
from lanewise.core.memory.pool import Allocation, StatePool
from lanewise.core.messages.request import Sampling
from lanewise.core.state.kinds import Kind, Pages, Pools
from lanewise.core.state.limits import Limits
from lanewise.core.weights.formats import Format
from lanewise.core.weights.synthetic import random_matrix
from lanewise.families.qwen35.kernels import kernels_for
from lanewise.families.qwen35.kernels.interface import Delta

_MATRIX = {"gpu": (34_816, 5120), "cpu": (2560, 1024)}
_DEPTHS = {"gpu": {"short": 1024, "long": 32_768}, "cpu": {"short": 256, "long": 4096}}
_COLD_BYTES = {"gpu": 256 << 20, "cpu": 128 << 20}  # enough to flush the last cache


@dataclass(frozen=True)
class Workload:
    launches: Sequence[Callable[[], object]]  # alike, but each on its own copy of the weights or state
    nbytes: int  # that one of them cannot avoid moving


def matmul(ops: Ops, form: Format, rows: int) -> Workload:
    stored = random_matrix(form, *_MATRIX[ops.kind], torch.Generator(ops.device).manual_seed(0))
    weights, x = ops.pack(stored), ops.operand(_normal(ops, rows, stored.columns))
    copies = _copies(ops, stored.data.nbytes + 4 * rows * stored.rows)
    return Workload([partial(ops.matmul, x, _cloned(weights)) for _ in range(copies)], stored.data.nbytes)


def attention(ops: Ops, context: str) -> Workload:
    """One decoding row, with its norm and rotation."""
    depth, heads, kv_heads, size = _DEPTHS[ops.kind][context], 24, 4, 256
    nbytes = depth * 2 * kv_heads * size * ops.cache_type.itemsize
    cache = Pages(tuple(range(_copies(ops, nbytes))), 2 * kv_heads * size)
    pools, layout = _round(ops, [cache], depth, rows=1)
    q, k, v = (_normal(ops, 1, count, size) for count in (heads, kv_heads, kv_heads))
    turns = Attention(1e7 ** -torch.linspace(0, 1, 32, device=ops.device), *_normal(ops, 2, size), eps=1e-6)
    return Workload([partial(ops.attend, q, k, v, turns, pool, layout) for pool in pools.values()], nbytes)


def delta_net(ops: Ops, rows: int) -> Workload:
    """The convolution and the recurrence, for one stream."""
    heads, size, channels, taps = 48, 128, 10_240, 4
    delta = Delta(16, heads, size, _normal(ops, taps, channels), -_normal(ops, heads).exp(), _normal(ops, heads))
    qkv, alpha, beta = (_normal(ops, rows, width) for width in (channels, heads, heads))
    nbytes = 4 * (2 * heads * size**2 + rows * (channels + heads * size))  # the state and the rows, in and out
    layers, kernels = tuple(range(_copies(ops, nbytes))), kernels_for(ops)
    kinds = delta.state(layers, taps, kernels.lag(delta))
    pools, layout = _round(ops, kinds, depth=128, rows=rows)

    def launch(layer: int) -> None:
        conv_inputs, trail, recurrence = (pools[kind, layer] for kind in kinds)
        steps = kernels.delta_steps(qkv, alpha, beta, delta, conv_inputs, trail, layout)
        kernels.delta_recur(steps, delta, recurrence, trail, layout)

    return Workload([partial(launch, layer) for layer in layers], nbytes)


def draw(ops: Ops, sampling: Sampling, rows: int = 8, vocab: int = 248_320) -> Workload:
    """The logits stay in the cache, as the head leaves them."""
    sampler, logits = Sampler(1, vocab, ops.device), 3 * _normal(ops, rows, vocab)
    sampler.open(0, sampling, ())
    batch = Batch(rows, rows, _limits(0, rows), 0, ops.device)
    batch.fill([Window(Allocation(0, rows), [0] * rows, outputs=rows)])
    return Workload([partial(ops.draw, logits, sampler.tables, batch.layout)], logits.nbytes)


def _round(ops: Ops, kinds: Sequence[Kind], depth: int, rows: int) -> tuple[Pools, Layout]:
    """A stream with random state, and its next window: a chain of drafts if one can be so long, or else a prompt's."""
    limits = _limits(depth, rows)
    state = StatePool(kinds, limits, ops)
    allocation = state.open(limits.context)
    state.grow(allocation, depth)
    allocation.length, generator = depth, torch.Generator(ops.device).manual_seed(0)
    for pool in state.layer_pools.values():
        pool.data.normal_(generator=generator)
    batch = Batch(rows, 0, limits, reach_of(kinds), ops.device)
    batch.fill([Window(allocation, [0] * rows, range(rows - 1) if rows - 1 <= DEPTH else ())])
    return state.layer_pools, batch.layout


def _limits(depth: int, rows: int) -> Limits:
    return Limits(1, depth + rows, depth + rows, rows, drafts=DEPTH, depth=DEPTH, outputs=rows)


def _copies(ops: Ops, nbytes: int) -> int:
    return -(-_COLD_BYTES[ops.kind] // nbytes)


def _cloned(matrix: Matrix) -> Matrix:
    (part,) = matrix.parts
    return replace(matrix, parts=(replace(part, tensors=tuple(tensor.clone() for tensor in part.tensors)),))


def _normal(ops: Ops, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(ops.device).manual_seed(0), device=ops.device)

"""Chooses each row's experts, groups the pairs of row and expert for the matmul, and adds up what comes back."""

import math
from functools import cache

from lanewise.core.kernels.cpu.arrays import Array
from lanewise.core.kernels.cpu.jit import inline
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, exp, fill, read, sigmoid, write
from lanewise.core.kernels.cpu.vectors import LANES, fma, splat
from lanewise.core.kernels.ops import Score


@cache
def route(score: Score) -> Kernel:
    is_softmax, is_sigmoid = score == "softmax", score == "sigmoid"

    @Kernel
    def route(
        row: int, logits: Array, bias: Array, table: Array, tokens: Array, scale: float, gains: Array, slots: Array,
        scratch: Array, experts: Array, weights: Array,
    ) -> None:  # fmt: skip
        """`bias`, `table` and `gains` are empty if there are none."""
        scores, keys, chosen, shares = scratch[row, 0], scratch[row, 1], experts[row], weights[row]
        copy(logits[row], scores)
        if not (is_softmax or is_sigmoid):
            for expert in range(len(scores)):
                logit: float = scores[expert]
                scores[expert] = math.sqrt(max(logit, 0.0) + math.log1p(math.exp(-abs(logit))))
        for start in range(0, len(scores), LANES):
            if is_sigmoid:
                write(scores, start, sigmoid(read(scores, start, 0.0)))
            write(keys, start, read(scores, start, 0.0) + read(bias, start, 0.0))
        if len(table):
            _count(table[tokens[row]], scores, keys)
        _choose(keys, chosen)

        total, top = splat(0.0, LANES), scores[chosen[0]]
        for rank in range(len(chosen)):
            share = exp(splat(scores[chosen[rank]] - top, LANES)) if is_softmax else splat(scores[chosen[rank]], LANES)
            shares[rank] = share[0]
            total += share
        for rank in range(len(chosen)):
            shares[rank] = shares[rank] / total[0] * scale * (gains[chosen[rank]] if len(gains) else 1.0)
        if slots[row] < 0:
            fill(chosen, -1)

    return route


@inline
def _count(listed: Array, scores: Array, keys: Array) -> None:
    fill(keys, 0.0)
    for place in range(len(listed)):
        keys[listed[place]] += 1
    for expert in range(len(keys)):
        scores[expert] = scores[expert] * keys[expert] if keys[expert] else 0.0


@inline
def _choose(keys: Array, chosen: Array) -> None:
    """The highest keys in order, ties to the lower id. A key that has been taken becomes NaN."""
    for expert in range(len(keys)):
        keys[expert] = math.inf if math.isnan(keys[expert]) else keys[expert]
    for rank in range(len(chosen)):
        best = -1
        for expert in range(len(keys)):
            if not math.isnan(keys[expert]) and (best < 0 or keys[expert] > keys[best]):
                best = expert
        chosen[rank], keys[best] = best, math.nan


@Kernel
def group(task: int, experts: Array, places: Array, order: Array, table: Array) -> None:
    """A counting sort of the pairs by their expert."""
    fill(places, 0)
    for pair in range(len(experts)):
        if experts[pair] >= 0:
            places[experts[pair]] += 1
    groups, first = 0, 0
    for expert in range(len(places)):
        size, places[expert] = int(places[expert]), first
        if size:
            groups += 1
            table[groups, 0], table[groups, 1], table[groups, 2] = expert, first, size
        first += size
    table[0, 0] = groups
    for pair in range(len(experts)):
        if experts[pair] >= 0:
            order[places[experts[pair]]] = pair
            places[experts[pair]] += 1


@Kernel
def combine(
    row: int, y: Array, experts: Array, weights: Array, residual: Array,
    gated: bool, shared: Array, gate: Array, biases: Array, out: Array,
) -> None:  # fmt: skip
    """`biases` is empty if there are none."""
    used = weights.shape[1]
    for start in range(0, out.shape[1], LANES):
        total = read(shared[row], start, 0.0) * sigmoid(splat(gate[row, 0], LANES)) if gated else splat(0.0, LANES)
        for rank in range(used if experts[row, 0] >= 0 else 0):
            product = read(y[row * used + rank], start, 0.0)
            if len(biases):
                product += read(biases[experts[row, rank]], start, 0.0)
            total = fma(product, weights[row, rank], total)
        write(out[row], start, total + read(residual[row], start, 0.0))

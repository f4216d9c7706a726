"""Draws a token for each output row. A task sees one row's logits, its stream's settings and its own path."""

import math
from typing import Any

import numpy as np
from numba import types

from lanewise.core.kernels.cpu.arrays import Array, local
from lanewise.core.kernels.cpu.jit import Emitter, Value, inline, primitive
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.maths import copy, exp, fill, lane_max, lane_sum, larger, read, write
from lanewise.core.kernels.cpu.vectors import LANES, splat
from lanewise.core.kernels.layout import Count, Layout
from lanewise.core.kernels.ops import Draws, DrawTables

_OUTPUTS = int(Count.OUTPUTS)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_DIGIT_BITS = 11  # of a score, settled by each pass of the search for a threshold
_DIGITS = 1 << _DIGIT_BITS
_WHOLE_MASS = 2.0**32
_LN2_OR_MORE = 0.6932


@primitive(lambda bits: types.int64)
def _leading_zeros(emitter: Emitter, bits: Value) -> Any:
    return emitter.builder.ctlz(bits.llvm, emitter.context.get_constant(types.boolean, False))


@primitive(lambda score: types.int64)
def _bits(emitter: Emitter, score: Value) -> Any:
    bits = emitter.builder.bitcast(score.llvm, emitter.llvm_type(types.int32))
    return emitter.cast(Value(types.int32, bits), types.int64)


@inline
def _hash(key: np.uint64, counter: int) -> np.uint64:
    z = key + np.uint64(counter + 1) * _GOLDEN
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@inline
def _noise(bits: np.uint64) -> float:
    return -math.log(-math.log1p(-(float(bits >> np.uint64(12)) + 0.5) * 2.0**-52))


@inline
def _highest(row: Array) -> np.float32:
    highest = splat(-math.inf, LANES)
    for start in range(0, len(row), LANES):
        highest = larger(highest, read(row, start, -math.inf))
    return lane_max(highest)


@inline
def _normaliser(logits: Array) -> float:
    """NaN if a logit is NaN or +inf, or if none is finite."""
    top, total = _highest(logits), 0.0
    for first in range(0, len(logits), 64 * LANES):  # short float32 sums keep a large vocabulary's small terms
        sums = splat(0.0, LANES)
        for start in range(first, min(first + 64 * LANES, len(logits)), LANES):
            sums += exp(read(logits, start, -math.inf) - top)
        total += float(lane_sum(sums))
    return float(top) + math.log(total)


@inline
def _adjusted(logit: Any, seen: int, slot: int, token: int, tables: DrawTables) -> Any:
    if seen:
        logit = logit / tables.repetition[slot] if logit > 0 else logit * tables.repetition[slot]
    if seen > 1:
        logit -= float(tables.presence[slot]) + np.float32(seen >> 1) * float(tables.frequency[slot])
    return logit + tables.bias[slot, token]


@inline
def _adjust(logits: Array, row: int, tables: DrawTables, layout: Layout, scores: Array) -> None:
    slot = int(layout.slots[row])
    for token in range(len(logits)):
        scores[token] = _adjusted(logits[token], int(tables.seen[slot, token]), slot, token, tables)
    end = layout.lineages[row] + layout.depths[row] + 1
    drafts = range(end - layout.guesses[row], end)
    for draft in drafts:
        drafted = int(layout.tokens[layout.ancestors[draft]])
        seen = int(tables.seen[slot, drafted])
        for other in drafts:
            if layout.tokens[layout.ancestors[other]] == drafted:
                seen += 2
        scores[drafted] = _adjusted(logits[drafted], seen, slot, drafted, tables)


@inline
def _rank(score: np.float32) -> int:
    """An integer below 2**32 that orders as scores do, and is the same for both zeros."""
    bits: int = _bits(score)
    return 2**31 + bits if bits >= 0 else -bits


@inline
def _keep_highest(scores: Array, masses: Array, needed: int) -> None:
    """Drop the scores below the highest one that has the needed mass at or above it."""
    histogram, threshold = local(np.int64, _DIGITS), 0
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        fill(histogram, 0)
        for token in range(len(scores)):
            digits = _rank(scores[token]) >> shift
            if digits >> _DIGIT_BITS == threshold:
                histogram[digits & _DIGITS - 1] += int(masses[token])
        digit = _DIGITS - 1
        while digit and histogram[digit] < needed:
            needed -= histogram[digit]
            digit -= 1
        threshold = threshold << _DIGIT_BITS | digit
    for token in range(len(scores)):
        scores[token] = scores[token] if _rank(scores[token]) >= threshold else -math.inf


@inline
def _filter(scores: Array, top: np.float32, top_k: int, top_p: float, masses: Array) -> None:
    if 0 < top_k < len(scores):
        fill(masses, 1.0)
        _keep_highest(scores, masses, top_k)
    if top_p < 1:
        for start in range(0, len(scores), LANES):
            write(masses, start, exp(read(scores, start, 0.0) - top) * _WHOLE_MASS)
        total = 0
        for token in range(len(scores)):
            total += int(masses[token])
        _keep_highest(scores, masses, max(1, math.ceil(top_p * total)))


@inline
def _race(scores: Array, lowest: float, key: np.uint64, winner: int) -> int:
    """The highest score plus noise. A hash with z leading zeros gives less than (z + 1) ln 2, so few need a log."""
    best = scores[winner] + _noise(_hash(key, winner))
    for token in range(len(scores)):
        score, bits = scores[token], _hash(key, token)
        if score + (_leading_zeros(bits) + 1) * _LN2_OR_MORE >= best and score >= lowest:
            result = score + _noise(bits)
            if result > best or (result == best and token < winner):
                best, winner = result, token
    return winner


@inline
def _choose(logits: Array, row: int, tables: DrawTables, layout: Layout, scores: Array, masses: Array) -> int:
    slot = int(layout.slots[row])
    if tables.adjusted[slot]:
        _adjust(logits, row, tables, layout, scores)
    else:
        copy(logits, scores)
    top, favourite = _highest(scores), 0
    while favourite < len(scores) - 1 and scores[favourite] != top:
        favourite += 1

    temperature: Any = tables.temperature[slot]
    top /= temperature
    if not math.isfinite(top):  # at temperature 0, or one so near it that scores overflow
        return favourite
    for token in range(len(scores)):
        scores[token] /= temperature
    _filter(scores, top, int(tables.top_k[slot]), float(tables.top_p[slot]), masses)
    lowest = float(top) + math.log(tables.min_p[slot])
    key = _hash(_hash(np.uint64(tables.seeds[slot]), 0), int(layout.positions[row]))
    return _race(scores, lowest, key, favourite)


@Kernel
def draw(output: int, logits: Array, tables: DrawTables, layout: Layout, scratch: Array, draws: Draws) -> None:
    token, logprob, normaliser = -1, math.nan, math.nan
    if output < layout.counts[_OUTPUTS]:
        normaliser = _normaliser(logits[output])
    if not math.isnan(normaliser):
        row = int(layout.outputs[output])
        token = _choose(logits[output], row, tables, layout, scratch[output, 0], scratch[output, 1])
        logprob = logits[output, token] - np.float32(normaliser)
    draws.tokens[output], draws.logprobs[output], draws.normalisers[output] = token, logprob, normaliser

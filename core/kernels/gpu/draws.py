"""The sampler. Programs take fixed chunks of one row's vocabulary, so a draw ignores the other rows."""

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.language import constexpr

from lanewise.core.kernels.gpu.launch import Chip, Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.thresholds import GROUP, find_bars
from lanewise.core.kernels.layout import Count, Layout
from lanewise.core.kernels.ops import Draws, DrawTables

_CHUNK = constexpr(2048)
_OUTPUTS = constexpr(Count.OUTPUTS.value)
_INF = constexpr(float("inf"))


def draw(chip: Chip, logits: Tensor, tables: DrawTables, layout: Layout) -> Draws:
    outputs, vocab = logits.shape
    chunks = cdiv(vocab, _CHUNK.value)
    groups = chunks * _CHUNK.value // GROUP.value
    scores, maxima = logits.new_empty(outputs, chunks * _CHUNK.value), logits.new_empty(outputs, groups)
    peaks, masses, bests = (logits.new_empty(outputs, chunks) for _ in range(3))
    listings = logits.new_empty(outputs, next_power_of_2(groups), dtype=torch.int32)
    winners, bars = listings.new_empty(outputs, chunks), logits.new_empty(outputs)
    draws = Draws(listings.new_empty(outputs), logits.new_empty(outputs), logits.new_empty(outputs))
    chip(
        _score, (outputs, chunks),
        logits, logits.stride(0), scores, maxima, peaks, masses, layout.counts, layout.outputs, layout.slots,
        layout.tokens, layout.depths, layout.guesses, layout.lineages, layout.ancestors, tables.temperature,
        tables.adjusted, tables.seen, tables.bias, tables.repetition, tables.presence, tables.frequency, vocab,
        warps=4,
    )  # fmt: skip
    chip(
        find_bars, (outputs,),
        scores, maxima, listings, bars, layout.outputs, layout.slots, tables.temperature, tables.top_k, tables.top_p,
        tables.min_p, groups, listings.shape[1], warps=8,
    )  # fmt: skip
    chip(
        _race, (outputs, chunks),
        scores, bars, bests, winners, layout.outputs, layout.slots, layout.positions, tables.temperature, tables.seeds,
        warps=8,
    )  # fmt: skip
    chip(
        _decide, (outputs,),
        logits, logits.stride(0), peaks, masses, bests, winners, draws.tokens, draws.logprobs, draws.normalisers,
        chunks, next_power_of_2(chunks), warps=1,
    )  # fmt: skip
    return draws


@kernel()
def _score(
    logits: Pointer, stride: Value, scores: Pointer, maxima: Pointer, peaks: Pointer, masses: Pointer,
    counts: Pointer, outputs: Pointer, slots: Pointer, tokens: Pointer, depths: Pointer, guesses: Pointer,
    lineages: Pointer, ancestors: Pointer, temperatures: Pointer, adjusted: Pointer, seen: Pointer, bias: Pointer,
    repetitions: Pointer, presences: Pointer, frequencies: Pointer, VOCAB: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """A chunk's share of the normaliser, and its scores. A padding row has none above -inf."""
    await_inputs(PTX)
    output, chunk = tl.program_id(0), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    token = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    row = tl.load(outputs + output)
    slot, live = tl.maximum(tl.load(slots + row), 0), (token < VOCAB) & (output < tl.load(counts + _OUTPUTS))
    x = tl.load(logits + output * stride + token, live, -_INF)
    peak = tl.maximum(tl.max(x), -3e38)
    tl.store(peaks + chunk, peak)
    tl.store(masses + chunk, tl.sum(tl.exp(x - peak)))

    if tl.load(adjusted + slot):
        times, depth = tl.load(seen + slot * VOCAB + token, live, 0), tl.load(depths + row)
        for level in range(depth - tl.load(guesses + row) + 1, depth + 1):
            times += 2 * (token == tl.load(tokens + tl.load(ancestors + tl.load(lineages + row) + level))).to(tl.int32)
        repetition = tl.load(repetitions + slot)
        x = tl.where(times > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        penalty = tl.load(presences + slot) + (times >> 1).to(tl.float32) * tl.load(frequencies + slot)
        x = tl.where(times > 1, x - penalty, x) + tl.load(bias + slot * VOCAB + token, live, 0.0)
    temperature = tl.load(temperatures + slot)
    x = tl.div_rn(tl.where(x < _INF, x, -_INF), tl.where(temperature > 0, temperature, 1.0))
    tl.store(scores + chunk * _CHUNK + tl.arange(0, _CHUNK), x)
    groups: constexpr = _CHUNK // GROUP
    tl.store(maxima + chunk * groups + tl.arange(0, groups), tl.max(x.reshape(groups, GROUP), 1))


@jit
def _hash(key: Value, counter: Value) -> Value:
    z = key + (counter + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


@jit
def noise(seed: Value, position: Value, token: Value) -> Value:
    """`reference.noise` in float32. A small uniform makes a large noise, so it goes through a series."""
    bits = _hash(_hash(_hash(seed.to(tl.uint64, bitcast=True), 0 * position), position), token)
    uniform = tl.minimum(((bits >> 12).to(tl.int64).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    series = uniform * tl.fma(uniform, tl.fma(uniform, tl.fma(uniform, 0.25, 1 / 3), 0.5), 1.0)
    return -tl.log(tl.where(uniform < 2.0**-5, series, -tl.log(1 - uniform)))


@kernel()
def _race(
    scores: Pointer, bars: Pointer, bests: Pointer, winners: Pointer,
    outputs: Pointer, slots: Pointer, positions: Pointer, temperatures: Pointer, seeds: Pointer, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    chunk = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    token = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    row = tl.load(outputs + tl.program_id(0))
    slot = tl.maximum(tl.load(slots + row), 0)
    x = tl.load(scores + chunk * _CHUNK + tl.arange(0, _CHUNK))
    if tl.load(temperatures + slot) > 0:
        noisy = x + noise(tl.load(seeds + slot), tl.load(positions + row), token)
        x = tl.where(x >= tl.load(bars + tl.program_id(0)), noisy, -_INF)
    best = tl.max(x)
    tl.store(bests + chunk, best)
    tl.store(winners + chunk, tl.min(tl.where(x == best, token, 2**30)))


@kernel()
def _decide(
    logits: Pointer, stride: Value, peaks: Pointer, masses: Pointer, bests: Pointer, winners: Pointer,
    tokens: Pointer, logprobs: Pointer, normalisers: Pointer, CHUNKS: constexpr, BLOCK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    output, there = tl.program_id(0), tl.arange(0, BLOCK) < CHUNKS
    chunk = output * CHUNKS + tl.arange(0, BLOCK)
    chunk_peaks, chunk_bests = tl.load(peaks + chunk, there, -_INF), tl.load(bests + chunk, there, -_INF)
    peak = tl.max(chunk_peaks)
    normaliser = peak + tl.log(tl.sum(tl.load(masses + chunk, there, 0.0) * tl.exp(chunk_peaks - peak)))
    token = tl.min(tl.load(winners + chunk, there & (chunk_bests == tl.max(chunk_bests)), 2**30))
    sound = (tl.abs(normaliser) < _INF) & (token < 2**30)
    tl.store(tokens + output, tl.where(sound, token, -1))
    tl.store(logprobs + output, tl.load(logits + output * stride + token, sound, 0.0) - normaliser)
    tl.store(normalisers + output, normaliser)

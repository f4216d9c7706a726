"""This family's kernels on a GPU. Each has one launch setting, since that fixes the order of its sums."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.gpu.launch import Pointer, Value, await_inputs, cdiv, jit, kernel
from lanewise.core.kernels.gpu.rows import load_chunks, sigmoid, silu, softplus, store_operand
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.state.kinds import Pool
from lanewise.families.qwen35.kernels import recurrence as in_cuda
from lanewise.families.qwen35.kernels.interface import CHUNK, Delta, Kernels

_HEADS = constexpr(4)  # that one program convolves
# A block of the state: four threads to a value, and four keys to a thread. More threads to a value are no faster.
_VALUES, _KEYS = constexpr(8), constexpr(16)
_STAGES = constexpr(4)
_CROWD = constexpr(256)  # rows, beyond which this many programs fill the card


class GpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, GpuOps)
        self._ops, self._chip = ops, ops.chip

    def lag(self, delta: Delta) -> int:
        return CHUNK - 1 if in_cuda.suits(self._chip, delta) else 0

    def delta_steps(
        self, qkv: Tensor, alpha: Tensor, beta: Tensor, delta: Delta, conv_inputs: Pool, trail: Pool, layout: Layout
    ) -> Tensor:
        steps = self._ops.empty(len(qkv), delta.step_width)
        self._chip(
            _delta_steps, (len(qkv), cdiv(delta.channels // delta.size, _HEADS.value)),
            qkv, qkv.stride(0), alpha, alpha.stride(0), beta, beta.stride(0), delta.conv, delta.a, delta.dt_bias,
            steps, conv_inputs.data, conv_inputs.base, trail.data,
            layout.slots, layout.positions, layout.depths, layout.lineages, layout.notes, layout.ancestors,
            delta.key_heads, delta.value_heads, delta.size, len(delta.conv), delta.step_width,
            warps=4,
        )  # fmt: skip
        return steps

    def delta_recur(self, steps: Tensor, delta: Delta, recurrence: Pool, trail: Pool, layout: Layout) -> Tensor:
        out = self._ops.empty(len(steps), delta.value_heads * delta.size)
        if in_cuda.suits(self._chip, delta):
            in_cuda.recur(self._chip, steps, delta, recurrence, trail, layout, out)
            return out
        self._chip(
            _delta_recur, (delta.size // _VALUES.value, delta.value_heads, len(layout.window_firsts)),
            steps, out, recurrence.data, trail.data, trail.base, trail.span,
            layout.window_firsts, layout.window_sizes, layout.window_certain, layout.window_behind,
            layout.slots, layout.positions, layout.depths, layout.lineages, layout.run_ends, layout.ancestors,
            delta.key_heads, delta.value_heads, delta.size, delta.step_width, warps=1,
        )  # fmt: skip
        return out

    def gated_norm(self, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Operand:
        return self._ops.gated(_gated_norm, x, z, z.stride(0), weight, eps, len(weight))


@kernel("conv_base")
def _delta_steps(
    qkv: Pointer, stride: Value, alphas: Pointer, alpha_stride: Value, betas: Pointer, beta_stride: Value,
    conv: Pointer, a: Pointer, dt_bias: Pointer, steps: Pointer, conv_inputs: Pointer, conv_base: Value, trail: Pointer,
    slots: Pointer, positions: Pointer, depths: Pointer, lineages: Pointer, notes: Pointer, ancestors: Pointer,
    KEY_HEADS: constexpr, VALUE_HEADS: constexpr, SIZE: constexpr, TAPS: constexpr, WIDTH: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """A program takes a few heads of one row, and reads only that row's own path. Neighbours share their taps."""
    channels: constexpr = (2 * KEY_HEADS + VALUE_HEADS) * SIZE
    row, head = tl.program_id(0), tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    channel = head[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    inside = channel < channels
    slot, position, depth = tl.load(slots + row), tl.load(positions + row), tl.load(depths + row)
    lineage, note = tl.load(lineages + row), tl.load(notes + row)

    value_head = head - 2 * KEY_HEADS
    gated = (value_head >= 0) & (value_head < VALUE_HEADS)
    bias, gain = tl.load(dt_bias + value_head, gated, 0.0), tl.load(a + value_head, gated, 0.0)
    taps: Value = ()
    for back in tl.static_range(TAPS - 1, 0, -1):
        committed = conv_inputs + (conv_base + slot * (TAPS - 1) + (position - back) % (TAPS - 1)) * channels
        remembered = tl.load(committed + channel, inside & (depth < back) & (position >= back), 0.0)
        ancestor = tl.load(ancestors + lineage + depth - back, depth >= back, 0)
        taps += ((tl.load(conv + (TAPS - 1 - back) * channels + channel, inside, 0.0), remembered, ancestor),)
    last_tap = tl.load(conv + (TAPS - 1) * channels + channel, inside, 0.0)
    await_inputs(PTX, tl.num_programs(0) <= _CROWD)  # or the recurrence would pile onto the first processors to be free

    own, total = tl.load(qkv + row * stride + channel, inside, 0.0), tl.zeros((_HEADS, SIZE), tl.float32)
    rate = tl.load(alphas + row * alpha_stride + value_head, gated, 0.0) + bias
    beta = sigmoid(tl.load(betas + row * beta_stride + value_head, gated, 0.0))
    for index in tl.static_range(TAPS - 1):
        tap, remembered, ancestor = taps[index]
        fresh = depth >= TAPS - 1 - index  # Triton 3.6 cannot compile a choice between two pointers for AMD
        earlier = tl.where(fresh, tl.load(qkv + ancestor * stride + channel, inside & fresh, 0.0), remembered)
        total = tl.fma(earlier, tap, total)
    x = silu(tl.fma(own, last_tap, total))
    unit = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)
    x *= tl.where(head < KEY_HEADS, unit * SIZE**-0.5, tl.where(head < 2 * KEY_HEADS, unit, 1.0))[:, None]
    decay = tl.exp(gain * softplus(rate))

    tl.store(conv_inputs + note * channels + channel, own, inside & (note >= 0))
    for copy in tl.static_range(2):
        step, wanted = (trail + note * WIDTH, note >= 0) if copy else (steps + row * WIDTH, True)
        tl.store(step + channel, x, inside & wanted)
        tl.store(step + channels + value_head, decay, gated & wanted)
        tl.store(step + channels + VALUE_HEADS + value_head, beta, gated & wanted)


@jit
def _blocks(x: Value) -> Value:
    """The blocks [1, _KEYS] of x [blocks, 1, _KEYS]. This moves no data."""
    if x.shape[0] == 1:
        return (x.reshape(1, _KEYS),)
    else:
        early, late = x.reshape(2, x.shape[0] // 2, 1, _KEYS).permute(1, 2, 3, 0).split()
        return _blocks(early) + _blocks(late)


@jit
def _recall(state: Value, keys: Value) -> Value:
    total = state[0] * keys[0]
    for block in tl.static_range(1, len(state)):
        total = tl.fma(state[block], keys[block], total)
    return tl.sum(total, 1)


@jit
def _advance(state: Value, step: Pointer, at: Value) -> Value:
    """One step, for some values of one head. The state is in blocks, so that most of each sum stays within a thread."""
    q_at, k_at, v_at, decay_at, beta_at = at
    keys, decay = _blocks(tl.load(step + k_at)), tl.load(step + decay_at)
    change = (tl.fma(_recall(state, keys), -decay, tl.load(step + v_at)) * tl.load(step + beta_at))[:, None]
    updated: Value = ()
    for block in tl.static_range(len(state)):
        updated += (tl.fma(change, keys[block], state[block] * decay),)
    return updated, _recall(updated, _blocks(tl.load(step + q_at)))


@kernel("trail_base", "trail_span")
def _delta_recur(
    steps: Pointer, out: Pointer, states: Pointer, trail: Pointer, trail_base: Value, trail_span: Value,
    window_firsts: Pointer, window_sizes: Pointer, window_certain: Pointer, window_behind: Pointer, slots: Pointer,
    positions: Pointer, depths: Pointer, lineages: Pointer, run_ends: Pointer, ancestors: Pointer,
    KEY_HEADS: constexpr, VALUE_HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """Replayed, certain and drafted rows all take the one serial step, each from its parent's state."""
    head, window = tl.program_id(1), tl.program_id(2)
    first, size = tl.load(window_firsts + window), tl.load(window_sizes + window)
    certain, behind = tl.load(window_certain + window), tl.load(window_behind + window)
    if size > 0:
        slot, committed = tl.load(slots + first), tl.load(positions + first)
        first_value = head * SIZE + tl.program_id(0) * _VALUES
        value = first_value + tl.arange(0, _VALUES)
        q_at = head % KEY_HEADS * SIZE + tl.arange(0, SIZE // _KEYS)[:, None, None] * _KEYS + tl.arange(0, _KEYS)
        decay_at = (2 * KEY_HEADS + VALUE_HEADS) * SIZE + head
        at = (q_at, q_at + KEY_HEADS * SIZE, 2 * KEY_HEADS * SIZE + value, decay_at, decay_at + VALUE_HEADS)
        within = tl.arange(0, _VALUES)[:, None] * _KEYS + tl.arange(0, _KEYS)
        stored = states + (slot * VALUE_HEADS * SIZE + first_value) * SIZE + within
        state: Value = ()
        for block in tl.static_range(SIZE // _KEYS):
            state += (tl.load(stored + block * _VALUES * _KEYS),)

        for position in tl.range(committed - behind, committed, num_stages=_STAGES):
            state, _ = _advance(state, trail + (trail_base + slot * trail_span + position % trail_span) * WIDTH, at)
        await_inputs(PTX)
        for row in tl.range(first, first + certain, num_stages=3, loop_unroll_factor=4):
            state, read = _advance(state, steps + row * WIDTH, at)
            tl.store(out + row * VALUE_HEADS * SIZE + value, read)
        for block in tl.static_range(len(state)):
            tl.store(stored + block * _VALUES * _KEYS, state[block])

        run = first + certain
        while run < first + size:
            path, lineage, run = state, tl.load(lineages + run), tl.load(run_ends + run)
            for depth in tl.range(certain, tl.load(depths + run - 1) + 1, num_stages=_STAGES):
                draft = tl.load(ancestors + lineage + depth)
                path, guess = _advance(path, steps + draft * WIDTH, at)
                tl.store(out + draft * VALUE_HEADS * SIZE + value, guess)
    await_inputs(PTX)


@kernel()
def _gated_norm(
    values: Pointer, scales: Pointer, x: Pointer, stride: Value, z: Pointer, z_stride: Value, weight: Pointer,
    eps: Value, SIZE: constexpr, WIDTH: constexpr, CHUNK: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    weights = tl.load(weight + tl.arange(0, CHUNK) % SIZE)
    await_inputs(PTX)
    chunks = load_chunks(x + tl.program_id(0) * stride, WIDTH, CHUNK)
    gates = load_chunks(z + tl.program_id(0) * z_stride, WIDTH, CHUNK)
    gated: Value = ()
    for index in tl.static_range(len(chunks)):
        heads = chunks[index].reshape(CHUNK // SIZE, SIZE)
        normed = heads * tl.rsqrt(tl.sum(heads * heads, 1) / SIZE + eps)[:, None]
        gated += (normed.reshape(CHUNK) * weights * silu(gates[index]),)
    store_operand(values, scales, gated, WIDTH, CHUNK)


KERNELS = GpuKernels

"""The shared operations, on a GPU."""

import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
import triton
from torch import Tensor

from lanewise.core.kernels.card import KERNEL_BYTES, Card
from lanewise.core.kernels.exchange import Exchange, Pieces, Step
from lanewise.core.kernels.gpu import attention as attending
from lanewise.core.kernels.gpu import (
    clamps,
    convolution,
    copies,
    draws,
    experts,
    formats,
    gathers,
    heads,
    matmul,
    residuals,
    rows,
)
from lanewise.core.kernels.gpu.hopper import matmul as streamed
from lanewise.core.kernels.gpu.hopper import narrow, segments, shares
from lanewise.core.kernels.gpu.launch import Chip, Kernel, cdiv
from lanewise.core.kernels.gpu.lookahead import Lookahead, Sequel
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.gpu.tiles import segment_columns, tile_for
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Draws, DrawTables, Matrix, Operand, Ops, Router, Routes, T
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.state.kinds import Pool
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.matrices import Experts, Packed

_ROUNDING_BYTES = 128 << 20  # what the allocator rounds up
_SLOW_ROUND_S = 30.0  # with experts on the host, or a kernel still to compile
_CAPTURING = threading.Lock()


class GpuOps(Ops):
    kind = "gpu"
    compilers = ("triton", "cuda-bindings")
    has_card = shares_scratch = True
    scorer_rows = 4096
    cache_type = torch.float16
    buckets = (1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 192, 256)
    wide_buckets = (384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)  # whole tiles, so padding adds little
    warm_rows = (*buckets, 257, 641)
    prompt_rows = 2048
    mixed_rows = 512
    draft_rows = 128
    streams = 32
    attention_bytes = attending.PARTIAL_BYTES
    runtime_bytes = KERNEL_BYTES + _ROUNDING_BYTES + attention_bytes  # all recordings share the last
    in_host_memory = False

    def __init__(self, device: torch.device, chip: Chip | None = None) -> None:
        super().__init__(device)
        self.chip = chip or _chip_of(device)
        self._tickets = torch.zeros(1 << 16, dtype=torch.int32, device=device)
        self._lookahead: Lookahead | None = None
        self._hardware = "no card"  # as when kernels are only compiled, or interpreted
        if device.type == "cuda":
            self._hardware = torch.cuda.get_device_name(device)
            self._graph_pool, self._capture_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
            self._card = Card(device)
            self.in_host_memory = self._card.integrated
        if self.chip.ptx == 90 and not self.chip.runs_cuda:  # other kernels then run, with other bits and state
            self._hardware += " without NVRTC"

    @classmethod
    def on(cls, device: torch.device) -> "GpuOps":
        torch.cuda.set_device(device)
        return cls(device)

    @property
    def hardware(self) -> str:
        return self._hardware

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def longest_round_s(self, rows: int, weight_bytes: int) -> float:
        return _SLOW_ROUND_S

    def loadable_bytes(self) -> int:
        return host_bytes() + (0 if self.in_host_memory else self.free_bytes())

    def _pack(self, stored: Stored, experts: int = 1) -> Packed:
        return formats.pack(stored, experts)

    def _peak(self, stored: Stored) -> float:
        return formats.peak_of(stored)

    def _between_kernels(self, step: Step) -> None:
        step()
        self.chip.launches += 1

    def _joined_operand(self, exchange: Exchange, own: Operand, pieces: Pieces | None) -> Operand:
        if not pieces:
            return self._rounded(own)
        if own.scales is None:
            suited = gathers.suits(pieces)
            return gathers.operand(self.chip, pieces) if suited else self._rounded(Operand(exchange.join(pieces)))
        if not own.fixed_scale:
            raise TypeError("an operand that ranks gather must come from GpuOps.gated, which leaves it unrounded")
        values, padding = exchange.join(pieces), -pieces.width % STEP.value
        return Operand(torch.nn.functional.pad(values, (0, padding)) if padding else values, own.scales)

    def _joined(self, exchange: Exchange, pieces: Pieces, weights: Matrix) -> Tensor:
        if pieces.in_order or not gathers.suits(pieces):
            return exchange.join(pieces)
        lookahead = None if isinstance(weights, Experts) else self._lookahead
        out, normed = gathers.in_order(self.chip, pieces, lookahead.norm_after(weights) if lookahead else None)
        if lookahead:
            lookahead.multiplied(weights, out, self.chip.launches, normed)
        return out

    def _rounded(self, x: Operand) -> Operand:
        return rows.make_operand(self.chip, rows.plain, x.values) if x.scales is None else x

    def gated(self, producer: Kernel, x: Tensor, *args: object) -> Operand:
        """`make_operand` for a kernel that works on each head or column alone, and so may get only a rank's."""
        return (rows.make_unrounded if self.exchange else rows.make_operand)(self.chip, producer, x, *args)

    def _product(self, x: Operand, weights: Matrix, residual: Tensor | None) -> Tensor:
        if plan := narrow.plan_for_matrix(self.chip, weights, len(x.values)):
            return self._narrow_matmul(plan, x, residual)
        if shares.rows_taken(self.chip, weights, len(x.values)) == len(x.values):
            return self._streamed_matmul(x, weights, residual)
        if self._lookahead:
            self._lookahead.interrupt()
        out, sizes = self.empty(len(x.values), weights.rows), [part.rows for part in weights.parts]
        pieces = [None] * len(sizes) if residual is None else residual.split_with_sizes(sizes, 1)
        for part, added, columns in zip(weights.parts, pieces, out.split_with_sizes(sizes, 1), strict=True):
            self._matmul(x, part, added, columns, self._segment(weights))
        return out

    def _narrow_matmul(self, plan: narrow.Plan, x: Operand, residual: Tensor | None) -> Tensor:
        if self._lookahead:  # the matmul before it prefetches these weights, but this one prefetches none
            self._lookahead.sequel(plan.weights)
            self._lookahead.interrupt()
        narrow.matmul(self.chip, plan, x, residual, out := self.empty(plan.rows, plan.weights.rows))
        return out

    def _streamed_matmul(self, x: Operand, weights: Matrix, residual: Tensor | None) -> Tensor:
        sequel = self._lookahead.sequel(weights) if self._lookahead else Sequel()
        out, count, normed = self.empty(len(x.values), weights.rows), shares.segments_of(weights), None
        if count == 1:
            streamed.matmul(self.chip, x, weights, residual, out[None], sequel.weights)
        else:
            streamed.matmul(self.chip, x, weights, None, sums := self.empty(count, *out.shape), sequel.weights)
            if sequel.norm and not weights.gather and segments.can_norm(residual, out):
                normed = segments.add_and_norm(self.chip, sums, x, weights, residual, out, *sequel.norm)
            else:
                segments.add(self.chip, sums, x, weights, residual, out)
        if self._lookahead:
            self._lookahead.multiplied(weights, out, self.chip.launches, normed)
        return out

    def _matmul(
        self, x: Operand, weights: Packed, residual: Tensor | None, out: Tensor, segment: int | None = None
    ) -> None:
        matmul.matmul(self.chip, x, weights, residual, out, self._tickets, segment)

    def _segment(self, weights: Matrix) -> int | None:
        """The columns of a segment, if they are the streamed matmul's."""
        return shares.segment_steps(weights) * int(STEP.value) if shares.suits(self.chip, weights) else None

    def _expert_matmul(self, x: Operand, weights: Packed, routes: Routes, out: Tensor) -> None:
        if self._lookahead:
            self._lookahead.interrupt()
        on_card = weights.tensors[0].device == out.device  # over the bus, Triton's kernel is twice as fast
        if on_card and (plan := narrow.plan_for_experts(self.chip, Matrix((weights,), (weights.rows,)), routes)):
            narrow.expert_matmul(self.chip, plan, x, routes, out)
        else:
            experts.matmul(self.chip, x, weights, routes, out)

    def route(self, logits: Tensor, router: Router, slots: Tensor, tokens: Tensor | None = None) -> Routes:
        return experts.route(self.chip, logits, router, slots, tokens, self._tickets)

    def combine(
        self,
        y: Tensor,
        routes: Routes,
        residual: Tensor,
        gated: tuple[Tensor, Tensor] | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        return experts.combine(self.chip, y, routes, residual, gated, biases)

    def _embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        out = self.empty(len(tokens), table.columns)
        matmul.embed(self.chip, table.parts[0], tokens, out)
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self.empty(len(rows), x.shape[1])
        copies.take(self.chip, x, rows, out)
        return out

    def operand(self, x: Tensor) -> Operand:
        return Operand(x) if self.exchange else rows.make_operand(self.chip, rows.plain, x)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        ready = self._lookahead and self._lookahead.normed(x, weight, eps, self.chip.launches)
        return ready or rows.make_operand(self.chip, rows.norm, x, weight, eps)

    def add_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
        return residuals.add_norm(self.chip, residual, x, weight, eps, scale)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return residuals.add(self.chip, x, y)

    def deflect(self, x: Tensor, direction: Tensor, scale: float) -> Tensor:
        return residuals.deflect(self.chip, x, direction, scale)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return residuals.soft_cap(self.chip, x, cap)

    def geglu(self, gate: Tensor, up: Tensor) -> Operand:
        return self.gated(rows.geglu, gate, up, up.stride(0))

    def swiglu(self, gate: Tensor, up: Tensor) -> Operand:
        return self.gated(rows.swiglu, gate, up, up.stride(0))

    def clamped_swiglu(self, gate: Tensor, up: Tensor, limit: float) -> Operand:
        return clamps.clamped_swiglu(self.chip, gate, up, limit)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Operand:
        return self.gated(rows.sigmoid_gate, x, gate, *gate.stride()[:2], gate.shape[2])

    def convolve(
        self, x: Operand, taps: Tensor, changes: Tensor, depths: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        out = self.empty(len(x.values), taps.shape[1])
        convolution.convolve(self.chip, self._rounded(x), taps, changes, depths, residual, out)
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        attention = attention.for_cache(cache)
        queries = heads.prepare_heads(self.chip, q, k, v, attention, cache, layout)
        return attending.attend(self.chip, queries, k.shape[1], attention, cache, layout)

    def attend_again(self, q: Tensor, kv_heads: int, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        attention, unread = attention.for_cache(cache), q[:, :kv_heads]
        queries = heads.prepare_heads(self.chip, q, unread, unread, attention, cache, layout, writes=False)
        return attending.attend(self.chip, queries, kv_heads, attention, cache, layout)

    def remember(self, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> None:
        heads.prepare_heads(self.chip, k[:, :0], k, v, attention.for_cache(cache), cache, layout)

    def draw(self, logits: Tensor, tables: DrawTables, layout: Layout) -> Draws:
        return draws.draw(self.chip, logits, tables, layout)

    def move(self, data: Tensor, moves: Tensor) -> None:
        copies.move(self.chip, data, moves)

    def compiling(self) -> AbstractContextManager[None]:
        return self.chip.compiling()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        with torch.cuda.device(self.device), self.foreseeing(work):  # a replay finds its own device
            work()  # kernels cannot be compiled during a capture
            graph = torch.cuda.CUDAGraph()
            with _undisturbed(), torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
                result = work()
        return result, graph.replay

    @contextmanager
    def recording_apart(self) -> Iterator[None]:
        shared, self._graph_pool = self._graph_pool, torch.cuda.graph_pool_handle()
        try:
            yield
        finally:
            self._graph_pool = shared

    @contextmanager
    def foreseeing(self, work: Callable[[], object]) -> Iterator[None]:
        """Run `work` once, to learn which norm and which weights follow each matmul. Within this, that is used."""
        self._lookahead = Lookahead()
        try:
            if self.chip.ptx == 90:
                work()
                self._lookahead.interrupt()
            yield
        finally:
            self._lookahead = None

    def cap(self, nbytes: int) -> None:
        self._card.cap(nbytes)
        self.name = f"{self.device} under --gpu-memory {nbytes / 2**30:g}"

    def set_aside(self, nbytes: int) -> None:
        self._card.set_aside(nbytes)

    def free_bytes(self) -> int:
        return self._card.free_bytes()

    def scratch_bytes(self, weights: Matrix, rows: int) -> int:
        if isinstance(weights, Experts):
            return 4 * rows * weights.count  # the router's lists
        taken, count = shares.rows_taken(self.chip, weights, rows), shares.segments_of(weights)
        sums, left = 4 * count * taken * weights.rows * (count > 1), weights.parts if taken < rows else ()
        return max([sums, *(self._part_scratch_bytes(part, rows, self._segment(weights)) for part in left)])

    def _part_scratch_bytes(self, part: Packed, rows: int, segment: int | None) -> int:
        """A wide round may have a float16 copy, and a narrower one the sums of each segment."""
        count = cdiv(part.columns, segment or segment_columns(part, part.columns + -part.columns % STEP.value))
        split = bisect_left(range(1, rows + 1), True, key=lambda height: not tile_for(self.chip, part, height).split)
        tile = tile_for(self.chip, part, split)
        sums = 4 * count * (split + -split % tile.rows) * (part.rows + -part.rows % tile.weights) * (count > 1)
        return max(sums, 2 * part.rows * part.columns * tile_for(self.chip, part, rows).copy)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture is broken by the start of another, and by the collection of an old engine's graphs."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def _chip_of(device: torch.device) -> Chip:
    card = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["max_shared_mem"]
    ptx = 0 if torch.version.hip else 10 * card.major + card.minor
    return Chip(ptx, card.multi_processor_count, shared_bytes, index=device.index or 0)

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
from lanewise.core.kernels.gpu import attention as attending
from lanewise.core.kernels.gpu import clamps, convolution, copies, draws, experts, formats, heads, matmul, rows
from lanewise.core.kernels.gpu.launch import Chip
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.gpu.tiles import segment_columns, tile_for
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import (
    Attention,
    Draws,
    DrawTables,
    Experts,
    Matrix,
    Operand,
    Ops,
    Packed,
    Router,
    Routes,
    T,
)
from lanewise.core.state.kinds import Pool
from lanewise.core.weights.formats import Stored

_ROUNDING_BYTES = 128 << 20  # what the allocator rounds up
_CAPTURING = threading.Lock()


class GpuOps(Ops):
    kind = "gpu"
    cache_type = torch.float16
    buckets = (1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 192, 256)
    warm_rows = (*buckets, 257, 641)
    prompt_rows = 2048
    mixed_rows = 512
    draft_rows = 128
    runtime_bytes = KERNEL_BYTES + _ROUNDING_BYTES + 2 * attending.PARTIAL_BYTES
    in_host_memory = False

    def __init__(self, device: torch.device, chip: Chip | None = None) -> None:
        super().__init__(device)
        self.chip = chip or _chip_of(device)
        self._tickets = torch.zeros(1 << 16, dtype=torch.int32, device=device)
        if device.type == "cuda":
            self._graph_pool, self._capture_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
            self._card = Card(device)
            self.in_host_memory = self._card.integrated

    def _pack(self, stored: Stored, experts: int = 1) -> Packed:
        return formats.pack(stored, experts)

    def _matmul(self, x: Operand, weights: Packed, residual: Tensor | None, out: Tensor) -> None:
        matmul.matmul(self.chip, x, weights, residual, out, self._tickets)

    def _expert_matmul(self, x: Operand, weights: Packed, routes: Routes, out: Tensor) -> None:
        experts.matmul(self.chip, x, weights, routes, out)

    def route(self, logits: Tensor, router: Router, slots: Tensor, tokens: Tensor | None = None) -> Routes:
        return experts.route(self.chip, logits, router, slots, tokens, self._tickets)

    def combine(
        self, y: Tensor, routes: Routes, residual: Tensor, gated: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        return experts.combine(self.chip, y, routes, residual, gated)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        out = self.empty(len(tokens), table.columns)
        matmul.embed(self.chip, table.parts[0], tokens, out)
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self.empty(len(rows), x.shape[1])
        copies.take(self.chip, x, rows, out)
        return out

    def operand(self, x: Tensor) -> Operand:
        return rows.make_operand(self.chip, rows.plain, x)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        return rows.make_operand(self.chip, rows.norm, x, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Operand:
        return rows.make_operand(self.chip, rows.swiglu, gate, up, up.stride(0))

    def clamped_swiglu(self, gate: Tensor, up: Tensor, limit: float) -> Operand:
        return clamps.clamped_swiglu(self.chip, gate, up, limit)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Operand:
        return rows.make_operand(self.chip, rows.sigmoid_gate, x, gate, *gate.stride()[:2], gate.shape[2])

    def convolve(
        self, x: Operand, taps: Tensor, changes: Tensor, depths: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        out = self.empty(len(x.values), taps.shape[1])
        convolution.convolve(self.chip, x, taps, changes, depths, residual, out)
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        queries = heads.prepare_heads(self.chip, q, k, v, attention, cache, layout)
        return attending.attend(self.chip, queries, k.shape[1], attention, cache, layout)

    def remember(self, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> None:
        heads.prepare_heads(self.chip, k[:, :0], k, v, attention, cache, layout)

    def draw(self, logits: Tensor, tables: DrawTables, layout: Layout) -> Draws:
        return draws.draw(self.chip, logits, tables, layout)

    def move(self, data: Tensor, moves: Tensor) -> None:
        copies.move(self.chip, data, moves)

    def compiling(self) -> AbstractContextManager[None]:
        return self.chip.compiling()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        with torch.cuda.device(self.device):  # a replay finds its own device
            work()  # kernels cannot be compiled during a capture
            graph = torch.cuda.CUDAGraph()
            with _undisturbed(), torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
                result = work()
        return result, graph.replay

    def cap(self, nbytes: int) -> None:
        self._card.cap(nbytes)
        self.name = f"{self.device} under --gpu-memory {nbytes / 2**30:g}"

    def free_bytes(self) -> int:
        return self._card.free_bytes()

    def scratch_bytes(self, weights: Matrix, rows: int) -> int:
        if isinstance(weights, Experts):
            return 4 * rows * weights.count  # the router's lists
        return max(self._part_scratch_bytes(part, rows) for part in weights.parts)

    def _part_scratch_bytes(self, part: Packed, rows: int) -> int:
        """A wide round may have a float16 copy, and a narrower one the sums of each segment."""
        segments = -(-part.columns // segment_columns(part, part.columns + -part.columns % STEP.value))
        split = bisect_left(range(1, rows + 1), True, key=lambda count: not tile_for(self.chip, part, count).split)
        tile = tile_for(self.chip, part, split)
        sums = 4 * segments * (split + -split % tile.rows) * (part.rows + -part.rows % tile.weights) * (segments > 1)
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

"""The shared operations, as launches of CPU kernels."""

import platform
from collections.abc import Callable
from contextvars import ContextVar
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from lanewise.core.kernels.cpu import experts, panels, rowwise, sampler
from lanewise.core.kernels.cpu.attention import attend, rotate
from lanewise.core.kernels.cpu.decoders import LINEAR_DECODERS
from lanewise.core.kernels.cpu.kernel import Kernel
from lanewise.core.kernels.cpu.products import floats, integers
from lanewise.core.kernels.cpu.products.rounding import BLOCK, Rounded, part_count, round_rows
from lanewise.core.kernels.cpu.products.tasks import Groups, one_group, over_panels
from lanewise.core.kernels.cpu.team import Launch, shared_team
from lanewise.core.kernels.exchange import Step
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Draws, DrawTables, Matrix, Operand, Ops, Router, Routes
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.kernels.threads import default_threads
from lanewise.core.state.kinds import Pool
from lanewise.core.weights.formats import Format, Stored
from lanewise.core.weights.matrices import Packed

T = TypeVar("T")

_SLOW_CORE_BYTES_S = 5e9  # of weights, that one slow core applies to a row in a second
_TASKS_PER_THREAD = 8
_ROW_GAP = 16  # int32s after each rounded row, so that a tile's rows do not compete for one place in the cache
_NO_SCALES = torch.empty(0)

_recording: ContextVar[list[Launch | Step] | None] = ContextVar("recording", default=None)


class CpuOps(Ops):
    kind = "cpu"
    compilers = ("numba",)
    has_card = shares_scratch = False
    scorer_rows = 256
    cache_type = torch.float32
    buckets = (1, 2, 3, 4, 6, 8, 12, 16, 24)
    prompt_rows = 264
    mixed_rows = 48
    draft_rows = 32

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self.threads = threads or default_threads()
        self._team = shared_team(self.threads)

    @classmethod
    def on(cls, device: torch.device) -> "CpuOps":
        return cls(torch.get_num_threads())

    @property
    def hardware(self) -> str:
        facts = Path("/proc/cpuinfo")
        lines = facts.read_text().splitlines() if facts.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        return names[0] if names else platform.processor() or platform.machine()

    @property
    def hardware_in_use(self) -> str:
        return f"{self.hardware}, {self.threads} threads"

    def longest_round_s(self, rows: int, weight_bytes: int) -> float:
        return rows * weight_bytes / _SLOW_CORE_BYTES_S

    def loadable_bytes(self) -> int:
        return self.free_bytes()

    def launch(self, launch: Launch) -> None:
        """Run a kernel's tasks, or note them if this thread is recording."""
        if (noted := _recording.get()) is not None:
            noted.append(launch)
        else:
            self._team.prepare([launch])()

    def _between_kernels(self, step: Step) -> None:
        if (noted := _recording.get()) is not None:
            noted.append(step)
        else:
            step()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        noted: list[Launch | Step] = []
        token = _recording.set(noted)
        try:
            result = work()
        finally:
            _recording.reset(token)
        steps: list[Step] = []
        for in_torch, alike in groupby(noted, key=callable):
            run: list[Any] = list(alike)
            steps += run if in_torch else [self._team.prepare(run)]

        def replay() -> None:
            for step in steps:
                step()

        return result, replay

    def _pack(self, stored: Stored, experts: int = 1) -> Packed:
        transposed = panels.transpose(stored, _products(stored.format).unit_bytes(stored.format))
        return Packed(stored.format, stored.rows, stored.columns, (transposed,))

    def _matmul(self, x: Operand, weights: Packed, residual: Tensor | None, out: Tensor) -> None:
        self._multiply(x.values, weights, residual, one_group(len(out)), out)

    def _expert_matmul(self, x: Operand, weights: Packed, routes: Routes, out: Tensor) -> None:
        self._multiply(x.values, weights, None, Groups(*routes.groups), out)

    def _multiply(self, x: Tensor, weights: Packed, residual: Tensor | None, groups: Groups, out: Tensor) -> None:
        (packed,), form, products = weights.tensors, weights.format, _products(weights.format)
        tile = products.tile_for(form, -(-len(out) // (len(groups.table) - 1)))
        kernel, fan = over_panels(products.product(form, tile)), len(out) // len(x)
        tasks = min(len(packed), self.threads * _TASKS_PER_THREAD)
        scales = weights.scale, _NO_SCALES if weights.expert_scales is None else weights.expert_scales
        for rows in self._rounded(x, weights) if form in LINEAR_DECODERS else [x]:
            added = (False, out) if residual is None else (True, residual)
            self.launch(Launch(kernel(tasks, rows, fan, packed, *scales, *added, groups, out), tasks))
            residual = out

    def _rounded(self, x: Tensor, weights: Packed) -> list[Rounded]:
        """The parts that add up to the rows, smallest first."""
        (rows, columns), parts = x.shape, list[Rounded]()
        group_size = LINEAR_DECODERS[weights.format].group_size
        for left in reversed(range(part_count(weights.whole_rows * columns))):
            pairs = self.empty(rows, columns // 2 + _ROW_GAP, dtype=torch.int32)[:, :-_ROW_GAP]
            parts.insert(0, Rounded(pairs, self.empty(rows, columns // BLOCK), self.empty(rows, columns // group_size)))
            rest = self.empty(rows if left else 0, columns)
            self.launch(Launch(round_rows(x, parts[0], rest), rows))
            x = rest
        return parts

    def route(self, logits: Tensor, router: Router, slots: Tensor, tokens: Tensor | None = None) -> Routes:
        (rows, count), bias = logits.shape, self.empty(0) if router.bias is None else router.bias
        chosen, weights = self.empty(rows, router.used, dtype=torch.int32), self.empty(rows, router.used)
        scratch, choose = self.empty(rows, 2, count), experts.route(router.score)
        listed = (chosen[:0], slots) if router.table is None else (router.table, tokens)
        scales = float(router.scale), self.empty(0) if router.gains is None else router.gains
        self.launch(Launch(choose(logits, bias, *listed, *scales, slots, scratch, chosen, weights), rows))
        order, table = chosen.new_empty(chosen.numel()), chosen.new_empty(1 + min(count, chosen.numel()), 3)
        self.launch(Launch(experts.group(chosen.flatten(), chosen.new_empty(count), order, table), 1))
        return Routes(chosen, weights, (order, table))

    def combine(
        self,
        y: Tensor,
        routes: Routes,
        residual: Tensor,
        gated: tuple[Tensor, Tensor] | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        out, shared = self.empty(*residual.shape), gated or (residual, residual)
        biases = out[:0] if biases is None else biases
        call = experts.combine(y, routes.experts, routes.weights, residual, bool(gated), *shared, biases, out)
        self.launch(Launch(call, len(out)))
        return out

    def _embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        (part,) = table.parts
        out = self.empty(len(tokens), table.columns)
        kernel = _products(part.format).embed(part.format)
        self.launch(Launch(kernel(*part.tensors, part.scale, tokens, out), len(out)))
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self.empty(len(rows), x.shape[1])
        self.launch(Launch(rowwise.take(x, rows, out), len(rows)))
        return out

    def operand(self, x: Tensor) -> Operand:
        return Operand(x)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Operand:
        return Operand(self.by_rows(rowwise.norm, x, weight, float(eps)))

    def by_rows(self, kernel: Kernel, x: Tensor, *arguments: object) -> Tensor:
        """The result of a kernel that takes (row, x, *arguments, out), where `out` has the shape of x."""
        out = self.empty(*x.shape)
        self.launch(Launch(kernel(x, *arguments, out), len(x)))
        return out

    def add_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
        return self.by_rows(rowwise.add_norm, residual, x, weight, float(eps), weight[:0] if scale is None else scale)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self.by_rows(rowwise.add, x, y)

    def deflect(self, x: Tensor, direction: Tensor, scale: float) -> Tensor:
        return self.by_rows(rowwise.deflect, x, direction, float(scale))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self.by_rows(rowwise.soft_cap, x, float(cap))

    def geglu(self, gate: Tensor, up: Tensor) -> Operand:
        return Operand(self.by_rows(rowwise.geglu, gate, up))

    def swiglu(self, gate: Tensor, up: Tensor) -> Operand:
        return Operand(self.by_rows(rowwise.swiglu, gate, up))

    def clamped_swiglu(self, gate: Tensor, up: Tensor, limit: float) -> Operand:
        return Operand(self.by_rows(rowwise.clamped_swiglu, gate, up, float(limit)))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Operand:
        return Operand(self.by_rows(rowwise.sigmoid_gate, x, gate))

    def convolve(
        self, x: Operand, taps: Tensor, changes: Tensor, depths: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        out = self.empty(*x.values.shape)
        added = out if residual is None else residual
        self.launch(Launch(rowwise.convolve(x.values, taps, changes, depths, added is residual, added, out), len(out)))
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        return self._attend(q, k, v, k.shape[1], attention.for_cache(cache), cache, layout)

    def attend_again(self, q: Tensor, kv_heads: int, attention: Attention, cache: Pool, layout: Layout) -> Tensor:
        return self._attend(q, q[:, :0], q[:, :0], kv_heads, attention.for_cache(cache), cache, layout)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, kv_heads: int, attention: Attention, cache: Pool, layout: Layout
    ) -> Tensor:
        queries, out = self.empty(*q.shape), self.empty(*q.shape)
        self.launch(rotate(q, k, v, attention, cache, layout, queries))
        self.launch(attend(queries, kv_heads, attention, cache, layout, out))
        return out.flatten(1)

    def remember(self, k: Tensor, v: Tensor, attention: Attention, cache: Pool, layout: Layout) -> None:
        no_queries = k[:, :0]
        self.launch(rotate(no_queries, k, v, attention.for_cache(cache), cache, layout, no_queries))

    def draw(self, logits: Tensor, tables: DrawTables, layout: Layout) -> Draws:
        outputs, vocab = logits.shape
        draws = Draws(self.empty(outputs, dtype=torch.int32), self.empty(outputs), self.empty(outputs))
        self.launch(Launch(sampler.draw(logits, tables, layout, self.empty(outputs, 2, vocab), draws), outputs))
        return draws

    def move(self, data: Tensor, moves: Tensor) -> None:
        self.launch(Launch(rowwise.move(data, moves), len(data)))

    def free_bytes(self) -> int:
        return host_bytes()


def _products(form: Format) -> ModuleType:
    return integers if form in LINEAR_DECODERS else floats

"""This family's kernels on the CPU. A task sees one row, and reads keys in the order of their positions."""

import torch
from torch import Tensor

from lanewise.core.kernels.cpu import CpuOps
from lanewise.core.kernels.cpu.team import Launch
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.state.kinds import Pool
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.families.deepseek4.kernels.cpu import attention, rowwise
from lanewise.families.deepseek4.kernels.interface import (
    COPIES,
    Attending,
    Compressed,
    Compressor,
    Head,
    Kernels,
    Mixing,
)


class CpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, CpuOps)
        self._ops = ops

    def gather(self, x: Tensor, logits: Tensor, mixing: Mixing, norm: Tensor | None, eps: float) -> Operand:
        out = self._ops.empty(len(x), x.shape[1] // COPIES)
        self._ops.launch(Launch(rowwise.gather(x, logits, mixing, self._or_empty(norm), float(eps), out), len(x)))
        return Operand(out)

    def spread(self, x: Tensor, y: Tensor, logits: Tensor, mixing: Mixing) -> Tensor:
        out = self._ops.empty(*x.shape)
        self._ops.launch(Launch(rowwise.spread(x, y, logits, mixing, out), len(x)))
        return out

    def turn(self, x: Tensor, head: Head, positions: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self._ops.empty(x.numel() // head.codec.size, head.codec.width(torch.float32))
        call = attention.turn(head.codec.bits)(x, self._whole(head), positions, out, out.view(torch.uint8))
        self._ops.launch(Launch(call, len(x)))
        return out

    def compress(self, x: Tensor, compressor: Compressor, pending: Pool, pages: Pool, layout: Layout) -> None:
        head, out = self._whole(compressor.head), pages.data
        call = attention.compress(head.codec.bits)(x, compressor.ape, head, pending, layout, out, out.view(torch.uint8))
        self._ops.launch(Launch(call, len(x)))

    def select(
        self, queries: Tensor, weights: Tensor, codec: Codec, keys: Compressed, count: int, layout: Layout
    ) -> Tensor:
        rows, pages = len(weights), keys.pages
        out, tasks = self._ops.empty(rows, count, dtype=torch.int32), min(rows, self._ops.threads)
        heads, scores = self._ops.empty(tasks, weights.shape[1], codec.size), self._ops.empty(tasks, count)
        call = attention.select(codec.bits)(
            queries, queries.view(torch.uint8), weights, codec, pages, pages.data.view(torch.uint8), keys.ratio, layout,
            heads, scores, out,
        )  # fmt: skip
        self._ops.launch(Launch(call, tasks))
        return out

    def attend(
        self, queries: Tensor, attending: Attending, window: Pool, compressed: Compressed | None, layout: Layout
    ) -> Operand:
        rows, heads, head = len(layout.slots), len(attending.sinks), self._whole(attending.head)
        pages, ratio = (compressed.pages, compressed.ratio) if compressed else (window, 0)
        chosen = compressed.chosen if compressed and compressed.chosen is not None else window.table[:, :0]
        out = self._ops.empty(rows, heads, head.codec.size)
        call = attention.attend(head.codec.bits)(
            queries.view(out.shape), head, attending.sinks, attending.causal, window, window.data.view(torch.uint8),
            pages, pages.data.view(torch.uint8), ratio, chosen, layout, out,
        )  # fmt: skip
        self._ops.launch(Launch(call, rows * -(-heads // attention.TASK_HEADS)))
        return Operand(out.view(rows * attending.groups, -1))

    def _or_empty(self, norm: Tensor | None) -> Tensor:
        return self._ops.empty(0) if norm is None else norm

    def _whole(self, head: Head) -> Head:
        """A kernel's arguments cannot be None."""
        return Head(head.codec, head.frequencies, self._or_empty(head.norm), float(head.eps))


KERNELS = CpuKernels

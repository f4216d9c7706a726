"""This family's kernels on a GPU. A program sees one row, and each kernel has one launch setting for a model."""

from torch import Tensor

from lanewise.core.kernels.gpu import GpuOps
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand, Ops
from lanewise.core.state.kinds import Pool
from lanewise.families.deepseek4.kernels.codecs import Codec
from lanewise.families.deepseek4.kernels.gpu import attention, heads, indexer, rowwise
from lanewise.families.deepseek4.kernels.interface import Attending, Compressed, Compressor, Head, Kernels, Mixing


class GpuKernels(Kernels):
    def __init__(self, ops: Ops) -> None:
        assert isinstance(ops, GpuOps)
        self._ops, self._chip = ops, ops.chip

    def gather(self, x: Tensor, logits: Tensor, mixing: Mixing, norm: Tensor | None, eps: float) -> Operand:
        return rowwise.gather(self._chip, x, logits, mixing, norm, eps)

    def spread(self, x: Tensor, y: Tensor, logits: Tensor, mixing: Mixing) -> Tensor:
        return rowwise.spread(self._chip, x, y, logits, mixing)

    def turn(self, x: Tensor, head: Head, positions: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            kind = self._ops.cache_type
            out = self._ops.empty(x.numel() // head.codec.size, head.codec.width(kind), dtype=kind)
        heads.turn(self._chip, x, head, positions, out)
        return out

    def compress(self, x: Tensor, compressor: Compressor, pending: Pool, pages: Pool, layout: Layout) -> None:
        heads.compress(self._chip, x, compressor, pending, pages, layout)

    def select(
        self, queries: Tensor, weights: Tensor, codec: Codec, keys: Compressed, count: int, layout: Layout
    ) -> Tensor:
        return indexer.select(self._chip, queries, weights, codec, keys, count, layout)

    def attend(
        self, queries: Tensor, attending: Attending, window: Pool, compressed: Compressed | None, layout: Layout
    ) -> Operand:
        return attention.attend(self._chip, queries, attending, window, compressed, layout)


KERNELS = GpuKernels

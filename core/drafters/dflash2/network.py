"""DFlash2's forward. It remembers the context just as a DFlash does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lanewise.core.drafters.dflash.network import DFlash, Layer
from lanewise.core.drafters.dflash2.selector import Selector
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix, Operand
from lanewise.core.state.kinds import Pools


@dataclass(frozen=True, eq=False)
class Convolution:
    """One on a sublayer's input and one on its output."""

    taps: Tensor  # [2, lags, width]
    projection: Matrix  # from a row to its changes of those taps, [2, lags, groups]


@dataclass(frozen=True, eq=False)
class DFlash2(DFlash):
    convolutions: Sequence[Sequence[Convolution]]  # of each layer's attention and feed-forward network
    selector: Selector

    def guess(self, layout: Layout, pools: Pools) -> Tensor:
        """Beside its logits, each row has its query for the selector: [outputs, vocab + rank]."""
        ops = self.ops
        x = ops.embed(self.embedding, layout.tokens)
        for index, layer in enumerate(self.layers):
            attn_conv, ffn_conv = self.convolutions[index]
            x = self._around(x, layer.attn_norm, attn_conv, partial(self._attention, index, layout, pools), layout)
            x = self._around(x, layer.ffn_norm, ffn_conv, partial(self._ffn, layer), layout)
        heads = self.output, self.selector.projection
        both = Matrix(tuple(part for head in heads for part in head.parts), tuple(head.rows for head in heads))
        return ops.matmul(ops.norm(ops.take(x, layout.outputs), self.output_norm, self.eps), both)

    def _around(
        self, x: Tensor, norm: Tensor, convolution: Convolution, sublayer: Callable[[Operand], Tensor], layout: Layout
    ) -> Tensor:
        ops, taps = self.ops, convolution.taps
        normed = ops.norm(x, norm, self.eps)
        changes = ops.matmul(normed, convolution.projection).view(len(x), *taps.shape[:2], -1)
        y = sublayer(ops.operand(ops.convolve(normed, taps[0], changes[:, 0], layout.depths)))
        return ops.convolve(ops.operand(y), taps[1], changes[:, 1], layout.depths, residual=x)

    def _attention(self, index: int, layout: Layout, pools: Pools, x: Operand) -> Tensor:
        ops, layer = self.ops, self.layers[index]
        q, k, v = self._heads(ops.matmul(x, layer.attn_qkv), layer.attn_qkv)
        mixed = ops.attend(q, k, v, layer.attention, pools[layer.cache, index], layout)
        return ops.matmul(ops.operand(mixed), layer.attn_output)

    def _ffn(self, layer: Layer, x: Operand) -> Tensor:
        gate, up = self.ops.matmul(x, layer.ffn_gate_up).chunk(2, 1)
        return self.ops.matmul(self.ops.swiglu(gate, up), layer.ffn_down)

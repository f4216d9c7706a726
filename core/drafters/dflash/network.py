"""DFlash's forward. The context is never run through the layers: each takes keys and values straight from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.models import BlockNetwork
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix
from lanewise.core.state.kinds import Pages, Pools, Ring


@dataclass(frozen=True, eq=False)
class Layer:
    attn_norm: Tensor
    attn_qkv: Matrix
    attention: Attention
    cache: Pages | Ring
    attn_output: Matrix
    ffn_norm: Tensor
    ffn_gate_up: Matrix
    ffn_down: Matrix


@dataclass(frozen=True, eq=False)
class DFlash(BlockNetwork):
    embedding: Matrix  # the target's, as is the next
    output: Matrix
    fc: Matrix
    hidden_norm: Tensor
    context_kv: Matrix  # every layer's attn_k, then every layer's attn_v: a second copy, for a single launch
    layers: Sequence[Layer]
    output_norm: Tensor
    head_size: int
    eps: float
    config: Config  # that it was built from

    def features(self, tapped: Tensor) -> Tensor:
        return mean_of_copies(tapped, len(self.taps), self.embedding.columns)

    def remember(self, features: Tensor, layout: Layout, pools: Pools) -> None:
        ops = self.ops
        context = ops.norm(ops.matmul(ops.operand(features), self.fc), self.hidden_norm, self.eps)
        heads = self._heads(ops.matmul(context, self.context_kv), self.context_kv)
        for index, layer in enumerate(self.layers):
            k, v = heads[index], heads[len(self.layers) + index]
            ops.remember(k, v, layer.attention, pools[layer.cache, index], layout)

    def guess(self, layout: Layout, pools: Pools) -> Tensor:
        ops = self.ops
        x = ops.embed(self.embedding, layout.tokens)
        for index, layer in enumerate(self.layers):
            q, k, v = self._heads(ops.matmul(ops.norm(x, layer.attn_norm, self.eps), layer.attn_qkv), layer.attn_qkv)
            mixed = ops.attend(q, k, v, layer.attention, pools[layer.cache, index], layout)
            x = ops.matmul(ops.operand(mixed), layer.attn_output, residual=x)

            gate, up = ops.matmul(ops.norm(x, layer.ffn_norm, self.eps), layer.ffn_gate_up).chunk(2, 1)
            x = ops.matmul(ops.swiglu(gate, up), layer.ffn_down, residual=x)
        return ops.matmul(ops.norm(ops.take(x, layout.outputs), self.output_norm, self.eps), self.output)

    def _heads(self, product: Tensor, projections: Matrix) -> list[Tensor]:
        """Each projection's share of the product, as [rows, heads, size]."""
        return [part.view(len(part), -1, self.head_size) for part in product.split_with_sizes(projections.sizes, 1)]


def mean_of_copies(tapped: Tensor, taps: int, width: int) -> Tensor:
    """[rows, taps * width]. Where a target carries several copies of its residual, a tap is their mean."""
    if tapped.shape[1] == taps * width:
        return tapped
    return tapped.view(len(tapped), taps, -1, width).mean(2).flatten(1)

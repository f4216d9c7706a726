"""Ripple: gated attention whose values remember the embedding, with a norm before and after each sublayer.

Layers pass on the residual h with the scaled embedding e beside it. Before the first, the two are one and the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Operand
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Pools, Ring
from lanewise.families.ricursive.kernels.interface import Kernels


@dataclass(frozen=True, eq=False)
class Block:
    attn_norm: Tensor
    value_shares: Tensor  # of e, and of the normed h, in what the values are made from
    attn_qk_gate: Matrix  # attn_q, attn_k and, if there is one, attn_gate
    attn_v: Matrix
    attention: Attention
    cache: Pages | Ring
    attn_output: Matrix
    post_attention_norm: Tensor
    ffn_norm: Tensor
    ffn_gate_up: Matrix
    clamp: float  # 0 for none
    ffn_down: Matrix
    post_ffw_norm: Tensor


@dataclass(frozen=True, eq=False)
class Ricursive(Model):
    residual_parts = (True, False)  # h and e

    blocks: Sequence[Block]
    scaled_embedding: Matrix  # the same tensors; drafters borrow the table without its scale
    output_norm: Tensor
    kernels: Kernels
    head_size: int
    eps: float

    def embed(self, layout: Layout) -> Tensor:
        return self.ops.embed(self.scaled_embedding, layout.tokens)

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        ops, kernels, block = self.ops, self.kernels, self.blocks[index]
        h, e = self.residual(x), x[:, -self.embedding.columns :]

        a, u = kernels.norm_and_mix(h, e, block.attn_norm, block.value_shares, self.eps)
        q, k, *gate = self._heads(a, block.attn_qk_gate)
        (v,) = self._heads(u, block.attn_v)
        o = ops.attend(q, k, v, block.attention, pools[block.cache, index], layout)
        y = ops.matmul(ops.sigmoid_gate(o, *gate) if gate else ops.operand(o), block.attn_output)
        h, f = kernels.add_and_norm(h, y, block.post_attention_norm, block.ffn_norm, self.eps)

        gates, ups = ops.matmul(f, block.ffn_gate_up).chunk(2, 1)
        hidden = ops.clamped_swiglu(gates, ups, block.clamp) if block.clamp else ops.swiglu(gates, ups)
        return kernels.add_and_carry(h, ops.matmul(hidden, block.ffn_down), e, block.post_ffw_norm, self.eps)

    def residual(self, x: Tensor) -> Tensor:
        return x[:, : self.embedding.columns]

    def head(self, x: Tensor) -> Tensor:
        return self.ops.matmul(self.ops.norm(self.residual(x), self.output_norm, self.eps), self.output)

    def _heads(self, x: Operand, projections: Matrix) -> list[Tensor]:
        """Each projection of x, as [rows, heads, size]."""
        parts = self.ops.matmul(x, projections).split_with_sizes(projections.sizes, 1)
        return [part.view(len(part), -1, self.head_size) for part in parts]

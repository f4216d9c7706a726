"""The plain decoder's forward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Operand
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Pool, Pools, Ring

Activation = Literal["swiglu", "geglu"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    attn_norm: Tensor
    attn_qkv: Matrix
    attention: Attention
    cache: Pages | Ring
    attn_output: Matrix
    attn_post_norm: Tensor | None = None
    ffn_norm: Tensor
    ffn_gate_up: Matrix
    ffn_down: Matrix
    ffn_post_norm: Tensor | None = None


@dataclass(frozen=True, eq=False)
class PlainDecoder(Model):
    """The forward. `attend` and `feed_forward` each return the residual with their own result added."""

    residual_parts = (True,)

    blocks: Sequence[Block]
    output_norm: Tensor
    head_size: int
    eps: float
    activation: Activation
    logit_cap: float

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        block = self.blocks[index]
        return self.feed_forward(block, self.attend(block, x, layout, pools[block.cache, index]))

    def attend(self, block: Block, x: Tensor, layout: Layout, cache: Pool) -> Tensor:
        ops = self.ops
        qkv = ops.matmul(ops.norm(x, block.attn_norm, self.eps), block.attn_qkv)
        q, k, v = (part.view(len(part), -1, self.head_size) for part in qkv.split_with_sizes(block.attn_qkv.sizes, 1))
        mixed = ops.attend(q, k, v, block.attention, cache, layout)
        return self._added(x, ops.operand(mixed), block.attn_output, block.attn_post_norm)

    def feed_forward(self, block: Block, x: Tensor) -> Tensor:
        ops = self.ops
        gate, up = ops.matmul(ops.norm(x, block.ffn_norm, self.eps), block.ffn_gate_up).chunk(2, 1)
        return self._added(x, self.gated(gate, up), block.ffn_down, block.ffn_post_norm)

    def gated(self, gate: Tensor, up: Tensor) -> Operand:
        return self.ops.geglu(gate, up) if self.activation == "geglu" else self.ops.swiglu(gate, up)

    def head(self, x: Tensor) -> Tensor:
        logits = self.ops.matmul(self.ops.norm(x, self.output_norm, self.eps), self.output)
        return self.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def _added(self, residual: Tensor, x: Operand, weights: Matrix, post_norm: Tensor | None) -> Tensor:
        if post_norm is None:
            return self.ops.matmul(x, weights, residual)
        return self.ops.add_norm(residual, self.ops.matmul(x, weights), post_norm, self.eps)

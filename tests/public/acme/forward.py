"""Acme: pre-norm blocks of attention, with a norm on each query and key head, and a SwiGLU network."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Pools, Ring


@dataclass(frozen=True, eq=False)
class Block:
    attn_norm: Tensor
    attn_qkv: Matrix
    attention: Attention
    attn_output: Matrix
    ffn_norm: Tensor
    ffn_gate_up: Matrix
    ffn_down: Matrix


@dataclass(frozen=True, eq=False)
class Acme(Model):
    blocks: Sequence[Block]
    output_norm: Tensor
    cache: Pages | Ring
    head_size: int
    eps: float

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        ops, block = self.ops, self.blocks[index]
        qkv = ops.matmul(ops.norm(x, block.attn_norm, self.eps), block.attn_qkv)
        q, k, v = (part.view(len(part), -1, self.head_size) for part in qkv.split_with_sizes(block.attn_qkv.sizes, 1))
        mixed = ops.attend(q, k, v, block.attention, pools[self.cache, index], layout)
        x = ops.matmul(ops.operand(mixed), block.attn_output, residual=x)

        gate, up = ops.matmul(ops.norm(x, block.ffn_norm, self.eps), block.ffn_gate_up).chunk(2, 1)
        return ops.matmul(ops.swiglu(gate, up), block.ffn_down, residual=x)

    def head(self, x: Tensor) -> Tensor:
        return self.ops.matmul(self.ops.norm(x, self.output_norm, self.eps), self.output)

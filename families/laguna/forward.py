"""Laguna: gated attention, full or sliding, and after the first blocks a mixture of experts beside a shared one."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Operand, Router
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Pools, Ring
from lanewise.core.weights.matrices import Experts
from lanewise.families.laguna.kernels.interface import Kernels


@dataclass(frozen=True, eq=False)
class Dense:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False)
class Sparse:
    inputs: Matrix  # ffn_gate_inp, ffn_gate_shexp, ffn_up_shexp
    router: Router
    gate_up_exps: Experts
    down_exps: Experts
    down_shexp: Matrix


@dataclass(frozen=True, eq=False)
class Block:
    attn_norm: Tensor
    attn_inputs: Matrix  # attn_q, attn_gate, attn_k, attn_v: in this order, published files need two launches at most
    gates: int  # the rows of attn_gate, without any padding
    attention: Attention
    cache: Pages | Ring
    attn_output: Matrix
    ffn_norm: Tensor
    ffn: Dense | Sparse


@dataclass(frozen=True, eq=False)
class Laguna(Model):
    residual_parts = (True,)

    blocks: Sequence[Block]
    output_norm: Tensor
    kernels: Kernels
    head_size: int
    eps: float

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        ops, block = self.ops, self.blocks[index]
        projected = ops.matmul(ops.norm(x, block.attn_norm, self.eps), block.attn_inputs)
        q, gate, k, v = projected.split_with_sizes(block.attn_inputs.sizes, 1)
        # The gates may leave the rows' stride unaligned. `view` would give a lone row another, and so another kernel.
        q, k, v = (part.unfold(1, self.head_size, self.head_size) for part in (q, k, v))
        mixed = ops.attend(q, k, v, block.attention, pools[block.cache, index], layout)
        x = ops.matmul(self.kernels.softplus_gate(mixed, gate[:, : block.gates]), block.attn_output, residual=x)

        u = ops.norm(x, block.ffn_norm, self.eps)
        if isinstance(block.ffn, Sparse):
            return self._mixture(block.ffn, u, x, layout)
        return ops.matmul(ops.swiglu(*ops.matmul(u, block.ffn.gate_up).chunk(2, 1)), block.ffn.down, residual=x)

    def head(self, x: Tensor) -> Tensor:
        return self.ops.matmul(self.ops.norm(x, self.output_norm, self.eps), self.output)

    def _mixture(self, ffn: Sparse, u: Operand, x: Tensor, layout: Layout) -> Tensor:
        ops = self.ops
        logits, gate, up = ops.matmul(u, ffn.inputs).split_with_sizes(ffn.inputs.sizes, 1)
        shared = ops.swiglu(gate, up)
        routes = ops.route(logits, ffn.router, layout.slots)
        x = ops.matmul(shared, ffn.down_shexp, residual=x)  # here, it can run beside the router

        gates, ups = ops.expert_matmul(u, ffn.gate_up_exps, routes).chunk(2, 1)
        return ops.combine(ops.expert_matmul(ops.swiglu(gates, ups), ffn.down_exps, routes), routes, residual=x)

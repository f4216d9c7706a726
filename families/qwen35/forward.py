"""Qwen3.5: three Gated DeltaNet blocks, then one of gated attention, repeated. Heads are in a GGUF's order.

Every block ends in a feed-forward network, or every block in a mixture of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Operand, Router
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Pools, Ring, Slot, Trail
from lanewise.core.weights.matrices import Experts
from lanewise.families.qwen35.config import Config
from lanewise.families.qwen35.kernels.interface import Delta, Kernels


@dataclass(frozen=True, eq=False)
class DeltaMixer:
    inputs: Matrix  # attn_qkv, attn_gate, ssm_alpha, ssm_beta
    delta: Delta
    ssm_norm: Tensor
    output: Matrix


@dataclass(frozen=True, eq=False)
class AttentionMixer:
    inputs: Matrix  # attn_q, attn_k, attn_v
    attention: Attention
    output: Matrix


@dataclass(frozen=True, eq=False)
class FeedForward:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False)
class Mixture:
    logits: Matrix  # ffn_gate_inp, ffn_gate_inp_shexp
    router: Router
    gate_up: Experts
    down: Experts
    shared: FeedForward


@dataclass(frozen=True, eq=False)
class Block:
    attn_norm: Tensor
    mixer: DeltaMixer | AttentionMixer
    post_attention_norm: Tensor
    ffn: FeedForward | Mixture


@dataclass(frozen=True, eq=False)
class Qwen35(Model):
    residual_parts = (True,)

    blocks: Sequence[Block]
    config: Config
    output_norm: Tensor
    kernels: Kernels
    cache: Pages | Ring  # keys and values of the attention blocks
    conv_inputs: Trail  # the rows that the convolution reaches back to
    steps: Trail  # those that the recurrence has yet to absorb
    recurrence: Slot
    head_size: int
    eps: float

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        ops, block = self.ops, self.blocks[index]
        u = ops.norm(x, block.attn_norm, self.eps)
        if isinstance(block.mixer, DeltaMixer):
            mixed = self._delta_net(index, block.mixer, u, layout, pools)
        else:
            mixed = self._attention(index, block.mixer, u, layout, pools)
        x = ops.matmul(mixed, block.mixer.output, residual=x)

        u = ops.norm(x, block.post_attention_norm, self.eps)
        if isinstance(block.ffn, Mixture):
            return self._mixture(block.ffn, u, layout, residual=x)
        return self._feed_forward(block.ffn, u, residual=x)

    def head(self, x: Tensor) -> Tensor:
        return self.ops.matmul(self.ops.norm(x, self.output_norm, self.eps), self.output)

    def _delta_net(self, index: int, mixer: DeltaMixer, u: Operand, layout: Layout, pools: Pools) -> Operand:
        qkv, z, alpha, beta = self.ops.matmul(u, mixer.inputs).split_with_sizes(mixer.inputs.sizes, 1)
        conv_inputs, trail = pools[self.conv_inputs, index], pools[self.steps, index]
        steps = self.kernels.delta_steps(qkv, alpha, beta, mixer.delta, conv_inputs, trail, layout)
        read = self.kernels.delta_recur(steps, mixer.delta, pools[self.recurrence, index], trail, layout)
        return self.kernels.gated_norm(read, z, mixer.ssm_norm, self.eps)

    def _attention(self, index: int, mixer: AttentionMixer, u: Operand, layout: Layout, pools: Pools) -> Operand:
        projected = self.ops.matmul(u, mixer.inputs).split_with_sizes(mixer.inputs.sizes, 1)
        gated_q, k, v = (part.view(len(part), -1, self.head_size) for part in projected)
        q, gate = gated_q[:, 0::2], gated_q[:, 1::2]  # each head's query is followed by its gate
        mixed = self.ops.attend(q, k, v, mixer.attention, pools[self.cache, index], layout)
        return self.ops.sigmoid_gate(mixed, gate)

    def _feed_forward(self, ffn: FeedForward, u: Operand, residual: Tensor) -> Tensor:
        gate, up = self.ops.matmul(u, ffn.gate_up).chunk(2, 1)
        return self.ops.matmul(self.ops.swiglu(gate, up), ffn.down, residual)

    def _mixture(self, ffn: Mixture, u: Operand, layout: Layout, residual: Tensor) -> Tensor:
        """The shared expert is woven in, so that a GPU can run its matmuls beside the kernels before them."""
        ops = self.ops
        logits, shared_logit = ops.matmul(u, ffn.logits).split_with_sizes(ffn.logits.sizes, 1)
        routes = ops.route(logits, ffn.router, layout.slots)
        hidden = ops.swiglu(*ops.matmul(u, ffn.shared.gate_up).chunk(2, 1))
        gate, up = ops.expert_matmul(u, ffn.gate_up, routes).chunk(2, 1)
        shared = ops.matmul(hidden, ffn.shared.down)
        routed = ops.expert_matmul(ops.swiglu(gate, up), ffn.down, routes)
        return ops.combine(routed, routes, residual, gated=(shared, shared_logit))

"""Gemma 4's forward: norms after each part, and perhaps experts, shared keys, and an embedding for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Router, each_row
from lanewise.core.model import Model, weight_bytes
from lanewise.core.state.kinds import Pages, Pools, Ring
from lanewise.core.weights.matrices import Experts


@dataclass(frozen=True, eq=False)
class Mixture:
    """Experts beside the dense network."""

    dense_norm: Tensor  # on that network's result
    router_norm: Tensor
    logits: Matrix
    router: Router
    norm: Tensor
    gate_up: Experts
    down: Experts
    post_norm: Tensor


@dataclass(frozen=True, eq=False)
class LayerInput:
    """Turns a token into an input of the layer's own, which the residual then gates."""

    projection: Matrix  # of the token's embedding
    norm: Tensor
    mean: Tensor  # the scale on the sum of that and the token's row in the layer's table
    gate: Matrix
    output: Matrix
    post_norm: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    attn_norm: Tensor
    attn_inputs: Matrix  # queries, then any keys, then any values
    attention: Attention
    cache: Pages | Ring
    source: int  # the layer that writes that cache
    attn_output: Matrix
    attn_post_norm: Tensor
    ffn_norm: Tensor
    ffn_gate_up: Matrix
    ffn_down: Matrix
    mixture: Mixture | None
    ffn_post_norm: Tensor
    layer_input: LayerInput | None
    scale: Tensor  # on the residual that it passes on


@dataclass(frozen=True, eq=False)
class Gemma4(Model):
    residual_parts = (True,)

    blocks: Sequence[Block]
    layer_tables: Sequence[Matrix]  # embeddings, for each block with a `layer_input`
    output_norm: Tensor
    zeros: Tensor  # [width]
    eps: float
    logit_cap: float

    @property
    def round_bytes(self) -> int:
        return super().round_bytes - weight_bytes(self.layer_tables)

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        ops, block, eps = self.ops, self.blocks[index], self.eps
        mixed = self._attend(block, ops.matmul(ops.norm(x, block.attn_norm, eps), block.attn_inputs), layout, pools)
        x = ops.add_norm(x, ops.matmul(ops.operand(mixed), block.attn_output), block.attn_post_norm, eps)

        gate, up = ops.matmul(ops.norm(x, block.ffn_norm, eps), block.ffn_gate_up).chunk(2, 1)
        y = ops.matmul(ops.geglu(gate, up), block.ffn_down)
        if block.mixture:
            y = self._with_experts(block.mixture, x, y, layout)
        if not (own := block.layer_input):
            return ops.add_norm(x, y, block.ffn_post_norm, eps, block.scale)
        x = ops.add_norm(x, y, block.ffn_post_norm, eps)

        projected = ops.matmul(ops.operand(self.embed(layout)), own.projection)
        given = ops.add_norm(ops.embed(self.layer_tables[index], layout.tokens), projected, own.norm, eps, own.mean)
        y = ops.matmul(ops.geglu(ops.matmul(ops.operand(x), own.gate), given), own.output)
        return ops.add_norm(x, y, own.post_norm, eps, block.scale)

    def head(self, x: Tensor) -> Tensor:
        logits = self.ops.matmul(self.ops.norm(x, self.output_norm, self.eps), self.output)
        return self.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def _attend(self, block: Block, projected: Tensor, layout: Layout, pools: Pools) -> Tensor:
        size, cache = block.cache.head_size, pools[block.cache, block.source]
        q, *kv = (part.view(len(part), -1, size) for part in projected.split_with_sizes(block.attn_inputs.sizes, 1))
        if not kv:
            return self.ops.attend_again(q, block.cache.width // (2 * size), block.attention, cache, layout)
        return self.ops.attend(q, kv[0], kv[-1], block.attention, cache, layout)

    def _with_experts(self, mixture: Mixture, x: Tensor, dense: Tensor, layout: Layout) -> Tensor:
        ops, eps, zeros = self.ops, self.eps, each_row(self.zeros, len(x))
        logits = ops.matmul(ops.norm(x, mixture.router_norm, eps), mixture.logits)
        routes = ops.route(logits, mixture.router, layout.slots)
        dense = ops.add_norm(zeros, dense, mixture.dense_norm, eps)
        gate, up = ops.expert_matmul(ops.norm(x, mixture.norm, eps), mixture.gate_up, routes).chunk(2, 1)
        routed = ops.combine(ops.expert_matmul(ops.geglu(gate, up), mixture.down, routes), routes, zeros)
        return ops.add_norm(dense, routed, mixture.post_norm, eps)

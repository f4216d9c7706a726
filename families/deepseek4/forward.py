"""DeepSeek-V4: attention over a window and compressed blocks, then experts, each between the lanes of the residual."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix, Operand, Ops, Router
from lanewise.core.model import SublayerModel
from lanewise.core.model.steering import UNSTEERED, Steering
from lanewise.core.state.kinds import Pools
from lanewise.families.deepseek4.blocks import Attention, Block, Compression, Mixer, Mixture
from lanewise.families.deepseek4.config import Config
from lanewise.families.deepseek4.kernels.interface import COPIES, Compressed, Kernels


@dataclass(frozen=True, eq=False)
class Forward:
    """The steps that the model and its drafter share. The residual is [rows, COPIES * width]."""

    ops: Ops
    kernels: Kernels
    eps: float
    ones: Tensor  # the weight of the lanes' norm, which has none
    ties: Tensor  # zeros [groups]: as logits, they route a row to every group in order

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        repeated = torch.arange(COPIES * len(tokens), dtype=torch.int32, device=tokens.device) // COPIES
        return self.ops.take(self.ops.embed(table, tokens), repeated).view(len(tokens), -1)

    def block(
        self, index: int, block: Block, x: Tensor, layout: Layout, pools: Pools, steering: Steering = UNSTEERED
    ) -> Tensor:
        u, logits = self.gather(x, block.hc_attn)
        y = steering.attention.apply(self.ops, self._attention(index, block.attention, u, layout, pools))
        x = self.kernels.spread(x, y, logits, block.hc_attn.mixing)

        u, logits = self.gather(x, block.hc_ffn)
        y = steering.ffn.apply(self.ops, self._mixture(block.mixture, u, layout))
        return self.kernels.spread(x, y, logits, block.hc_ffn.mixing)

    def gather(self, x: Tensor, mixer: Mixer) -> tuple[Operand, Tensor]:
        """A part's normed input, and the logits that mix the lanes."""
        logits = self.ops.matmul(self.ops.norm(x, self.ones, self.eps), mixer.fn)
        return self.kernels.gather(x, logits, mixer.mixing, mixer.norm, self.eps), logits

    def _attention(self, index: int, attention: Attention, u: Operand, layout: Layout, pools: Pools) -> Tensor:
        ops, rows = self.ops, len(layout.tokens)
        ties = self.ties.as_strided((rows, len(self.ties)), (0, 1))  # `expand` would give a lone row another stride
        routes = ops.route(ties, Router(attention.output_a.count), layout.slots)
        queries, compressed = self._queries_and_keys(index, attention, u, layout, pools)
        groups = self.kernels.attend(queries, attention.attending, pools[attention.window, index], compressed, layout)
        ranks = ops.expert_matmul(groups, attention.output_a, routes).view(rows, -1)
        return ops.matmul(ops.operand(ranks), attention.output_b)

    def _queries_and_keys(
        self, index: int, attention: Attention, u: Operand, layout: Layout, pools: Pools
    ) -> tuple[Tensor, Compressed | None]:
        """The queries, and the blocks that they may see. Keys go to their scratch entries."""
        ops, kernels = self.ops, self.kernels
        c, kv, *far = ops.matmul(u, attention.inputs).split_with_sizes(attention.inputs.sizes, 1)
        c_normed = ops.norm(c, attention.q_a_norm, self.eps)
        q, *index_q = ops.matmul(c_normed, attention.queries).split_with_sizes(attention.queries.sizes, 1)
        queries = kernels.turn(q, attention.query, layout.positions)
        kernels.turn(kv, attention.attending.head, layout.positions, out=pools[attention.window, index].data)
        if not attention.compression:
            return queries, None

        compressed = self._compress(index, attention.compression, far[0], layout, pools)
        if indexer := attention.indexer:
            keys = self._compress(index, indexer.keys, far[1], layout, pools)
            index_queries = kernels.turn(index_q[0], indexer.query, layout.positions)
            chosen = kernels.select(index_queries, far[2], indexer.query.codec, keys, indexer.count, layout)
            compressed = replace(compressed, chosen=chosen)
        return queries, compressed

    def _compress(self, index: int, compression: Compression, x: Tensor, layout: Layout, pools: Pools) -> Compressed:
        pages = pools[compression.pages, index]
        self.kernels.compress(x, compression.compressor, pools[compression.pending, index], pages, layout)
        return Compressed(pages, compression.compressor.ratio)

    def _mixture(self, mixture: Mixture, u: Operand, layout: Layout) -> Tensor:
        """The shared expert is woven in, so that a GPU can run its matmuls beside the routed ones."""
        ops, swiglu = self.ops, self.ops.clamped_swiglu
        routes = ops.route(ops.matmul(u, mixture.logits), mixture.router, layout.slots, layout.tokens)
        gate, up = ops.expert_matmul(u, mixture.gate_up, routes).chunk(2, 1)
        shared_gate, shared_up = ops.matmul(u, mixture.shared_gate_up).chunk(2, 1)
        hidden = swiglu(shared_gate, shared_up, mixture.shared_limit)
        routed = ops.expert_matmul(swiglu(gate, up, mixture.limit), mixture.down, routes)
        return ops.combine(routed, routes, ops.matmul(hidden, mixture.shared_down))


@dataclass(frozen=True, eq=False)
class DeepSeek4(SublayerModel):
    residual_parts = (True,) * COPIES

    blocks: Sequence[Block]
    config: Config
    forward: Forward
    output_hc: Mixer
    rounded: bool  # its caches hold FP8 and FP4

    def embed(self, layout: Layout) -> Tensor:
        return self.forward.embed(self.embedding, layout.tokens)

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools, steering: Steering = UNSTEERED) -> Tensor:
        return self.forward.block(index, self.blocks[index], x, layout, pools, steering)

    def head(self, x: Tensor) -> Tensor:
        u, _ = self.forward.gather(x, self.output_hc)
        return self.ops.matmul(u, self.output)

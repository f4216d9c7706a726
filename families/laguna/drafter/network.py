"""The drafter's forward. The context is never run through the layers: each norms it, and takes keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.drafters.models import BlockNetwork
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix
from lanewise.core.state.kinds import Pools
from lanewise.families.laguna.forward import Laguna


@dataclass(frozen=True, eq=False)
class DFlash(BlockNetwork):
    aux_norms: Tensor  # [taps, width]
    fc: Matrix
    hidden_norm: Tensor  # [1, width]
    context_kv: Sequence[Matrix]  # each layer's attn_k and attn_v: a second copy, without the queries
    stack: Laguna  # its own blocks and final norm, between the target's embedding and output

    def remember(self, features: Tensor, layout: Layout, pools: Pools) -> None:
        ops, stack = self.ops, self.stack
        taps = stack.kernels.group_norm(features, self.aux_norms, stack.eps)
        context = stack.kernels.group_norm(ops.matmul(ops.operand(taps), self.fc), self.hidden_norm, stack.eps)
        for index, block in enumerate(stack.blocks):
            projected = ops.matmul(ops.norm(context, block.attn_norm, stack.eps), self.context_kv[index])
            k, v = projected.view(len(projected), -1, stack.head_size).chunk(2, 1)
            ops.remember(k, v, block.attention, pools[block.cache, index], layout)

    def guess(self, layout: Layout, pools: Pools) -> Tensor:
        x = self.stack.embed(layout)
        for index in range(len(self.stack.blocks)):
            x = self.stack.layer(index, x, layout, pools)
        return self.stack.head(self.ops.take(x, layout.outputs))

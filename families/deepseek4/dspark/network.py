"""DSpark's forward. The context is never run through the stages: each takes its keys straight from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.drafters.models import ChainNetwork, Link
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Matrix
from lanewise.core.state.kinds import Pools
from lanewise.families.deepseek4.blocks import Block, Mixer
from lanewise.families.deepseek4.forward import Forward
from lanewise.families.deepseek4.kernels.interface import COPIES


@dataclass(frozen=True, eq=False)
class DSpark(ChainNetwork):
    forward: Forward  # the target's, as are the next two
    embedding: Matrix
    output: Matrix
    main_proj: Matrix
    main_norm: Tensor
    context_kv: Matrix  # every stage's attn_kv: a second copy, for a single launch
    stages: Sequence[Block]
    output_hc: Mixer
    markov_w1: Tensor  # [1 + vocab, rank]; its first row is zeros, for the token -1
    markov_w2: Matrix
    conf_hidden: Matrix  # the two parts of conf_proj
    conf_markov: Matrix

    def features(self, tapped: Tensor) -> Tensor:
        return tapped.view(len(tapped), len(self.taps), COPIES, -1).mean(2).flatten(1)

    def remember(self, features: Tensor, layout: Layout, pools: Pools) -> None:
        ops = self.ops
        context = ops.norm(ops.matmul(ops.operand(features), self.main_proj), self.main_norm, self.forward.eps)
        for index, kv in enumerate(ops.matmul(context, self.context_kv).chunk(len(self.stages), 1)):
            attention = self.stages[index].attention
            window = pools[attention.window, index]
            self.forward.kernels.turn(kv, attention.attending.head, layout.positions, out=window.data)

    def chain(self, layout: Layout, pools: Pools, draw: Callable[[Tensor, int], Tensor]) -> list[Link]:
        ops, forward, firsts = self.ops, self.forward, layout.window_firsts
        x = forward.embed(self.embedding, layout.tokens)
        for index, stage in enumerate(self.stages):
            x = forward.block(index, stage, x, layout, pools)
        normed, mixed = forward.gather(x, self.output_hc)
        hidden = forward.kernels.gather(x, mixed, self.output_hc.mixing, None, forward.eps)
        logits, confidences = ops.matmul(normed, self.output), ops.matmul(hidden, self.conf_hidden)

        links, table = [], self.markov_w1[1:]
        previous = ops.take(ops.take(table, layout.tokens), firsts)
        for row in range(min(self.block_size, len(x))):  # a round that is too narrow for a block is only ever padding
            markov = ops.operand(previous)
            own = ops.matmul(markov, self.markov_w2, residual=ops.take(logits[row:], firsts))
            confidence = ops.matmul(markov, self.conf_markov, residual=ops.take(confidences[row:], firsts))
            links.append(Link(own, draw(own, row), confidence))
            previous = ops.take(table, links[-1].tokens)
        return links

"""The plain decoder with routed experts, and no shared one, in place of each block's feed-forward network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Operand, Router, Routes
from lanewise.core.model.plain import Block, Config, PlainDecoder, PlainLoader
from lanewise.core.state.kinds import Pools
from lanewise.core.weights.checkpoint import Shape
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.matrices import Experts, Matrix
from lanewise.core.weights.routed import Routed
from lanewise.core.weights.stacks import DOWNS, GATES, UPS


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureBlock(Block):
    ffn_gate_up: Experts
    ffn_down: Experts
    ffn_logits: Matrix


@dataclass(frozen=True, eq=False)
class MixtureDecoder(PlainDecoder):
    blocks: Sequence[MixtureBlock]
    router: Router

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        ops, block = self.ops, self.blocks[index]
        x = self.attend(block, x, layout, pools[block.cache, index])
        u = ops.norm(x, block.ffn_norm, self.eps)
        routes = ops.route(ops.matmul(u, block.ffn_logits), self.router, layout.slots)
        return self.mix(block, u, routes, x)

    def mix(self, block: MixtureBlock, u: Operand, routes: Routes, x: Tensor) -> Tensor:
        """The residual, with what each row's experts make of u added."""
        gate, up = self.ops.expert_matmul(u, block.ffn_gate_up, routes).chunk(2, 1)
        return self.ops.combine(self.ops.expert_matmul(self.gated(gate, up), block.ffn_down, routes), routes, x)


class MixtureLoader(PlainLoader):
    """Experts' weights are a softmax over those that are chosen, times any scale of `ffn_down.weight`."""

    def __init__(self, config: Config, routed: Routed) -> None:
        super().__init__(config)
        self.routed, self.router = routed, Router(routed.used, scale=config.scales.get("ffn_down.weight", 1))
        self.model = partial(MixtureDecoder, router=self.router)

    def block_shapes(self) -> dict[str, Shape]:
        decoder = self.config.decoder
        own = {name: shape for name, shape in super().block_shapes().items() if name not in decoder.ffn_shapes()}
        return own | self.routed.shapes(decoder.width)

    def block(self, weights: Weights, index: int, frequencies: Tensor) -> MixtureBlock:
        with weights.ops.narrowing(None):  # even in a drafter: a router is small, and rounding it changes its choices
            logits = self.stacked(weights, ffn_gate_inp=1)
        return MixtureBlock(
            **self.before_feed_forward(weights, index, frequencies),
            ffn_gate_up=weights.experts(self.routed.used, GATES, UPS),
            ffn_down=weights.experts(self.routed.used, DOWNS),
            ffn_logits=logits,
        )

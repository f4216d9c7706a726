"""gpt-oss's forward: the plain mixture, whose experts have biases and an activation of their own."""

from dataclasses import dataclass

from torch import Tensor

from lanewise.core.kernels.ops import Operand, Routes
from lanewise.core.model.mixture import MixtureBlock, MixtureDecoder
from lanewise.families.gpt_oss.kernels import Glu, biased_glu


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(MixtureBlock):
    gate_up_biases: Tensor  # [experts, 2 * ffn width]
    down_biases: Tensor  # [experts, width]


@dataclass(frozen=True, eq=False)
class GptOss(MixtureDecoder):
    glu: Glu

    def mix(self, block: MixtureBlock, u: Operand, routes: Routes, x: Tensor) -> Tensor:
        assert isinstance(block, Block)
        ops = self.ops
        gate_up = ops.expert_matmul(u, block.ffn_gate_up, routes)
        hidden = biased_glu(ops, gate_up, block.gate_up_biases, routes.experts.flatten(), self.glu)
        return ops.combine(ops.expert_matmul(hidden, block.ffn_down, routes), routes, x, biases=block.down_biases)

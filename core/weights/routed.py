"""The settings and tensors of a block's routed experts."""

from dataclasses import dataclass

from lanewise.core.weights.checkpoint import Shape
from lanewise.core.weights.loading import EMBEDDING
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.stacks import DOWNS, GATES, UPS

ROUTER = "ffn_gate_inp.weight"

# Random blocks add much the same vector to every row. Unless tokens outweigh it, all rows favour the same experts.
SPREADING = {EMBEDDING: 16.0}  # the deviations of a synthetic mixture

_GGUF_KEYS = ("expert_count", "expert_used_count", "expert_feed_forward_length")
_HF_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")


@dataclass(frozen=True)
class Routed:
    count: int
    used: int  # by each row
    ffn_width: int

    @classmethod
    def from_gguf(cls, keys: Settings) -> "Routed":
        return cls(*map(keys.integer, _GGUF_KEYS)).checked(keys)

    @classmethod
    def from_hf(cls, config: Settings) -> "Routed":
        return cls(*map(config.integer, _HF_KEYS)).checked(config)

    def gguf_settings(self) -> dict[str, object]:
        return dict(zip(_GGUF_KEYS, (self.count, self.used, self.ffn_width), strict=True))

    def shapes(self, width: int) -> dict[str, Shape]:
        up, down = (self.count, self.ffn_width, width), (self.count, width, self.ffn_width)
        return {ROUTER: (self.count, width), GATES: up, UPS: up, DOWNS: down}

    def checked(self, settings: Settings) -> "Routed":
        if self.used > self.count:
            raise settings.error(f"a token cannot use {self.used} of {self.count} experts")
        return self

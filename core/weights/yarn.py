"""YaRN, which stretches a rotary embedding's slow pairs and scales up what it turns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.settings import Settings

_FAST, _SLOW = 32.0, 1.0


@dataclass(frozen=True)
class Yarn:
    stretch: float
    context: int  # before the stretch
    fast: float  # a pair that makes more turns than this within that context is left alone
    slow: float  # and one that makes fewer is stretched in full
    magnitude: float  # multiplies the turned values of queries and keys alike

    @classmethod
    def from_gguf(cls, keys: Settings) -> "Yarn":
        """Ollama's keys lack the `yarn_`."""
        stretch = keys.number("rope.scaling.factor")
        return cls(
            stretch,
            keys.integer("rope.scaling.original_context_length"),
            keys.number("rope.scaling.yarn_beta_fast", keys.number("rope.scaling.beta_fast", _FAST)),
            keys.number("rope.scaling.yarn_beta_slow", keys.number("rope.scaling.beta_slow", _SLOW)),
            keys.number("rope.scaling.yarn_attn_factor", magnitude_at(stretch)),
        )

    @classmethod
    def from_hf(cls, rope: Settings) -> "Yarn":
        """`rope` is the config's rope_parameters or rope_scaling."""
        rope.expect("truncate", True, feature="YaRN between fractional pairs")
        rope.expect("mscale_all_dim", 0, feature="YaRN with a ratio of magnitudes")
        rope.expect("extrapolation_factor", 1, feature="YaRN with a factor on extrapolation")
        rope.expect("attn_factor", 1, feature="YaRN with a factor on its magnitude")
        stretch = rope.number("factor")
        return cls(
            stretch,
            rope.integer("original_max_position_embeddings"),
            rope.number("beta_fast", _FAST),
            rope.number("beta_slow", _SLOW),
            rope.number("attention_factor", magnitude_at(stretch)),
        )

    def frequencies(self, rotary: Rotary) -> Tensor:
        """Those of a plain rotary embedding with a base above 1, stretched."""

        def pair_making(turns: float) -> float:
            return rotary.width / 2 * math.log(self.context / (2 * math.pi * turns), rotary.base)

        first = max(math.floor(pair_making(self.fast)), 0)
        last = min(math.ceil(pair_making(self.slow)), rotary.width - 1)
        stretched = ((torch.arange(rotary.width // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
        plain = rotary.frequencies()
        return plain.lerp(plain / self.stretch, stretched)


def magnitude_at(stretch: float) -> float:
    return 1 + 0.1 * math.log(max(stretch, 1))

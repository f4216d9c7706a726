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
    whole_pairs: bool = True  # the stretch sets in and is complete at whole pairs, and not between two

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
        rope.expect("extrapolation_factor", 1, feature="YaRN with a factor on extrapolation")
        rope.expect("attn_factor", 1, feature="YaRN with a factor on its magnitude")
        stretch, rates = rope.number("factor"), [rope.number_or(key, 0) for key in ("mscale", "mscale_all_dim")]
        above, below = rates if all(rates) else (1, 0)
        return cls(
            stretch,
            rope.integer("original_max_position_embeddings"),
            rope.number("beta_fast", _FAST),
            rope.number("beta_slow", _SLOW),
            rope.number("attention_factor", magnitude_at(stretch, above) / magnitude_at(stretch, below)),
            rope.flag("truncate", True),
        )

    def frequencies(self, rotary: Rotary) -> Tensor:
        """Those of a plain rotary embedding with a base above 1, stretched."""

        def pair_making(turns: float) -> float:
            return rotary.width / 2 * math.log(self.context / (2 * math.pi * turns), rotary.base)

        first, last = pair_making(self.fast), pair_making(self.slow)
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary.width - 1)
        stretched = ((torch.arange(rotary.width // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
        plain = rotary.frequencies()
        return plain.lerp(plain / self.stretch, stretched)


def magnitude_at(stretch: float, rate: float = 1) -> float:
    return 1 + 0.1 * rate * math.log(max(stretch, 1))

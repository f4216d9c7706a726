"""Rotary embeddings, as a model's settings describe them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.weights.settings import Settings

_DEFAULT_BASE = 10_000.0


@dataclass(frozen=True)
class Ramp:
    """Llama 3's scaling: only slow pairs are stretched. Speed is counted in turns within the original context."""

    context: int
    slow: float
    fast: float


@dataclass(frozen=True)
class Rotary:
    width: int  # how many of a head's values turn
    base: float
    stretch: float = 1.0
    ramp: Ramp | None = None

    @classmethod
    def from_gguf(cls, settings: Settings, head_size: int, yarn: bool = False) -> "Rotary":
        """With `yarn`, that scaling is accepted, and left for the caller to apply."""
        settings.expect("rope.scaling.type", "none", "linear", *["yarn"] * yarn, feature="this rope scaling")
        stretch = 1.0
        if settings.get("rope.scaling.type") in (None, "linear"):
            key = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
            stretch = settings.number(key) if settings.get(key) else 1.0
        width = checked_width(settings, settings.integer("rope.dimension_count", head_size), head_size)
        return cls(width, settings.number("rope.freq_base", _DEFAULT_BASE), stretch)

    @classmethod
    def from_hf(
        cls, config: Settings, head_size: int, default_share: float = 1.0, yarn: bool = False, sharpened: bool = False
    ) -> "Rotary":
        """transformers 5 keeps everything in rope_parameters; earlier versions spread it over the config.

        With `sharpened`, the caller applies llama_4_scaling_beta.
        """
        rope = rope_section(config)
        rope.expect("full_attention", feature="a rope for each kind of layer")
        if not sharpened:
            rope.expect("llama_4_scaling_beta", 0, feature="a temperature in attention")
        share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", default_share))
        width = checked_width(config, int(head_size * share), head_size)
        base = rope.number("rope_theta", config.number("rope_theta", _DEFAULT_BASE))
        match scaling_of(rope):
            case "default":
                return cls(width, base)
            case "yarn" if yarn:
                return cls(width, base)
            case "linear":
                return cls(width, base, rope.number("factor"))
            case "llama3":
                context = rope.integer("original_max_position_embeddings")
                ramp = Ramp(context, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
                return cls(width, base, rope.number("factor"), ramp)
            case scaling:
                raise config.error(f"this rope scaling is not supported (rope_type is {scaling!r})")

    def frequencies(self) -> Tensor:
        """float32 [width / 2], on the host. Rounded where transformers rounds: long contexts magnify the last bit."""
        plain: Tensor = 1.0 / self.base ** (torch.arange(0, self.width, 2, dtype=torch.float32) / self.width)
        if self.ramp is None:
            return plain / self.stretch
        turns = self.ramp.context / (2 * math.pi / plain)
        kept = ((turns - self.ramp.slow) / max(self.ramp.fast - self.ramp.slow, 1e-30)).clamp(0, 1)
        return (1 - kept) * plain / self.stretch + kept * plain


def rope_section(config: Settings) -> Settings:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def scaling_of(rope: Settings) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def checked_width(settings: Settings, width: int, head_size: int) -> int:
    if width % 2 or not 0 < width <= head_size:
        raise settings.error(f"rope cannot turn {width} values in heads of {head_size}")
    return width

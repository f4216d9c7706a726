"""The settings that a DFlash2 has beyond a DFlash's."""

from dataclasses import dataclass

from lanewise.core.drafters.dflash import config as dflash
from lanewise.core.weights.checkpoint import Checkpoint

_CANDIDATES = 16


@dataclass(frozen=True)
class Training:
    """How a family's drafters were trained, which their files do not always say."""

    context: int = 0  # the most positions that a full layer has seen; 0 for any number
    full_layers_turn: bool = True


@dataclass(frozen=True)
class Config:
    candidates: int  # for each token, that the selector picks from
    turning: tuple[bool, ...]  # the layers that have a rotary embedding
    context: int

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint, stack: dflash.Config, training: Training) -> "Config":
        """Only gmlx's converter says which layers turn, and how far back the drafter looks."""
        keys = checkpoint.settings
        turning = [training.full_layers_turn or slides for slides in stack.pattern or [True] * stack.layers]
        if keys.get("attention.rope_pattern") is not None:
            turning = keys.choices("attention.rope_pattern", stack.layers, True, False)
        context = keys.integer("attention.context_window", training.context, least=0)
        return cls(keys.integer("selector_top_k", _CANDIDATES), tuple(map(bool, turning)), context)

    @classmethod
    def from_hf(cls, checkpoint: Checkpoint, stack: dflash.Config, training: Training) -> "Config":
        """`no_rope_layers` lists layers here, where other models give a flag for each."""
        config, layers = checkpoint.settings, range(stack.layers)
        unturned = [] if config.get("no_rope_layers") is None else config.integers("no_rope_layers")
        if len(set(unturned).intersection(layers)) != len(unturned):
            raise config.error(f"no_rope_layers must list different layers from 0 to {layers[-1]}")
        candidates = config.section("dflash_config").integer("selector_top_k", _CANDIDATES)
        return cls(candidates, tuple(layer not in unturned for layer in layers), training.context)

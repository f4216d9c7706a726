"""The settings of models in which only some layers have a sliding window."""

from dataclasses import replace

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.rotary import rope_section
from lanewise.core.weights.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"


def sliding_layers(checkpoint: Checkpoint, keys: Settings, layers: int, period: int) -> list[int]:
    """The layers that slide. Unless the file says otherwise, those are all but the last of each `period`."""
    pattern = "attention.sliding_window_pattern" if checkpoint.dialect == "gguf" else "sliding_window_pattern"
    if isinstance(keys.get(pattern), list):
        return [index for index, slides in enumerate(keys.choices(pattern, layers, False, True)) if slides]
    if keys.get("layer_types") is not None:
        return [index for index, kind in enumerate(keys.choices("layer_types", layers, FULL, SLIDING)) if kind != FULL]
    period = keys.integer(pattern, period, least=0)
    return [index for index in range(layers) if not period or (index + 1) % period]


def for_kind(config: Settings, kind: str) -> Settings | None:
    """A config.json with only the rope of one kind of layer. None if it gives that kind none of its own."""
    if own := rope_section(config).get(kind):
        return replace(config, values={**config.values, "rope_parameters": own, "rope_scaling": None})
    if kind == SLIDING and config.get("rope_local_base_freq"):
        return replace(config, values={"rope_theta": config.number("rope_local_base_freq")})
    return None

"""Mistral Small 3, Devstral 2 and Ministral 3, without their vision tower: the plain decoder, with sharpened queries.

Mistral's other models, and GGUFs that name the architecture `llama`, are of the family `llama`.
"""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops, Sharpening
from lanewise.core.model import Model
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.text.markup import Markup, Thought
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.rotary import rope_section
from lanewise.core.weights.text_part import text_settings
from lanewise.core.weights.yarn import magnitude_at

_THOUGHT = Thought("[THINK]", "[/THINK]")


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    keys = text_settings(checkpoint)
    keys.expect("model_type", "mistral", "ministral3", feature="this language model")
    config = Config.read(checkpoint, permuted=True, yarn=True, sharpened=True)
    if checkpoint.dialect == "gguf":
        rate = keys.number_or("attention.temperature_scale", 0)
        if (yarn := config.yarn) and (damping := keys.number_or("rope.scaling.yarn_log_multiplier", 0)):
            magnitude = magnitude_at(yarn.stretch) / magnitude_at(yarn.stretch, damping)
            config = replace(config, yarn=replace(yarn, magnitude=magnitude))
    else:
        rate = rope_section(keys).number_or("llama_4_scaling_beta", 0)
        config = replace(config, window=keys.integer("sliding_window", 0))
    if rate and not config.yarn:
        raise keys.error("a temperature in attention is not supported without YaRN")
    sharpening = Sharpening(rate, config.yarn.context) if rate and config.yarn else None
    return PlainLoader(replace(config, sharpening=sharpening)).load(checkpoint, ops)


def markup(template: str) -> Markup:
    """The core reads the form of calls off the template."""
    return Markup(_THOUGHT if _THOUGHT.closer in template else None)


FAMILY = Family(
    "mistral3",
    architectures=("mistral3",),
    model_types=("mistral3", "ministral3"),
    load=load,
    splits=True,
    markup=markup,
)

"""Hugging Face's SmolLM3: the plain decoder, with some layers that have no positions (NoPE)."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup
from lanewise.core.weights.checkpoint import Checkpoint

_DEFAULTS = {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    config = Config.read(checkpoint, permuted=True, yarn=True, defaults=_DEFAULTS)
    return PlainLoader(replace(config, no_rope=_no_rope(checkpoint, config.decoder.layers))).load(checkpoint, ops)


def _no_rope(checkpoint: Checkpoint, layers: int) -> list[int]:
    """The layers without rope. A GGUF has no key for them, and so has every fourth."""
    keys = checkpoint.settings
    if keys.get("no_rope_layers") is None:
        step = keys.integer("no_rope_layer_interval", 4)
        return list(range(step - 1, layers, step))
    if len(turns := keys.integers("no_rope_layers")) < layers:  # in spite of the name, 1 stands for rope
        raise keys.error(f"the setting no_rope_layers has {len(turns)} values for {layers} layers")
    return [index for index in range(layers) if not turns[index]]


def markup(template: str) -> Markup:
    return Markup(THINK, JSON_IN_TAGS)


FAMILY = Family(
    "smollm3", architectures=("smollm3",), model_types=("smollm3",), load=load, splits=True, markup=markup, scores=True
)

"""Llama, and the models that share its layout: SmolLM2, Mistral and many more."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.plain import ROPE_DIVISORS, Config, PlainLoader
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.families.llama.chat import markup

_MISTRAL_WINDOW = 4096  # what transformers assumes where a config is silent


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    config = Config.read(checkpoint, permuted=True)
    divisors = checkpoint.dialect == "gguf" and ROPE_DIVISORS in checkpoint.tensors
    config = replace(config, window=_window(checkpoint, config.decoder.layers), rope_divisors=divisors)
    return PlainLoader(config).load(checkpoint, ops)


def _window(checkpoint: Checkpoint, layers: int) -> int:
    keys = checkpoint.settings
    if checkpoint.dialect == "gguf":
        return keys.integer("attention.sliding_window", 0, least=0)
    if checkpoint.architecture != "mistral":
        return 0
    window = keys.integer("sliding_window", 0 if "sliding_window" in keys.values else _MISTRAL_WINDOW)
    uniform = ["sliding_attention" if window else "full_attention"] * layers
    keys.expect("layer_types", uniform, feature="a window in only some layers")
    return window


FAMILY = Family(
    "llama",
    architectures=("llama",),
    model_types=("llama", "mistral"),
    load=load,
    splits=True,
    markup=markup,
    scores=True,
)

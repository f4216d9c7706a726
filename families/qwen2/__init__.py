"""Qwen2, Qwen2.5 and QwQ: the plain decoder, with biases on queries, keys and values."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup
from lanewise.core.weights.checkpoint import Checkpoint

_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096}


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    config = Config.read(checkpoint, yarn=True, defaults=_DEFAULTS)
    if checkpoint.dialect == "hf":
        config = replace(config, biased=("attn_q", "attn_k", "attn_v"))
    return PlainLoader(config).load(checkpoint, ops)


def markup(template: str) -> Markup:
    """QwQ and DeepSeek's distillations reason. The core reads the latter's form of calls off their template."""
    return Markup(THINK if "</think>" in template else None, JSON_IN_TAGS if "<tool_call>" in template else None)


FAMILY = Family(
    "qwen2", architectures=("qwen2",), model_types=("qwen2",), load=load, splits=True, markup=markup, scores=True
)

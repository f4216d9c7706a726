"""Qwen3, dense: the plain decoder, with a norm on each query and key head."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.text.markup import JSON_IN_TAGS, THINK, Markup
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.families.qwen3.shapes import SYNTHETIC


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    checkpoint.settings.expect("use_sliding_window", False, feature="a sliding window")
    config = Config.read(checkpoint, defaults={"head_dim": 128})
    return PlainLoader(replace(config, head_norms=True)).load(checkpoint, ops)


def markup(template: str) -> Markup:
    """Reasoning that the model opens, and calls in JSON. The Instruct models' templates know nothing of reasoning."""
    return Markup(THINK if "</think>" in template else None, JSON_IN_TAGS)


FAMILY = Family(
    "qwen3",
    architectures=("qwen3",),
    model_types=("qwen3",),
    load=load,
    splits=True,
    markup=markup,
    synthetic=SYNTHETIC,
    scores=True,
)

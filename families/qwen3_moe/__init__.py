"""Qwen3's mixtures of experts, and Qwen3-Coder: the plain decoder with normed heads and routed experts."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.mixture import MixtureLoader
from lanewise.core.model.plain import Config
from lanewise.core.text.markup import FUNCTION_TAGS, JSON_IN_TAGS, THINK, Markup
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.routed import Routed
from lanewise.families.qwen3_moe.shapes import SYNTHETIC


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    config = Config.read(checkpoint, yarn=True, routed=True, defaults={"num_key_value_heads": 4})
    return MixtureLoader(replace(config, head_norms=True), _routed(checkpoint)).load(checkpoint, ops)


def _routed(checkpoint: Checkpoint) -> Routed:
    keys = checkpoint.settings
    if checkpoint.dialect == "gguf":
        return Routed.from_gguf(keys)
    keys.expect("use_sliding_window", False, feature="a sliding window")
    keys.expect("decoder_sparse_step", 1, feature="a layer without experts")
    keys.expect("mlp_only_layers", [], feature="a layer without experts")
    if not keys.flag("norm_topk_prob", False):
        raise keys.error("routing without normalised weights is not supported (norm_topk_prob is not true)")
    count = keys.integer("num_experts" if "num_experts" in keys.values else "num_local_experts")
    return Routed(count, keys.integer("num_experts_per_tok"), keys.integer("moe_intermediate_size")).checked(keys)


def markup(template: str) -> Markup:
    """Qwen3-Coder gives each argument a tag. It and the Instruct models know nothing of reasoning."""
    return Markup(
        THINK if "</think>" in template else None, FUNCTION_TAGS if "<function=" in template else JSON_IN_TAGS
    )


FAMILY = Family(
    "qwen3_moe",
    architectures=("qwen3moe",),
    model_types=("qwen3_moe",),
    load=load,
    splits=True,
    markup=markup,
    synthetic=SYNTHETIC,
)

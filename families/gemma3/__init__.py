"""Gemma 3 without its vision tower, and Gemma 2: the plain decoder with GeGLU, windows, and norms after each part."""

from dataclasses import replace

from lanewise.core.family import Family
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.plain import Config, PlainLoader
from lanewise.core.text.markup import JSON_IN_TAGS, Markup
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import EMBEDDING, HF_NAMES, on_values
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.text_part import text_settings

_NAMES = {
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
}
_PLUS_ONE = {name: on_values(lambda weight: weight + 1) for name in HF_NAMES | _NAMES if name.endswith("norm.weight")}

# The multimodal checkpoints state little more than their width and depth.
_BOTH = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
_BOTH |= {"sliding_window": 4096, "tie_word_embeddings": True}
_GEMMA2 = _BOTH | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
_GEMMA3 = _BOTH | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}
_LOCAL_BASE = 10_000.0
_LAYERS_OF_27B = {2: 46, 3: 62}  # a GGUF does not say that these alone scale scores by their width


def load(checkpoint: Checkpoint, ops: Ops) -> Model:
    version = 2 if checkpoint.architecture == "gemma2" else 3
    defaults = (_GEMMA2 if version == 2 else _GEMMA3) | {"hidden_activation": "gelu_pytorch_tanh"}
    config = Config.read(checkpoint, scaled=True, period=2 if version == 2 else 6, names=_NAMES, defaults=defaults)
    keys, decoder = text_settings(checkpoint, defaults), config.decoder
    if checkpoint.dialect == "gguf":
        scalar = decoder.width / decoder.heads if decoder.layers == _LAYERS_OF_27B[version] else decoder.head_size
        config = replace(config, activation="geglu", attention_scale=keys.number_or("attention.scale", scalar**-0.5))
    else:
        scale = keys.number("query_pre_attn_scalar") ** -0.5
        config = replace(config, dialect=replace(config.dialect, fixes=_PLUS_ONE), attention_scale=scale)
    if version == 2:
        config = replace(config, attention_cap=keys.number_or("attn_logit_softcapping", 0))
    else:
        local = config.sliding_rotary or Rotary(decoder.head_size, _LOCAL_BASE)
        config = replace(config, head_norms=True, sliding_rotary=local)
    cap, scales = keys.number_or("final_logit_softcapping", 0), {EMBEDDING: decoder.width**0.5}
    return PlainLoader(replace(config, post_norms=True, logit_cap=cap, scales=scales)).load(checkpoint, ops)


def markup(template: str) -> Markup:
    """Its template has no place for tools. Google's advice is to describe them in the prompt, which the core does."""
    return Markup(calls=JSON_IN_TAGS, taught=True)


FAMILY = Family(
    "gemma3",
    architectures=("gemma3", "gemma2"),
    model_types=("gemma3_text", "gemma3", "gemma2"),
    load=load,
    splits=True,
    markup=markup,
)

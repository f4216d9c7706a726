from pathlib import Path
from typing import Any

from tests.support.convert import Conversion
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

LOCAL, GLOBAL = {"rope_type": "default", "rope_theta": 1e3}, {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0}
OWN = {"sliding_window": 24, "query_pre_attn_scalar": 48, "layer_types": ["sliding_attention", "full_attention"]}
OWN |= {"final_logit_softcapping": 6.0}


def tiny_gemma3(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    """With a cap on attention, a Gemma 2."""
    from transformers import Gemma2Config, Gemma3TextConfig

    if "attn_logit_softcapping" in config:
        made, architecture = Gemma2Config(**SIZES | OWN | config), "gemma2"
    else:
        ropes = {"rope_parameters": {"sliding_attention": dict(LOCAL), "full_attention": dict(GLOBAL)}}
        made, architecture = Gemma3TextConfig(**SIZES | OWN | ropes | config), "gemma3"
    conversion = Conversion(architecture, quant, _with_ones, _add_extras) if gguf else None
    return make_tiny(folder, made, seed, conversion, shift=lambda name: -name.endswith("norm.weight"))


def _with_ones(config: Any, name: str, values: Any) -> Any:
    return values + 1 if name.endswith("norm.weight") else values


def _add_extras(writer: Any, config: Any) -> None:
    if config.query_pre_attn_scalar != config.head_dim:  # published files have neither key
        writer.add_sliding_window_pattern(2)
        writer.add_attention_scale(config.query_pre_attn_scalar**-0.5)
    writer.add_final_logit_softcapping(config.final_logit_softcapping or 0)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping or 0)


MODELS = Models(
    tiny_gemma3,
    reference=reference_logits,
    variants={
        "tied": {"tie_word_embeddings": True, "final_logit_softcapping": None},
        "published": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 64},
        "gemma2": {"attn_logit_softcapping": 2.0, "tie_word_embeddings": True, "query_pre_attn_scalar": 64},
    },
    gpu_variants={"gemma2": {"attn_logit_softcapping": 2.0, "head_dim": 256}},
)

import re
from pathlib import Path
from typing import Any

import gguf

from tests.support.convert import Conversion
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

FULL, SLIDING = "full_attention", "sliding_attention"
ROPES = {
    FULL: {
        "rope_type": "yarn",
        "rope_theta": 5e5,
        "factor": 16.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 64.0,
        "beta_slow": 1.0,
        "partial_rotary_factor": 0.5,
    },
    SLIDING: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
}
TINY = SIZES | {
    "num_hidden_layers": 3,
    "num_attention_heads_per_layer": [4, 6, 6],
    "layer_types": [FULL, SLIDING, SLIDING],
    "sliding_window": 24,
    "rope_parameters": ROPES,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "moe_routed_scaling_factor": 2.5,
}
# M.1's kind: a gate on every element, no window, and several dense layers.
UNWINDOWED = {
    "gating": "per-element",
    "num_attention_heads_per_layer": [4] * 3,
    "layer_types": [FULL] * 3,
    "mlp_layer_types": ["dense", "dense", "sparse"],
}
REAL_HEADS = {
    "head_dim": 128,
    "num_key_value_heads": 1,
    "num_attention_heads_per_layer": [6, 9, 6],
    "layer_types": [FULL, SLIDING, FULL],
}

BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.g_proj": "attn_gate",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{
        f"mlp.{module}{part}_proj": f"ffn_{part}{suffix}"
        for module, suffix in [("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp")]
        for part in ("gate", "up", "down")
    },
}
_OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}


def tiny_laguna(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    """A random Laguna: a full and dense block, then two that slide and have experts."""
    from transformers import LagunaConfig

    conversion = Conversion("laguna", quant, rename=_rename, add_settings=_add_settings) if gguf else None
    return make_tiny(folder, LagunaConfig(**TINY | config), seed, conversion)


def add_keys(writer: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    """Under the writer's architecture."""
    for key, value in keys.items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))


def _rename(name: str) -> str:
    if not (block := re.fullmatch(r"model\.layers\.(\d+)\.(.+)\.(\w+)", name)):
        return f"{_OUTER_NAMES[name.removesuffix('.weight')]}.weight"
    index, module, last = block.groups()
    return f"blk.{index}.{BLOCK_NAMES[module]}.weight" if last == "weight" else f"blk.{index}.exp_probs_b.bias"


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    full, sliding = config.rope_parameters[FULL], config.rope_parameters[SLIDING]
    slides = [kind == SLIDING for kind in config.layer_types]
    heads = config.num_attention_heads_per_layer
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": heads if len(set(heads)) > 1 else heads[0],
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": int(config.head_dim * full["partial_rotary_factor"]),
        "rope.freq_base": full["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": full["factor"],
        "rope.scaling.original_context_length": full["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": full["beta_fast"],
        "rope.scaling.yarn_attn_factor": 1.0,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        "expert_weights_scale": config.moe_routed_scaling_factor,
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
    }
    if any(slides):
        keys["attention.sliding_window"] = config.sliding_window
        keys["rope.dimension_count_swa"] = int(config.head_dim * sliding["partial_rotary_factor"])
        keys["rope.freq_base_swa"] = sliding["rope_theta"]
        if slides != [index % 4 > 0 for index in range(len(slides))]:
            keys["attention.sliding_window_pattern"] = slides
    add_keys(writer, keys)


MODELS = Models(
    tiny_laguna,
    reference=reference_logits,
    variants={"unwindowed": UNWINDOWED, "real-heads": REAL_HEADS},
    gpu_variants={"real-heads": REAL_HEADS},
    synthetic=["laguna-xs"],
)

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tests.support.convert import Conversion
from tests.support.models import SIZES, VOCAB, make_tiny, reference_logits
from tests.support.suite import Models

SLIDING, FULL = "sliding_attention", "full_attention"
OWN = {"layer_types": [SLIDING, FULL], "sliding_window": 24, "global_head_dim": 128, "final_logit_softcapping": 6.0}
OWN |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
EDGE = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "attention_k_eq_v": False,
}
EDGE |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB, "use_double_wide_mlp": True}

_RENAMED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
_RENAMED |= {"layer_scalar": "layer_output_scale.weight", "experts.gate_up_proj.weight": "ffn_gate_up_exps.weight"}


def tiny_gemma4(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    """As in the published models, small norms on keys make up for the scores' lack of a scale."""
    from transformers import Gemma4TextConfig

    made = Gemma4TextConfig(**SIZES | OWN | config)
    floats = {"router.proj.weight": "F32"}
    conversion = Conversion("gemma4", quant, rename=_rename, add_settings=_add_settings, quants=floats, fused=True)
    return make_tiny(folder, made, seed, conversion if gguf else None, lambda name: -0.9 * ("k_norm" in name))


def _rename(name: str) -> str:
    _, _, index, own = [*name.split(".", 3), "", ""][:4]
    if own in _RENAMED:
        return f"blk.{index}.{_RENAMED[own]}"
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 4).get_name(name, try_suffixes=(".weight",))


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    layers, ropes = [config.per_layer_config[n] for n in range(config.num_hidden_layers)], config.rope_parameters
    wide = [config.use_double_wide_mlp and len(layers) - n <= config.num_kv_shared_layers for n in range(len(layers))]
    sliding, full = layers[0].head_dim, layers[-1].head_dim
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": [config.intermediate_size * (1 + double) for double in wide],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": full,
        "attention.key_length_swa": sliding,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "rope.freq_base": ropes[FULL]["rope_theta"],
        "rope.freq_base_swa": ropes[SLIDING]["rope_theta"],
        "final_logit_softcapping": config.final_logit_softcapping,
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(f"gemma4.{key}", value, gguf.GGUFValueType.get_type(value))
    turning = np.arange(full // 2) < ropes[FULL]["partial_rotary_factor"] * full / 2
    writer.add_tensor("rope_freqs.weight", np.where(turning, 1, 1e30).astype(np.float32))


MODELS = Models(
    tiny_gemma4,
    reference=reference_logits,
    variants={"experts": EXPERTS | {"tie_word_embeddings": True}},
    state_variants={"edge": EDGE},
    gpu_variants={"real-heads": {"head_dim": 256, "global_head_dim": 512}, "experts": EXPERTS, "edge": EDGE},
    synthetic=["gemma4-26b-a4b"],
)

"""What DeepSeek's own safetensors call the settings and tensors. They hold the same values as a GGUF, in its order."""

from typing import NamedTuple

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import EMBEDDING, OUTPUT, block_of, role
from lanewise.core.weights.routed import ROUTER
from lanewise.core.weights.stacks import DOWNS, FUSED, GATES, UPS

TABLE, BIAS = "ffn_gate_tid2eid.weight", "exp_probs_b.bias"


class Key(NamedTuple):
    gguf: str
    hf: str


KEYS = {
    "layers": Key("block_count", "num_hidden_layers"),
    "width": Key("embedding_length", "hidden_size"),
    "max_context": Key("context_length", "max_position_embeddings"),
    "eps": Key("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    "heads": Key("attention.head_count", "num_attention_heads"),
    "kv_heads": Key("attention.head_count_kv", "num_key_value_heads"),
    "head_size": Key("attention.key_length", "head_dim"),
    "value_size": Key("attention.value_length", "v_head_dim"),
    "query_rank": Key("attention.q_lora_rank", "q_lora_rank"),
    "groups": Key("attention.output_group_count", "o_groups"),
    "group_rank": Key("attention.output_lora_rank", "o_lora_rank"),
    "window": Key("attention.sliding_window", "sliding_window"),
    "ratios": Key("attention.compress_ratios", "compress_ratios"),
    "index_heads": Key("attention.indexer.head_count", "index_n_heads"),
    "index_size": Key("attention.indexer.key_length", "index_head_dim"),
    "index_count": Key("attention.indexer.top_k", "index_topk"),
    "turned": Key("rope.dimension_count", "qk_rope_head_dim"),
    "base": Key("rope.freq_base", "rope_theta"),
    "far_base": Key("attention.compress_rope_freq_base", "compress_rope_theta"),
    "experts": Key("expert_count", "n_routed_experts"),
    "used": Key("expert_used_count", "num_experts_per_tok"),
    "ffn_width": Key("expert_feed_forward_length", "moe_intermediate_size"),
    "shared": Key("expert_shared_count", "n_shared_experts"),
    "routed_scale": Key("expert_weights_scale", "routed_scaling_factor"),
    "normalised": Key("expert_weights_norm", "norm_topk_prob"),
    "score": Key("expert_gating_func", "scoring_func"),
    "hashed": Key("hash_layer_count", "num_hash_layers"),
    "limit": Key("swiglu_clamp_exp", "swiglu_limit"),
    "lanes": Key("hyper_connection.count", "hc_mult"),
    "rounds": Key("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    "delta": Key("hyper_connection.epsilon", "hc_eps"),
}

_MIXING = ("fn", "base", "scale")
_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}
_COMPRESSING = {"kv": "wkv.weight", "gate": "wgate.weight", "norm": "norm.weight", "ape": "ape"}

HF_OUTER_NAMES = {
    EMBEDDING: "embed.weight",
    OUTPUT: "head.weight",
    "output_norm.weight": "norm.weight",
    **{f"output_hc_{part}.weight": f"hc_head_{part}" for part in _MIXING},
}
HF_BLOCK_NAMES = {
    **{f"{part}_norm.weight": f"{part}_norm.weight" for part in ("attn", "ffn")},
    **{f"hc_{side}_{part}.weight": f"hc_{side}_{part}" for side in ("attn", "ffn") for part in _MIXING},
    "attn_q_a.weight": "attn.wq_a.weight",
    "attn_q_a_norm.weight": "attn.q_norm.weight",
    "attn_q_b.weight": "attn.wq_b.weight",
    "attn_kv.weight": "attn.wkv.weight",
    "attn_kv_a_norm.weight": "attn.kv_norm.weight",
    "attn_sinks.weight": "attn.attn_sink",
    "attn_output_a.weight": "attn.wo_a.weight",
    "attn_output_b.weight": "attn.wo_b.weight",
    **{f"attn_compressor_{part}.weight": f"attn.compressor.{own}" for part, own in _COMPRESSING.items()},
    **{f"indexer_compressor_{part}.weight": f"attn.indexer.compressor.{own}" for part, own in _COMPRESSING.items()},
    "indexer.attn_q_b.weight": "attn.indexer.wq_b.weight",
    "indexer.proj.weight": "attn.indexer.weights_proj.weight",
    ROUTER: "ffn.gate.weight",
    BIAS: "ffn.gate.bias",
    TABLE: "ffn.gate.tid2eid",
    GATES: "ffn.experts.w1",
    UPS: "ffn.experts.w3",
    DOWNS: "ffn.experts.w2",
    FUSED: "ffn.experts.0.w1.weight",  # no such file fuses them, so this is what is missing if no expert is there
    **{f"ffn_{part}_shexp.weight": f"ffn.shared_experts.{own}.weight" for part, own in _PROJECTIONS.items()},
}
FOR_IMAGES = ("*.exp_probs_b_vl.bias", "*.ffn.gate.bias_vl", "vision.*", "aligner.*", "image_*")


def keys_of(checkpoint: Checkpoint) -> dict[str, str]:
    return {name: getattr(key, checkpoint.dialect) for name, key in KEYS.items()}


def name_in(checkpoint: Checkpoint, name: str) -> str:
    """Of the target's tensor that a GGUF calls `name`."""
    if checkpoint.dialect == "gguf":
        return name
    block = block_of(name)
    return HF_OUTER_NAMES[name] if block is None else f"layers.{block}.{HF_BLOCK_NAMES[role(name)]}"

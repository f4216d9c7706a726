"""Tiny DeepSeek-V4s. Each is a GGUF in llama.cpp's layout, beside safetensors in DeepSeek's."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests.support.convert import finish
from tests.support.models import VOCAB, reference_logits
from tests.support.suite import Models

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 20,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 6,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "swiglu_limit": 1.5,
    "hc_eps": 1e-3,
    "max_position_embeddings": 4096,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    "bos_token_id": None,
    "eos_token_id": None,
}

_AS_USUAL = (
    *("model_type", "rms_norm_eps", "rope_theta", "compress_rope_theta", "routed_scaling_factor", "scoring_func"),
    *("hc_mult", "hc_sinkhorn_iters"),
)
_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.sinks": "attn_sinks",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.o_a_proj": "attn_output_a",
    "self_attn.o_b_proj": "attn_output_b",
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.tid2eid": "ffn_gate_tid2eid",
    "mlp.gate.e_score_correction_bias": "exp_probs_b",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{
        theirs + part: ours + part
        for theirs, ours in {"attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_", "hc_head.hc_": "output_hc_"}.items()
        for part in ("fn", "base", "scale")
    },
    **{
        f"self_attn.{module}.{theirs}": f"{compressor}_{ours}"
        for module, compressor in {"compressor": "attn_compressor", "compressor.indexer": "indexer_compressor"}.items()
        for theirs, ours in {"kv_proj": "kv", "gate_proj": "gate", "position_bias": "ape", "kv_norm": "norm"}.items()
    },
}


def tiny_deepseek4(folder: Path, *, gguf: bool = True, quant: str = "BF16", seed: int = 0, **changes: Any) -> Path:
    from transformers import AutoModelForCausalLM, DeepseekV4Config

    sizes, generator = SIZES | changes, torch.Generator().manual_seed(seed)
    config = DeepseekV4Config(**sizes)
    model = AutoModelForCausalLM.from_config(config)
    shapes = {name: values.shape for name, values in model.state_dict().items()}

    tensors, weights = {}, {}
    for name, shape in shapes.items():
        layer, module = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", name).groups()
        own = (
            f"blk.{layer}." * bool(layer)
            + _NAMES[module]
            + (".bias" if name.endswith("correction_bias") else ".weight")
        )
        if name.endswith("tid2eid"):  # some tokens list an expert twice
            weights[name] = torch.randint(config.n_routed_experts, shape, generator=generator)
            tensors[own] = weights[name].int().numpy(), None
            continue
        tensors[own] = quantised(random_weight(own, shape, generator), quant if len(shape) > 1 else "F32")
        weights[name] = _decoded(*tensors[own])
        if "gate_up" in own:
            stack, kind = tensors.pop(own)
            halves = stack.reshape(len(stack), 2, -1, stack.shape[2])
            tensors |= {
                own.replace("gate_up", part): (halves[:, n].copy(), kind) for n, part in enumerate(("gate", "up"))
            }

    model.load_state_dict(weights)
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file({_as_released(name): values.clone() for name, values in load_file(file).items()}, file)
    (folder / "config.json").write_text(json.dumps({key: getattr(config, key) for key in _AS_USUAL} | sizes))
    return write(folder / f"{folder.name}.gguf", "deepseek4", _keys(config, sizes), tensors) if gguf else folder


def random_weight(name, shape, generator):
    """Logits have a deviation near 2."""
    values = torch.randn(shape, generator=generator)
    if name.endswith("norm.weight"):
        return 1 + 0.2 * values
    if len(shape) == 1 or "token_embd" in name or "_ape" in name:
        return values * (0.2 if "exp_probs" in name else 1)
    return values * shape[-1] ** -0.5 * (2 if name == "output.weight" else 1)


def quantised(values, quant):
    kind = gguf.GGMLQuantizationType[quant]
    return gguf.quantize(values.numpy(), kind), kind


def write(path, architecture, keys, tensors):
    """`tensors` are pairs of an array and its type, which is None for int32."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(key, value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return path


def _as_released(name):
    """transformers reads all of DeepSeek's names, but gives only most of them back."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace("attn.norm", "attn.kv_norm")


def _decoded(data, kind):
    return torch.tensor(gguf.dequantize(data, kind))


def _keys(config, sizes):
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.key_length": config.head_dim,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.sliding_window": config.sliding_window,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.compress_ratios": [*sizes["compress_ratios"], 0],
        "attention.compress_rope_freq_base": float(config.compress_rope_theta),
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "rope.dimension_count": sizes["qk_rope_head_dim"],
        "rope.freq_base": float(config.rope_theta),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(sizes["rope_scaling"]["factor"]),
        "rope.scaling.original_context_length": sizes["rope_scaling"]["original_max_position_embeddings"],
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_gating_func": 4,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": True,
        "hash_layer_count": sizes["num_hash_layers"],
        "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
    }
    return {"tokenizer.ggml.model": "none"} | {f"deepseek4.{key}": value for key, value in keys.items()}


MODELS = Models(
    tiny_deepseek4,
    reference=reference_logits,
    synthetic=["deepseek4-flash-half"],
    variants={"small-indexer": {"index_head_dim": 64}},
)

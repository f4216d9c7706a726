"""How each kind of file departs from the layout that the forward reads, which is a GGUF's."""

from dataclasses import replace

import torch
from torch import Tensor

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.loading import HF_NAMES, Dialect, Fix, hf_renamer, on_values, role
from lanewise.core.weights.splits import split
from lanewise.core.weights.stacks import HF_STACK_NAMES
from lanewise.families.qwen35.config import SHARED_GATE, Config

_HF_NAMES = HF_NAMES | {
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "attn_qkv.weight": "linear_attn.in_proj_qkv.weight",
    "attn_gate.weight": "linear_attn.in_proj_z.weight",
    "ssm_alpha.weight": "linear_attn.in_proj_a.weight",
    "ssm_beta.weight": "linear_attn.in_proj_b.weight",
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm.weight": "linear_attn.norm.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
    SHARED_GATE: "mlp.shared_expert_gate.weight",
}
_NORMS_AROUND_ZERO = ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm")  # not ssm_norm
_HF_MTP_NORMS = {
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}
_HF_MTP_NAMES = _HF_MTP_NORMS | {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.embed_tokens.weight": "mtp.embed_tokens.weight",
    "nextn.shared_head_head.weight": "mtp.shared_head.head.weight",
}
_NESTED = "model.language_model."

_plus_one = on_values(lambda weight: weight + 1)
_HF_NORM_FIXES = {f"{norm}.weight": _plus_one for norm in _NORMS_AROUND_ZERO}


def unfused(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """llama.cpp's converter may write a dense model's DeltaNet projections in pairs."""
    heads = config.value_heads
    pairs = {
        "attn_qkv_gate": {"attn_qkv": config.channels, "attn_gate": heads * config.state_size},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }
    fused = {
        name: {name.replace(pair, part): rows for part, rows in parts.items()}
        for name in checkpoint.tensors
        for pair, parts in pairs.items()
        if role(name) == f"{pair}.weight"
    }
    return replace(split(checkpoint, fused), asked=checkpoint.asked) if fused else checkpoint


def gguf_dialect(checkpoint: Checkpoint, config: Config) -> Dialect:
    """Blocks past the last layer belong to the MTP head. Ollama keeps that apart, and a vision tower in the file."""
    extra = checkpoint.settings.integer("nextn_predict_layers", 0, least=0)
    if extra > config.decoder.layers:
        raise checkpoint.error(f"it claims {extra:,} MTP blocks for {config.decoder.layers} layers")
    ignored = (*(f"blk.{config.decoder.layers + index}.*" for index in range(extra)), "mtp.*", "v.*", "mm.*")
    if any(role(name) == "ssm_dt" for name in checkpoint.tensors):
        return Dialect(lambda name: name.replace("ssm_dt.bias", "ssm_dt"), ignored=ignored)
    return Dialect(ignored=ignored)


def hf_dialect(checkpoint: Checkpoint, config: Config) -> Dialect:
    def regroup(x: Tensor, axis: int) -> Tensor:
        """transformers keeps a key head's value heads together; a GGUF deals them out, one key head after another."""
        grouped = torch.unflatten(x, axis, (config.key_heads, config.value_heads // config.key_heads, -1))
        return grouped.transpose(axis, axis + 1).flatten(axis, axis + 2)

    def rows(stored: Stored) -> Stored:
        return Stored(stored.format, regroup(stored.data, 0), stored.scale)

    def columns(stored: Stored) -> Stored:
        """Blocks move whole, with their scales. One that holds parts of two heads has to be decoded first."""
        if stored.columns // config.value_heads % stored.format.block:
            return on_values(lambda values: regroup(values, 1))(stored)
        return Stored(stored.format, regroup(stored.data, 1), stored.scale)

    def value_rows(stored: Stored) -> Stored:
        first = 2 * config.key_heads * config.state_size
        return Stored(stored.format, torch.cat([stored.data[:first], regroup(stored.data[first:], 0)]), stored.scale)

    fixes: dict[str, Fix] = {
        "attn_qkv.weight": value_rows,
        "attn_gate.weight": rows,
        "ssm_alpha.weight": rows,
        "ssm_beta.weight": rows,
        "ssm_conv1d.weight": value_rows,
        "ssm_a": on_values(lambda log: -regroup(log, 1).exp()),
        "ssm_dt.bias": columns,
        "ssm_out.weight": columns,
    }
    nested = any(name.startswith(f"{_NESTED}layers.") for name in checkpoint.tensors)
    ignored = tuple(f"{prefix}{part}.*" for prefix in ("", "model.", _NESTED) for part in ("mtp", "visual"))
    return Dialect(hf_renamer(_NESTED if nested else "model.", _HF_NAMES), fixes | _HF_NORM_FIXES, ignored)


def mtp_dialect(checkpoint: Checkpoint) -> Dialect:
    """Of the MTP head alone, whatever else its file holds.

    Ollama's is transformers', with its norms as they were, but the tensors of its block have a GGUF's names.
    """
    block_names, tensors = _HF_NAMES, checkpoint.tensors
    if checkpoint.dialect == "gguf":
        if any(".nextn." in name for name in tensors) or not any(name.startswith("mtp.") for name in tensors):
            return Dialect(ignored=("*",), own_settings=False)
        block_names = HF_STACK_NAMES if any(name.startswith("mtp.layers.0.mlp.experts.") for name in tensors) else {}
    prefix = next((own for own in ("model.", _NESTED) if any(name.startswith(f"{own}mtp.") for name in tensors)), "")

    def rename(name: str) -> str:
        return prefix + _HF_MTP_NAMES.get(role(name), f"mtp.layers.0.{block_names.get(role(name), role(name))}")

    fixes = _HF_NORM_FIXES | dict.fromkeys(_HF_MTP_NORMS, _plus_one)
    return Dialect(rename, fixes, ignored=("*",), own_settings=False)

"""Random DFlash2 drafters for any tiny target, and what they compute in float64. Shares no code with the core's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention, silu

from tests.support.convert import finish
from tests.support.models import SIZES

OWN = {
    "block_size": 6,
    "mask_token_id": 380,
    "target_layer_ids": [0, 2],
    "conv_kernel_size": 3,
    "conv_group_size": 8,
    "selector_top_k": 12,
    "selector_rank": 32,
}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "no_rope_layers": [1],
    "is_causal": False,
    "rope_theta": 5e4,
    "dflash_config": OWN,
}

_WIDTH, _VOCAB, _FFN, _HEADS, _KV_HEADS, _SIZE = SIZES["hidden_size"], SIZES["vocab_size"], 96, 4, 2, 16
_LAGS, _RANK = OWN["conv_kernel_size"], OWN["selector_rank"]

# By each tensor's name in safetensors: its name in a GGUF, and its shape.
_OUTER = {
    "fc.weight": ("fc.weight", _WIDTH, len(OWN["target_layer_ids"]) * _WIDTH),
    "hidden_norm.weight": ("enc.output_norm.weight", _WIDTH),
    "norm.weight": ("output_norm.weight", _WIDTH),
    "candidate_selector.hidden_projection.weight": ("selector_hidden.weight", _RANK, _WIDTH),
    "candidate_selector.predecessor_codebook": ("selector_predecessor.weight", _VOCAB, _RANK),
    "candidate_selector.successor_codebook": ("selector_successor.weight", _VOCAB, _RANK),
}
_CHANGES = 2 * _LAGS * _WIDTH // OWN["conv_group_size"]
_LAYER = {
    "input_layernorm.weight": ("attn_norm.weight", _WIDTH),
    "post_attention_layernorm.weight": ("ffn_norm.weight", _WIDTH),
    "self_attn.q_proj.weight": ("attn_q.weight", _HEADS * _SIZE, _WIDTH),
    "self_attn.o_proj.weight": ("attn_output.weight", _WIDTH, _HEADS * _SIZE),
    **{f"self_attn.{part}_proj.weight": (f"attn_{part}.weight", _KV_HEADS * _SIZE, _WIDTH) for part in "kv"},
    **{f"self_attn.{part}_norm.weight": (f"attn_{part}_norm.weight", _SIZE) for part in "qk"},
    **{f"mlp.{part}_proj.weight": (f"ffn_{part}.weight", _FFN, _WIDTH) for part in ("gate", "up")},
    "mlp.down_proj.weight": ("ffn_down.weight", _WIDTH, _FFN),
    "attention_conv.base_kernel": ("attn_conv_base", 2, _LAGS, _WIDTH),
    "mlp_conv.base_kernel": ("ffn_conv_base", 2, _LAGS, _WIDTH),
    "attention_conv.kernel_projection.weight": ("attn_conv_proj.weight", _CHANGES, _WIDTH),
    "mlp_conv.kernel_projection.weight": ("ffn_conv_proj.weight", _CHANGES, _WIDTH),
}
_TENSORS = _OUTER | {
    f"layers.{layer}.{name}": (f"blk.{layer}.{own}", *shape)
    for layer in range(len(DFLASH2["layer_types"]))
    for name, (own, *shape) in _LAYER.items()
}


def tiny_dflash2(folder: Path, *, as_gguf: bool = False) -> Path:
    """Always writes safetensors. Returns their folder, or a GGUF within it as llama.cpp's converter writes one."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, (_, *shape) in _TENSORS.items():
        values = torch.randn(shape, generator=generator)
        size = 0.4 if "_conv." in name and len(shape) == 3 else 0.6 if "codebook" in name else shape[-1] ** -0.5
        weights[name] = (
            1 + 0.2 * values if len(shape) == 1 else values * size / (1 + 3 * ("kernel_" in name))
        ).bfloat16()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(DFLASH2))
    if not as_gguf:
        return folder

    writer = gguf.GGUFWriter(path := folder / "dflash2.gguf", "dflash")
    keys = {key: value for key, value in OWN.items() if not key.endswith(("_id", "_ids"))} | {
        "target_layers": [tap + 1 for tap in OWN["target_layer_ids"]],
        "rope.freq_base": DFLASH2["rope_theta"],
        "attention.causal": False,
        "attention.sliding_window": DFLASH2["sliding_window"],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in DFLASH2["layer_types"]],
    }
    for key, value in keys.items():
        writer.add_key_value(f"dflash.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_mask_token_id(OWN["mask_token_id"])
    for name, values in weights.items():
        writer.add_tensor(_TENSORS[name][0], values.float().numpy())
    finish(writer)
    return path


def dflash2_guess(
    weights: Mapping[str, Tensor], features: Tensor, anchor: int, context: int = 1 << 30, **changes: Any
) -> Tensor:
    """The logits and the selector's queries of a block's masked rows.

    `weights` are float64, named without `.weight`, and include the target's two tables.
    """
    config = DFLASH2 | changes

    def linear(name, x):
        return x @ weights[name].T

    def norm(name, x):
        return rms_norm(x, x.shape[-1:], weights[name], 1e-6)

    def convolved(module, side, x, source):
        changed = linear(f"{module}.kernel_projection", source).view(len(x), 2, _LAGS, -1)[:, side]
        taps = weights[f"{module}.base_kernel"][side] + changed.repeat_interleave(OWN["conv_group_size"], 2)
        return sum(taps[:, lag] * pad(x, (0, 0, lag, 0))[: len(x)] for lag in range(_LAGS))

    z = norm("hidden_norm", linear("fc", features.double()))
    x = weights["model.embed_tokens"][[anchor, *[OWN["mask_token_id"]] * (OWN["block_size"] - 1)]]
    positions = torch.arange(len(z) + len(x))
    angles = positions[:, None] * config["rope_theta"] ** (-torch.arange(0, _SIZE, 2).double() / _SIZE)
    for index, kind in enumerate(config["layer_types"]):
        at, n = f"layers.{index}", norm(f"layers.{index}.input_layernorm", x)
        rows = torch.cat([z, convolved(f"{at}.attention_conv", 0, n, n)])
        q, k, v = (linear(f"{at}.self_attn.{p}_proj", rows).view(len(rows), -1, _SIZE).transpose(0, 1) for p in "qkv")
        q, k = norm(f"{at}.self_attn.q_norm", q), norm(f"{at}.self_attn.k_norm", k)
        if index not in config["no_rope_layers"]:
            pairs = [torch.complex(*head.chunk(2, -1)) * (1j * angles).exp() for head in (q, k)]
            q, k = (torch.cat([pair.real, pair.imag], -1) for pair in pairs)
        seen = (positions[:, None] - positions).abs() < (context if "full" in kind else config["sliding_window"])
        mixed = scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(0, 1).flatten(1)[len(z) :]
        x = x + convolved(f"{at}.attention_conv", 1, linear(f"{at}.self_attn.o_proj", mixed), n)

        n = norm(f"{at}.post_attention_layernorm", x)
        a = convolved(f"{at}.mlp_conv", 0, n, n)
        y = linear(f"{at}.mlp.down_proj", silu(linear(f"{at}.mlp.gate_proj", a)) * linear(f"{at}.mlp.up_proj", a))
        x = x + convolved(f"{at}.mlp_conv", 1, y, n)
    y = norm("norm", x)[1:]
    return torch.cat([linear("lm_head", y), linear("candidate_selector.hidden_projection", y)], 1)

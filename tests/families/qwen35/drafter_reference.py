"""What the drafters compute, in float64 on their safetensors. Shares no code with what it tests."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import silu

from tests.families.qwen35.models import tiny_config

Weights = Mapping[str, Tensor]


def weights_in(*folders: Path) -> dict[str, Tensor]:
    files = [load_file(folder / "model.safetensors") for folder in folders]
    return {name.removesuffix(".weight"): values.double() for file in files for name, values in file.items()}


def dflash_logits(w: Weights, config: Mapping[str, Any], features: Tensor, anchor: int) -> Tensor:
    """Of a block's rows after the first. `w` holds the target's weights too."""
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding

    block, size = config["block_size"], config["head_dim"]
    rope = {"rope_type": "default", "rope_theta": config["rope_theta"]} | (config.get("rope_scaling") or {})
    rotary = Qwen3RotaryEmbedding(Qwen3Config(head_dim=size, rope_parameters=rope))
    positions = torch.arange(len(features) + block)
    age = positions[-block:, None] - positions

    def turned(heads: Tensor) -> Tensor:
        return rotary.attention_scaling * _turned(heads, positions[-len(heads) :], rotary.inv_freq)

    context = _rms(features.double() @ w["fc"].T) * w["hidden_norm"]
    x = w["model.embed_tokens"][[anchor, *[config["mask_token_id"]] * (block - 1)]]
    for index, kind in enumerate(config["layer_types"]):
        layer, slides = _under(w, f"layers.{index}."), kind == "sliding_attention"
        u = _rms(x) * layer["input_layernorm"]
        both = torch.cat([context, u])
        q = turned(_rms(_heads(u, layer["self_attn.q_proj"], size)) * layer["self_attn.q_norm"])
        k = turned(_rms(_heads(both, layer["self_attn.k_proj"], size)) * layer["self_attn.k_norm"])
        hidden = (slides & (age >= config["sliding_window"])) | (config.get("is_causal", slides) & (age < 0))
        mixed = _attention(q, k, _heads(both, layer["self_attn.v_proj"], size), hidden)
        x = _with_ffn(x + mixed @ layer["self_attn.o_proj"].T, layer)
    return (_rms(x[1:]) * w["norm"]) @ w["lm_head"].T


@torch.no_grad()
def mtp_states(w: Weights, states: Tensor, tokens: Sequence[int], **changes: Any) -> Tensor:
    """The head's final states, from normed states and the token after each. Its block and norms are transformers'."""
    from transformers import AutoModel

    body = AutoModel.from_config(tiny_config(num_hidden_layers=1, layer_types=["full_attention"], **changes)).double()
    own = _under(w, "model.") | _under(w, "mtp.")
    body.load_state_dict({name: own[name.removesuffix(".weight")] for name in body.state_dict()})
    body.set_experts_implementation("eager")

    def normed(x: Tensor, norm: str) -> Tensor:
        return torch.func.functional_call(body.norm, {"weight": own[f"pre_fc_norm_{norm}"]}, x)

    x = torch.cat([normed(body.embed_tokens(torch.tensor(tokens)), "embedding"), normed(states, "hidden")], 1)
    return body(inputs_embeds=(x @ own["fc"].T)[None], use_cache=False).last_hidden_state[0]


def final_states(w: Weights, residuals: Tensor) -> Tensor:
    """The target's, from its last residuals."""
    return _rms(residuals.double()) * (1 + w["model.norm"])


def _under(w: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): values for name, values in w.items() if name.startswith(prefix)}


def _rms(x: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def _heads(x: Tensor, projection: Tensor, size: int) -> Tensor:
    return (x @ projection.T).unflatten(1, (-1, size))


def _turned(heads: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    pairs = len(frequencies)
    angles = positions[:, None, None] * frequencies.double()
    turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * (1j * angles).exp()
    return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)


def _attention(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).flatten(1)


def _with_ffn(x: Tensor, layer: Weights) -> Tensor:
    u = _rms(x) * layer["post_attention_layernorm"]
    return x + (silu(u @ layer["mlp.gate_proj"].T) * (u @ layer["mlp.up_proj"].T)) @ layer["mlp.down_proj"].T

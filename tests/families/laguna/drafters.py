"""A random drafter for `tiny_laguna` in each container, and what it computes, in plain float64."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tests.families.laguna.models import BLOCK_NAMES, TINY, add_keys
from tests.support.convert import finish
from tests.support.files import write_safetensors

WIDTH, FFN_WIDTH, LAYERS, HEADS, KV_HEADS, SIZE = TINY["hidden_size"], 96, 2, 6, 2, 32
SETTINGS = {"taps": [0, 2], "block": 8, "mask": 380, "window": 20, "base": 3e4}
FORMS = ["safetensors", "poolside", "lucebox"]


def _random_weights() -> dict[str, Tensor]:
    taps = len(SETTINGS["taps"])
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * SIZE, WIDTH),
        "self_attn.k_proj": (KV_HEADS * SIZE, WIDTH),
        "self_attn.v_proj": (KV_HEADS * SIZE, WIDTH),
        "self_attn.g_proj": (HEADS, WIDTH),
        "self_attn.q_norm": (SIZE,),
        "self_attn.k_norm": (SIZE,),
        "self_attn.o_proj": (WIDTH, HEADS * SIZE),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (FFN_WIDTH, WIDTH),
        "mlp.up_proj": (FFN_WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, FFN_WIDTH),
    }
    shapes = {"fc": (WIDTH, taps * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    shapes |= {f"aux_hidden_norms.{tap}": (WIDTH,) for tap in range(taps)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    normal = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: 1 + 0.3 * x if x.ndim == 1 else x * x.shape[1] ** -0.5 for name, x in normal.items()}


WEIGHTS = _random_weights()


def tiny_dflash(folder: Path, form: str) -> Path:
    return _safetensors(folder) if form == "safetensors" else _gguf(folder / f"{form}.gguf", form)


def dflash_logits(target: Mapping[str, Tensor], features: Tensor, anchor: int, **changes: Any) -> Tensor:
    """Of a block's rows after the first. Shares no code with what it tests."""
    settings, w = SETTINGS | changes, {name: values.double() for name, values in WEIGHTS.items()}
    positions = torch.arange(len(features) + settings["block"])
    age = positions[len(features) :, None] - positions
    hidden = (age < 0) | (age >= settings["window"])
    turns = (1j * positions[:, None, None] * settings["base"] ** -(torch.arange(0, SIZE, 2).double() / SIZE)).exp()

    def norm(x: Tensor, name: str) -> Tensor:
        return w[name] * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def heads(x: Tensor, name: str) -> Tensor:
        return (x @ w[name].T).unflatten(1, (-1, SIZE))

    def turned(x: Tensor) -> Tensor:
        pairs = torch.complex(*x.chunk(2, -1)) * turns[-len(x) :]
        return torch.cat([pairs.real, pairs.imag], -1)

    taps = [norm(tap, f"aux_hidden_norms.{j}") for j, tap in enumerate(features.double().split(WIDTH, 1))]
    context = norm(torch.cat(taps, 1) @ w["fc"].T, "hidden_norm")
    x = target["model.embed_tokens.weight"][[anchor] + [settings["mask"]] * (settings["block"] - 1)].double()
    for index in range(LAYERS):
        layer, attention = f"layers.{index}.", f"layers.{index}.self_attn."
        both = norm(torch.cat([context, x]), f"{layer}input_layernorm")
        u = both[len(context) :]
        q = turned(norm(heads(u, f"{attention}q_proj"), f"{attention}q_norm"))
        k = turned(norm(heads(both, f"{attention}k_proj"), f"{attention}k_norm"))
        k, v = (part.repeat_interleave(HEADS // KV_HEADS, 1) for part in (k, heads(both, f"{attention}v_proj")))
        shares = (torch.einsum("qhd,khd->hqk", q, k) * SIZE**-0.5).masked_fill(hidden, -torch.inf).softmax(-1)
        gated = torch.einsum("hqk,khd->qhd", shares, v) * softplus(u @ w[f"{attention}g_proj"].T)[..., None]
        x = x + gated.flatten(1) @ w[f"{attention}o_proj"].T
        u = norm(x, f"{layer}post_attention_layernorm")
        gate, up, down = (w[f"{layer}mlp.{part}_proj"] for part in ("gate", "up", "down"))
        x = x + (silu(u @ gate.T) * (u @ up.T)) @ down.T
    return norm(x[1:], "norm") @ target["lm_head.weight"].double().T


def _safetensors(folder: Path) -> Path:
    tensors = dict(WEIGHTS)
    for attention in (f"layers.{index}.self_attn" for index in range(LAYERS)):
        tensors[f"{attention}.qkv_proj"] = torch.cat([tensors.pop(f"{attention}.{part}_proj") for part in "qkv"])
    own = {"block_size": SETTINGS["block"], "mask_token_id": SETTINGS["mask"], "target_layer_ids": SETTINGS["taps"]}
    return write_safetensors(
        folder,
        {f"{name}.weight": values for name, values in tensors.items()},
        model_type="laguna",
        architectures=["DFlashLagunaForCausalLM"],
        sliding_window=SETTINGS["window"],
        rope_theta=SETTINGS["base"],
        dflash_config=own | {"causal": True},
    )


def _gguf(path: Path, form: str) -> Path:
    writer = gguf.GGUFWriter(path, "dflash" if form == "poolside" else "dflash-draft")
    norms = [values for name, values in WEIGHTS.items() if name.startswith("aux")]
    keys = {"attention.sliding_window": SETTINGS["window"], "rope.freq_base": SETTINGS["base"]}
    if form == "poolside":
        tensors = {"fc": WEIGHTS["fc"], "enc.output_norm": WEIGHTS["hidden_norm"], "enc.aux_norm": torch.stack(norms)}
        keys |= {"decoder_arch": "laguna", "block_size": SETTINGS["block"]}
        keys["target_layers"] = [tap + 1 for tap in SETTINGS["taps"]]
        writer.add_mask_token_id(SETTINGS["mask"])
    else:
        tensors = {f"dflash.{name}": WEIGHTS[name] for name in ("fc", "hidden_norm")}
        tensors |= {f"dflash.aux_hidden_norm.{tap}": norm for tap, norm in enumerate(norms)}
        tensors |= {f"dflash.{head}.proj": torch.ones(4, WIDTH) for head in ("domino", "dspark")}
        keys |= {"dflash.block_size": SETTINGS["block"], "dflash.target_layer_ids": SETTINGS["taps"]}
        keys |= {"dflash.mask_token_id": SETTINGS["mask"], "attention.head_count": 32}  # its head counts may be wrong
    for name, values in WEIGHTS.items():
        if name.startswith("layers."):
            _, index, module = name.split(".", 2)
            tensors[f"blk.{index}.{BLOCK_NAMES[module]}"] = values
    add_keys(writer, keys)
    for name, values in (tensors | {"output_norm": WEIGHTS["norm"]}).items():
        writer.add_tensor(f"{name}.weight", values.numpy())
    finish(writer)
    return path

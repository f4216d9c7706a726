"""Random drafters for `tiny_qwen35`, in each form that they are published in."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tests.families.qwen35.models import TINY, tiny_qwen35
from tests.support.convert import finish

DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "hidden_size": TINY["hidden_size"],
    "vocab_size": TINY["vocab_size"],
    "num_target_layers": TINY["num_hidden_layers"],
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e4,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "use_sliding_window": True,
    "block_size": 8,
    "mask_token_id": 380,
    "target_layer_ids": [0, 2, 3],
}

# Of each GGUF dialect: its architecture, and its names for fc, the norm after it and the norm before the FFN.
DFLASH_GGUFS = {
    "llama.cpp": ("dflash", "fc", "enc.output_norm", "ffn_norm"),
    "lucebox": ("qwen35-dflash-draft", "dflash.fc", "dflash.hidden_norm", "ffn_norm"),
    "forks": ("dflash-draft", "dflash_fc", "dflash_hidden_norm", "post_attention_norm"),
}

_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_MTP_NAMES = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.layers.0.post_attention_layernorm": "post_attention_norm",
    **{f"mtp.layers.0.{name}": own for name, own in _LAYER_NAMES.items()},
    "mtp.layers.0.mlp.gate": "ffn_gate_inp",
    "mtp.layers.0.mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mtp.layers.0.mlp.experts.down_proj": "ffn_down_exps",
    "mtp.layers.0.mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mtp.layers.0.mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def tiny_dflash(folder: Path, *, form: str = "safetensors", seed: int = 0, **changes: Any) -> Path:
    """Always writes safetensors. Returns their folder, or for the form "bare" or a GGUF dialect, a file within it."""
    folder.mkdir(parents=True, exist_ok=True)
    config = DFLASH | changes
    width, layers = config["hidden_size"], range(config["num_hidden_layers"])
    shapes = {"fc": (width, len(config["target_layer_ids"]) * width), "hidden_norm": (width,), "norm": (width,)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in layers for name, shape in _layer_shapes(config).items()}
    weights = _random(shapes, seed, norm_mean=1)
    save_file(weights, folder / "model.safetensors")
    if form == "bare":
        return folder / "model.safetensors"

    nested = {key: config[key] for key in ("mask_token_id", "target_layer_ids")}
    outer = {key: value for key, value in config.items() if key not in nested}
    (folder / "config.json").write_text(json.dumps(outer | {"dflash_config": nested}))
    if form == "safetensors":
        return folder

    architecture, fc, hidden_norm, ffn_norm = DFLASH_GGUFS[form]
    names = {"fc": fc, "hidden_norm": hidden_norm, "norm": "output_norm"}
    for name, own in (_LAYER_NAMES | {"post_attention_layernorm": ffn_norm}).items():
        names |= {f"layers.{layer}.{name}": f"blk.{layer}.{own}" for layer in layers}
    writer = gguf.GGUFWriter(path := folder / f"{folder.name}.gguf", architecture)
    _add_dflash_settings(writer, config, form)
    _add_tensors(writer, {f"{own}.weight": weights[f"{name}.weight"] for name, own in names.items()})
    finish(writer)
    return path


def tiny_qwen35_mtp(folder: Path, *, gguf: bool = False, seed: int = 0, **config: Any) -> Path:
    """`tiny_qwen35` with an MTP head."""
    path = tiny_qwen35(folder, gguf=gguf, seed=seed, **config)
    config = TINY | config
    width = config["hidden_size"]
    shapes = {f"mtp.layers.0.{name}": shape for name, shape in _layer_shapes(config, gated=True).items()}
    shapes |= {f"mtp.{norm}": (width,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head = _random(shapes | {"mtp.fc": (width, 2 * width)}, seed + 1, norm_mean=0)
    model = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    save_file(model | head, folder / "model.safetensors")
    if gguf:
        layers = config["num_hidden_layers"]
        stored = {name.removesuffix(".weight"): values.float() + (values.ndim == 1) for name, values in head.items()}
        tensors = {f"blk.{layers}.{_MTP_NAMES[name]}.weight": values for name, values in stored.items()}
        recurrent = [layer % 4 != 3 for layer in range(layers)] + [False]
        settings = {"block_count": layers + 1, "nextn_predict_layers": 1, "attention.recurrent_layers": recurrent}
        rewrite_gguf(path, tensors, settings)
    return path


def rounded(weights: Mapping[str, Tensor], quant: str) -> dict[str, Tensor]:
    """The matrices as a type rounds them, and the vectors as they are."""
    kind = gguf.GGMLQuantizationType[quant]

    def matrix(values: Tensor) -> Tensor:
        return torch.tensor(gguf.dequantize(gguf.quantize(values.float().numpy(), kind), kind), dtype=values.dtype)

    return {name: matrix(values) if values.ndim > 1 else values for name, values in weights.items()}


def rewrite_gguf(path: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, Any] = {}) -> Path:
    """Add tensors and settings to a Qwen3.5 file, or replace them."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(new := path.with_suffix(".new"), reader.fields["general.architecture"].contents())
    metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(writer.arch)}
    _add_keys(writer, metadata | {f"{writer.arch}.{key}": value for key, value in settings.items()})
    writer.add_tokenizer_model("none")
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _add_tensors(writer, tensors)
    finish(writer)
    return new.replace(path)


def _layer_shapes(config: Mapping[str, Any], gated: bool = False) -> dict[str, tuple[int, ...]]:
    width, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    return {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries * (1 + gated), width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        **(
            _mixture_shapes(config)
            if "num_experts" in config
            else _ffn_shapes("mlp", width, config["intermediate_size"])
        ),
    }


def _ffn_shapes(module: str, width: int, ffn_width: int) -> dict[str, tuple[int, ...]]:
    up = (ffn_width, width)
    return {f"{module}.gate_proj": up, f"{module}.up_proj": up, f"{module}.down_proj": up[::-1]}


def _mixture_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    width, count, ffn_width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    return {
        "mlp.gate": (count, width),
        "mlp.experts.gate_up_proj": (count, 2 * ffn_width, width),
        "mlp.experts.down_proj": (count, width, ffn_width),
        "mlp.shared_expert_gate": (1, width),
        **_ffn_shapes("mlp.shared_expert", width, config["shared_expert_intermediate_size"]),
    }


def _random(shapes: Mapping[str, tuple[int, ...]], seed: int, norm_mean: int) -> dict[str, Tensor]:
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        values = norm_mean + 0.2 * values if len(shape) == 1 else values * shape[-1] ** -0.5
        weights[name if len(shape) == 3 else f"{name}.weight"] = values.bfloat16()
    return weights


def _add_dflash_settings(writer: gguf.GGUFWriter, config: Mapping[str, Any], form: str) -> None:
    keys = {
        "block_count": config["num_hidden_layers"],
        "rope.freq_base": config["rope_theta"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }
    if form == "llama.cpp":
        keys |= {"block_size": config["block_size"], "target_layers": [tap + 1 for tap in config["target_layer_ids"]]}
        writer.add_mask_token_id(config["mask_token_id"])
        writer.add_token_list([str(token) for token in range(config["vocab_size"])])
    else:
        keys |= {f"dflash.{key}": config[key] for key in ("block_size", "mask_token_id", "target_layer_ids")}
        keys["vocab_size"] = config["vocab_size"]
    if form != "lucebox":
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    if "is_causal" in config:
        keys["attention.causal"] = config["is_causal"]
    if yarn := config.get("rope_scaling"):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
    _add_keys(writer, {f"{writer.arch}.{key}": value for key, value in keys.items()})


def _add_keys(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _add_tensors(writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor]) -> None:
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType["BF16" if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(values.float().numpy(), kind), raw_dtype=kind)

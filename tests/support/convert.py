"""Writes transformers' weights as a GGUF in llama.cpp's layout. Shares no code with the loaders that it tests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor


def convert(config: Any, weights: Mapping[str, Tensor], quant: str, path: Path) -> dict[str, Tensor]:
    """Returns the weights as the file's type rounds them."""
    is_qwen = config.model_type == "qwen3_5_text"
    architecture = gguf.MODEL_ARCH.QWEN35 if is_qwen else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    _add_settings(writer, config, is_qwen)

    rounded = {}
    for name, values in weights.items():
        kind = gguf.GGMLQuantizationType[quant if values.ndim == 2 else "F32"]
        rounded[name] = torch.tensor(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
        laid_out = (_qwen35_layout if is_qwen else _llama_layout)(config, name, values).contiguous()
        own_name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        writer.add_tensor(own_name, gguf.quantize(laid_out.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return rounded


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, config: Any, is_qwen: bool) -> None:
    rope = config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config.head_dim * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_divisors(config.head_dim, rope))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if is_qwen:
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_array("qwen35.attention.recurrent_layers", [t == "linear_attention" for t in config.layer_types])


def _llama3_divisors(head_size: int, rope: Mapping[str, Any]) -> np.ndarray:
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    slowing = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return (1 / slowing).astype(np.float32)


def _llama_layout(config: Any, name: str, values: Tensor) -> Tensor:
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return values
    size = config.head_dim
    return values[[row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(values))]]


def _qwen35_layout(config: Any, name: str, values: Tensor) -> Tensor:
    if "linear_attn" not in name:
        return values + 1 if name.endswith("norm.weight") else values
    key_heads, value_heads, size = (
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
    )
    heads = [head % key_heads * (value_heads // key_heads) + head // key_heads for head in range(value_heads)]
    wide = [head * size + index for head in heads for index in range(size)]
    first = 2 * key_heads * size
    match name.removesuffix(".weight").rpartition(".")[2]:
        case "in_proj_qkv" | "conv1d":
            return values.flatten(1)[[*range(first), *(first + row for row in wide)]]
        case "in_proj_z":
            return values[wide]
        case "in_proj_a" | "in_proj_b" | "dt_bias":
            return values[heads]
        case "A_log":
            return -values[heads].exp()
        case "out_proj":
            return values[:, wide]
    return values

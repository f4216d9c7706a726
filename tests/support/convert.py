"""Writes transformers' weights as a GGUF in llama.cpp's layout. Shares no code with the loaders that it tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor


@dataclass(frozen=True)
class Conversion:
    """The GGUF to write, and where its architecture departs from the common case."""

    architecture: str
    quant: str
    layout: Callable[[Any, str, Tensor], Tensor] = lambda config, name, values: values
    add_extras: Callable[[gguf.GGUFWriter, Any], None] = lambda writer, config: None
    aliases: Mapping[str, str] = field(default_factory=dict)  # last parts of names that `gguf` knows by another


def convert(config: Any, weights: Mapping[str, Tensor], conversion: Conversion, path: Path) -> dict[str, Tensor]:
    """Returns the weights as the file's type rounds them."""
    architecture = next(known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == conversion.architecture)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, conversion.architecture)
    writer.add_tokenizer_model("none")
    _add_settings(writer, config)
    conversion.add_extras(writer, config)

    rounded = {}
    for name, values in weights.items():
        kind = gguf.GGMLQuantizationType[conversion.quant if values.ndim == 2 else "F32"]
        rounded[name] = torch.tensor(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
        laid_out = conversion.layout(config, name, values).contiguous()
        module, _, last = name.rpartition(".")
        own_name = names.get_name(f"{module}.{conversion.aliases.get(last, last)}", try_suffixes=(".weight", ".bias"))
        writer.add_tensor(own_name, gguf.quantize(laid_out.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return rounded


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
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
    if rope["rope_type"] not in ("default", "llama3"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)

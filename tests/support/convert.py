"""Writes transformers' weights as a GGUF in llama.cpp's layout. Shares no code with the loaders that it tests."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

ROUTERS = ("mlp.gate.weight", "mlp.shared_expert_gate.weight")  # stay float32 in a quantised file


@dataclass(frozen=True)
class Conversion:
    """The GGUF to write, and where its architecture departs from the common case."""

    architecture: str
    quant: str
    layout: Callable[[Any, str, Tensor], Tensor] = lambda config, name, values: values
    add_extras: Callable[[gguf.GGUFWriter, Any], None] = lambda writer, config: None
    aliases: Mapping[str, str] = field(default_factory=dict)  # last parts of names that `gguf` knows by another
    rename: Callable[[str], str] | None = None  # to the GGUF's names, for an architecture that `gguf` does not know
    add_settings: Callable[[gguf.GGUFWriter, Any], None] | None = None  # in place of the common ones
    quants: Mapping[str, str] = field(default_factory=dict)  # by the end of a name, in place of `quant`
    fused: bool = False  # keeps the experts' gates and ups in one tensor


def convert(config: Any, weights: Mapping[str, Tensor], conversion: Conversion, path: Path) -> dict[str, Tensor]:
    """Returns the weights as the file's type rounds them."""
    rename = conversion.rename or _renamer(conversion, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, conversion.architecture)
    writer.add_tokenizer_model("none")
    (conversion.add_settings or _add_settings)(writer, config)
    conversion.add_extras(writer, config)

    rounded = {}
    for name, values in weights.items():
        parts = []
        for part_name, part in _parts(name, values, conversion.fused):
            kind = _kind(conversion, part_name, part)
            parts.append(torch.tensor(gguf.dequantize(gguf.quantize(part.numpy(), kind), kind)))
            laid_out = conversion.layout(config, part_name, part).contiguous()
            writer.add_tensor(rename(part_name), gguf.quantize(laid_out.numpy(), kind), raw_dtype=kind)
        rounded[name] = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    finish(writer)
    return rounded


def permuted(config: Any, name: str, values: Tensor) -> Tensor:
    """The layout of a Llama's queries and keys."""
    if not name.endswith(("q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias")):
        return values
    size = config.head_dim
    return values[[row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(values))]]


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _parts(name: str, values: Tensor, fused: bool) -> Iterator[tuple[str, Tensor]]:
    """Stacks of experts gain the usual ending, and their gates part from their ups."""
    if name.endswith("experts.gate_up_proj") and not fused:
        for projection, half in zip(("gate", "up"), values.chunk(2, 1), strict=True):
            yield name.replace("gate_up_proj", f"{projection}_proj.weight"), half.contiguous()
    else:
        yield (f"{name}.weight" if name.endswith("_proj") else name), values


def _kind(conversion: Conversion, name: str, values: Tensor) -> gguf.GGMLQuantizationType:
    is_quantised = name.endswith("_proj.weight") or (values.ndim == 2 and not name.endswith(ROUTERS))
    usual = conversion.quant if is_quantised else "F32"
    return gguf.GGMLQuantizationType[next((own for end, own in conversion.quants.items() if name.endswith(end)), usual)]


def _renamer(conversion: Conversion, layers: int) -> Callable[[str], str]:
    architecture = next(known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == conversion.architecture)
    names = gguf.get_tensor_name_map(architecture, layers)

    def rename(name: str) -> str:
        module, _, last = name.rpartition(".")
        return names.get_name(f"{module}.{conversion.aliases.get(last, last)}", try_suffixes=(".weight", ".bias"))

    return rename


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    if hasattr(config, "intermediate_size"):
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
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_float32(f"{writer.arch}.rope.freq_base_swa", local["rope_theta"])
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)

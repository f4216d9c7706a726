from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from tests.support.convert import Conversion
from tests.support.models import SIZES, make_tiny
from tests.support.suite import Models

TINY = SIZES | {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDER = REAL_HEADS | {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 1}


def tiny_qwen35(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    """A random Qwen3.5: three DeltaNet blocks, then one of attention."""
    from transformers import Qwen3_5TextConfig

    conversion = Conversion("qwen35", quant, _layout, _add_settings, {"dt_bias": "dt_proj.bias"}) if gguf else None
    return make_tiny(folder, Qwen3_5TextConfig(**TINY | config), seed, conversion, _shift)


def _shift(name: str) -> float:
    if name.endswith("A_log"):
        return -2  # slow decays, so that early tokens still matter
    return -1 if name.endswith("norm.weight") and "linear_attn" not in name else 0  # these norms add 1 themselves


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_array("qwen35.attention.recurrent_layers", [kind == "linear_attention" for kind in config.layer_types])


def _layout(config: Any, name: str, values: Tensor) -> Tensor:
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


MODELS = Models(
    tiny_qwen35,
    variants={"tied": {"tie_word_embeddings": True}, "real-heads": REAL_HEADS},
    gpu_variants={"real-heads": WIDER, "real-heads-q8_0": WIDER | {"gguf": True, "quant": "Q8_0"}},
    synthetic=["qwen35-27b"],
)

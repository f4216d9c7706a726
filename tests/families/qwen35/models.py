from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file
from torch import Tensor

from tests.support.chat_models import CHAT_VOCAB
from tests.support.chat_templates import TAGGED
from tests.support.convert import Conversion, finish
from tests.support.images import add_chat, add_random_tower
from tests.support.models import SIZES, make_tiny, reference_logits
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
MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
REAL_ROUTER = {"num_experts": 256, "num_experts_per_tok": 8}
TOWER = {"depth": 2, "hidden_size": 96, "num_heads": 4, "intermediate_size": 80, "out_hidden_size": 128}
TOWER |= {"patch_size": 16, "num_position_embeddings": 36}
PIXELS = {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, "patch_size": 16, "merge_size": 2}
PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
VISION_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")


def tiny_config(**changes: Any) -> Any:
    """With the settings in `MOE`, that of a mixture of experts."""
    from transformers import Qwen3_5MoeTextConfig, Qwen3_5TextConfig

    if "num_experts" not in changes:
        return Qwen3_5TextConfig(**TINY | changes)
    return Qwen3_5MoeTextConfig(**{key: value for key, value in (TINY | changes).items() if key != "intermediate_size"})


def tiny_qwen35(
    folder: Path,
    *,
    gguf: bool = False,
    quant: str = "BF16",
    seed: int = 0,
    writing: Mapping[str, Any] = {},
    **changes: Any,
) -> Path:
    """A random Qwen3.5: three DeltaNet blocks, then one of attention. `writing` has more fields of its conversion."""
    architecture = "qwen35moe" if "num_experts" in changes else "qwen35"
    conversion = Conversion(architecture, quant, _layout, _add_settings, {"dt_bias": "dt_proj.bias"}, **writing)
    return make_tiny(folder, tiny_config(**changes), seed, conversion if gguf else None, _shift)


def seeing_qwen35(folder: Path, **changes: Any) -> Path:
    """A tiny one with a tower, a tokenizer and a template. Like the real tower's, its heads are no power of two."""
    from transformers import Qwen3_5Config, Qwen3_5MoeConfig

    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
    changes = {"vocab_size": CHAT_VOCAB, "rope_parameters": rope} | changes
    ids = add_chat(tiny_qwen35(folder, **changes), TAGGED, VISION_TOKENS)
    named = dict(zip(("vision_start_token_id", "image_token_id", "vision_end_token_id"), ids, strict=True))
    kind = Qwen3_5MoeConfig if "num_experts" in changes else Qwen3_5Config
    config = kind(text_config=tiny_config(**changes).to_dict(), vision_config=TOWER, **named)
    return add_random_tower(folder, config, "model.language_model.", PIXELS)


def write_mmproj(folder: Path, path: Path, **settings: Any) -> Path:
    """The tower of `seeing_qwen35` as llama.cpp converts it."""
    writer, names = gguf.GGUFWriter(path, "clip"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, TOWER["depth"])
    writer.add_type("mmproj")
    writer.add_string("clip.projector_type", settings.pop("projector", "qwen3vl_merger"))
    writer.add_array("clip.vision.is_deepstack_layers", settings.pop("deepstack", [False] * TOWER["depth"]))
    own = {"block_count": 2, "embedding_length": 96, "attention.head_count": 4, "feed_forward_length": 80}
    for key, value in (own | {"projection_dim": 128, "patch_size": 16, "image_size": 96} | settings).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    merger = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for name, values in load_file(folder / "model.safetensors").items():
        layer, _, last = name.removeprefix("model.visual.").rpartition(".")
        if name.endswith("patch_embed.proj.weight"):
            for frame, ending in enumerate(("", ".1")):
                writer.add_tensor(f"v.patch_embd.weight{ending}", values[:, :, frame].float().contiguous().numpy())
        elif name.startswith("model.visual."):
            kind = gguf.GGMLQuantizationType["BF16" if values.ndim == 2 else "F32"]
            known = merger.get(layer) or names.get_name(f"visual.{layer}")
            writer.add_tensor(f"{known}.{last}", gguf.quantize(values.float().numpy(), kind), raw_dtype=kind)
    finish(writer)
    return path


def _shift(name: str) -> float:
    if name.endswith("A_log"):
        return -2  # slow decays, so that early tokens still matter
    return -1 if name.endswith("norm.weight") and "linear_attn" not in name else 0  # these norms add 1 themselves


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurrent)
    if writer.arch == "qwen35moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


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
    reference=reference_logits,
    variants={"tied": {"tie_word_embeddings": True}, "real-heads": REAL_HEADS, "real-router": MOE | REAL_ROUTER},
    state_variants={"moe": MOE},
    gpu_variants={
        "real-heads": WIDER,
        "real-heads-q8_0": WIDER | {"gguf": True, "quant": "Q8_0"},
        "moe": MOE,
        "real-router-q8_0": MOE | REAL_ROUTER | {"gguf": True, "quant": "Q8_0"},
    },
    synthetic=["qwen35-27b", "qwen35-35b-a3b"],
)

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file

from tests.support.convert import Conversion
from tests.support.files import write_safetensors
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.nvfp4 import MODELOPT, dequantised, quantised
from tests.support.suite import Models

FULL, SLIDING = "full_attention", "sliding_attention"
TINY = SIZES | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "sliding_window": 24,
    "num_attention_heads": 20,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "embed_scale": 1.7,
    "ffn_clamp_threshold": 1.5,
    "use_gated_attention": True,
    "use_valres": True,
}
BARE = {"embed_scale": None, "ffn_clamp_threshold": None, "use_gated_attention": False, "use_valres": False}
REAL_HEADS = {"head_dim": 128, "num_attention_heads": 10, "num_key_value_heads": 1}

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def tiny_ricursive(
    folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, scalar: str = "attn_vres_lambda", **config
) -> Path:
    """A random Ripple with 10 query heads to a key head. `scalar` is the GGUF's name for the value residual's."""
    from tests.families.ricursive.reference import RicursiveConfig

    conversion = Conversion("ricursive", quant, rename=partial(_rename, scalar), add_extras=_add_settings)
    return make_tiny(folder, RicursiveConfig(**TINY | config), seed, conversion if gguf else None)


def nvfp4_and_twin(source: Path, folder: Path, pattern: str = r"mlp\.") -> tuple[Path, Path]:
    """A model's matrices that match as ModelOpt writes them, in two shards; and the floats that those stand for."""
    config, twin = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    tensors = dict(twin)
    for name in [name for name, values in twin.items() if values.ndim == 2 and re.search(pattern, name)]:
        tensors |= quantised(name, twin[name])
        twin[name] = dequantised(tensors, name)
    shards = [dict(sorted(tensors.items())[first::2]) for first in (0, 1)]
    return (
        write_safetensors(folder / "nvfp4", *shards, **config, quantization_config=MODELOPT),
        write_safetensors(folder / "twin", twin, **config),
    )


def _rename(scalar: str, name: str) -> str:
    index, module = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+?)(?:\.weight)?", name).groups()
    return f"{f'blk.{index}.' if index else ''}{(_NAMES | {'self_attn.value_res_lambda': scalar})[module]}.weight"


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_array("ricursive.attention.sliding_window_pattern", [kind == SLIDING for kind in config.layer_types])
    if config.embed_scale:
        writer.add_embedding_scale(config.embed_scale)
    if config.ffn_clamp_threshold:
        writer.add_float32("ricursive.swiglu_clamp", config.ffn_clamp_threshold)


MODELS = Models(
    tiny_ricursive,
    reference=reference_logits,
    variants={"bare": BARE, "real-heads": REAL_HEADS},
    gpu_variants={"real-heads": REAL_HEADS},
    synthetic=["ripple-65b-nvfp4"],
)

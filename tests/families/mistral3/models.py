from pathlib import Path
from typing import Any

from tests.support.convert import Conversion, permuted
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

# The published models sharpen from 8,192 or 16,384 tokens on.
ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 32}
ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def tiny_mistral3(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    from transformers import Ministral3Config

    made = Ministral3Config(**SIZES | {"rope_parameters": dict(ROPE)} | config)
    return make_tiny(folder, made, seed, Conversion("mistral3", quant, permuted, _add_rope) if gguf else None)


def _add_rope(writer: Any, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


MODELS = Models(
    tiny_mistral3,
    reference=reference_logits,
    variants={"damped": {"rope_parameters": ROPE | {"mscale_all_dim": 0.5}, "tie_word_embeddings": True}},
)

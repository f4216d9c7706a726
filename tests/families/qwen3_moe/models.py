from pathlib import Path
from typing import Any

import gguf

from tests.support.convert import Conversion
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}


def tiny_qwen3_moe(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    from transformers import Qwen3MoeConfig

    conversion = Conversion("qwen3moe", quant, add_extras=_add_experts) if gguf else None
    return make_tiny(folder, Qwen3MoeConfig(**SIZES | EXPERTS | config), seed, conversion)


def _add_experts(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if (rope := config.rope_parameters)["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


MODELS = Models(
    tiny_qwen3_moe,
    reference=reference_logits,
    variants={"yarn": {"rope_parameters": YARN}},
    gpu_variants={"real-heads": {"head_dim": 128}},
    synthetic=["qwen3-30b-a3b"],
)

from pathlib import Path
from typing import Any

from tests.support.convert import Conversion
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

REAL_HEADS = {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def tiny_qwen3(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    from transformers import Qwen3Config

    return make_tiny(folder, Qwen3Config(**SIZES | config), seed, Conversion("qwen3", quant) if gguf else None)


MODELS = Models(
    tiny_qwen3,
    reference=reference_logits,
    variants={"tied": {"tie_word_embeddings": True}, "real-heads": REAL_HEADS, "large-eps": {"rms_norm_eps": 0.1}},
    gpu_variants={"real-heads": REAL_HEADS},
    synthetic=["qwen3-0.6b"],
)

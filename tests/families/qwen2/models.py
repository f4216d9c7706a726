from pathlib import Path
from typing import Any

from tests.support.convert import Conversion
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}


def tiny_qwen2(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    from transformers import Qwen2Config

    conversion = Conversion("qwen2", quant, add_extras=_add_yarn) if gguf else None
    return make_tiny(folder, Qwen2Config(**SIZES | config), seed, conversion)


def _add_yarn(writer: Any, config: Any) -> None:
    if context := config.rope_parameters.get("original_max_position_embeddings"):
        writer.add_rope_scaling_orig_ctx_len(context)


MODELS = Models(
    tiny_qwen2,
    reference=reference_logits,
    variants={"tied-yarn": {"tie_word_embeddings": True, "rope_parameters": YARN}},
)

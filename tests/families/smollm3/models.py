from pathlib import Path
from typing import Any

import gguf

from tests.support.convert import Conversion, permuted
from tests.support.models import SIZES, make_tiny, reference_logits
from tests.support.suite import Models

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
OWN_SIZES = {"num_hidden_layers": 5, "pad_token_id": None, "tie_word_embeddings": True}


def tiny_smollm3(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    from transformers import SmolLM3Config

    conversion = Conversion("smollm3", quant, permuted, _add_yarn) if gguf else None
    return make_tiny(folder, SmolLM3Config(**SIZES | OWN_SIZES | config), seed, conversion)


def _add_yarn(writer: gguf.GGUFWriter, config: Any) -> None:
    if (rope := config.rope_parameters)["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


MODELS = Models(
    tiny_smollm3,
    reference=reference_logits,
    variants={"untied": {"tie_word_embeddings": False}, "yarn": {"rope_parameters": YARN}},
    gpu_variants={"yarn": {"rope_parameters": YARN, "head_dim": 128}},
)

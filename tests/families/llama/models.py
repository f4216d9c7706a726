from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tests.support.convert import Conversion, permuted
from tests.support.models import SIZES, make_tiny, reference_logits, smollm2
from tests.support.suite import Models

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def tiny_llama(
    folder: Path, *, gguf: bool = False, quant: str = "BF16", window: int | None = None, seed: int = 0, **config: Any
) -> Path:
    """A random Llama, or with a window a Mistral."""
    from transformers import LlamaConfig, MistralConfig

    fields = SIZES | config
    made = LlamaConfig(**fields) if window is None else MistralConfig(sliding_window=window, **fields)
    return make_tiny(folder, made, seed, Conversion("llama", quant, permuted, _add_divisors) if gguf else None)


def _add_divisors(writer: gguf.GGUFWriter, config: Any) -> None:
    rope, size = config.rope_parameters, config.head_dim
    if rope["rope_type"] == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        turns = rope["original_max_position_embeddings"] / wavelengths
        slowing = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
        writer.add_tensor("rope_freqs.weight", (1 / slowing).astype(np.float32))


MODELS = Models(
    tiny_llama,
    reference=reference_logits,
    variants={
        "tied-biased": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    },
    state_variants={"ring": {"window": 24}},
    gpu_variants={"ring": {"window": 50, "head_dim": 128}, "q4_0": {"gguf": True, "quant": "Q4_0"}},
    real={"smollm2": lambda folder: smollm2()},
)

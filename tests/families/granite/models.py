from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file, save_file

from tests.support.convert import Conversion, permuted
from tests.support.models import SIZES, VOCAB, make_tiny, reference_logits
from tests.support.suite import Models

# The published vocabularies are no multiple of 16.
OWN_SIZES = {"vocab_size": VOCAB + 3, "hidden_size": 256, "intermediate_size": 128}
FACTORS = {"embedding_multiplier": 1.5, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.25}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}


PUBLISHED = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def publish(folder: Path) -> None:
    """Gives the experts the names that they have in the published files."""
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    for own, published in PUBLISHED.items():
        tensors = {name.replace(own, published): values for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors")


def tiny_granite(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    """Dense, unless the config counts experts."""
    from transformers import GraniteConfig, GraniteMoeConfig

    mixture = "num_local_experts" in config
    made = (GraniteMoeConfig if mixture else GraniteConfig)(**SIZES | OWN_SIZES | FACTORS | config)
    conversion = Conversion(made.model_type, quant, permuted, _add_factors, rename=_rename)
    return make_tiny(folder, made, seed, conversion if gguf else None)


def _rename(name: str) -> str:
    name = name.replace("block_sparse_moe.router", "mlp.gate").replace("block_sparse_moe", "mlp")
    maps = (gguf.get_tensor_name_map(kind, 2) for kind in (gguf.MODEL_ARCH.GRANITE, gguf.MODEL_ARCH.GRANITE_MOE))
    return next(filter(None, (names.get_name(name, try_suffixes=(".weight", ".bias")) for names in maps)))


def _add_factors(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)


MODELS = Models(
    tiny_granite,
    reference=reference_logits,
    variants={"tied-biased": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}},
    state_variants={"experts": EXPERTS},
    gpu_variants={"experts": EXPERTS},
)

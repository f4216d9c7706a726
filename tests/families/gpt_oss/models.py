from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import save_file

from tests.support.convert import Conversion, convert
from tests.support.models import SIZES, make_tiny, random_weights, reference_logits
from tests.support.suite import Models

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 128}
OWN = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 24}


def tiny_gpt_oss(folder: Path, *, gguf: bool = False, quant: str = "BF16", seed: int = 0, **config: Any) -> Path:
    """Its gates and ups are large enough to be clamped."""
    from transformers import GptOssConfig

    made = GptOssConfig(**SIZES | OWN | {"rope_parameters": YARN | {"rope_theta": 1e4}} | config)
    if not gguf:
        return make_tiny(folder, made, seed, None, _shift)
    folder.mkdir(parents=True, exist_ok=True)
    weights, path = random_weights(made, seed, _shift), folder / f"{folder.name}.gguf"
    rounded = convert(made, dict(_unfused(weights)), _conversion(quant), path)
    for name, values in weights.items():
        parts = [rounded[own] for own, _ in _unfused({name: values})]
        whole = torch.stack(parts, 2).flatten(1, 2) if len(parts) > 1 else parts[0]
        weights[name] = (whole.mT if whole.ndim == 3 else whole).contiguous()
    made.dtype = torch.bfloat16 if quant == "BF16" else torch.float32
    made.save_pretrained(folder)
    save_file({name: values.to(made.dtype) for name, values in weights.items()}, folder / "model.safetensors")
    return path


def _shift(name: str) -> Any:
    return torch.tensor([6.5, -6.5, 0, 0, 0, 0, 0, 0]).repeat(24) if name.endswith("gate_up_proj_bias") else 0


def _unfused(weights: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """As llama.cpp's converter has them: outputs before inputs, and gates apart from ups."""
    for name, values in weights.items():
        if ".experts." not in name:
            yield name + ".weight" * name.endswith("sinks"), values
            continue
        name = name.replace("_bias", ".bias") if values.ndim == 2 else f"{name}.weight"
        values = values.mT if values.ndim == 3 else values
        owns = [name.replace("gate_up", half) for half in ("gate", "up")] if "gate_up" in name else [name]
        yield from ((own, values[:, first :: len(owns)].contiguous()) for first, own in enumerate(owns))


def _conversion(quant: str) -> Conversion:
    return Conversion("gpt-oss", quant, add_extras=_add_extras, quants={".bias": "F32", "router.weight": "F32"})


def _add_extras(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.intermediate_size)
    writer.add_rope_scaling_orig_ctx_len(config.rope_parameters["original_max_position_embeddings"])


MODELS = Models(
    tiny_gpt_oss,
    reference=reference_logits,
    variants={"unbiased": {"attention_bias": False, "tie_word_embeddings": True}},
    gpu_variants={"mxfp4": {"gguf": True, "quant": "MXFP4"}},
    synthetic=["gpt-oss-20b"],
)

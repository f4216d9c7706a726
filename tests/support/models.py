"""Models to test with: tiny random ones made by transformers, a small real one, and the reference's logits."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tests.support.convert import Conversion, convert

FIXTURES = Path(__file__).resolve().parents[3] / "shared" / "fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 384

SIZES = {
    "num_hidden_layers": 2,
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "dtype": "bfloat16",
}


@cache
def smollm2() -> Path:
    """The folder of the real SmolLM2-135M, downloaded on first use."""
    from lanewise.core.weights.source import open_checkpoint

    folder = open_checkpoint(SMOLLM2).folder
    assert folder is not None
    return folder


def reference_model(folder: Path, dtype: torch.dtype, device: str | torch.device) -> Any:
    """transformers' model. A tiny model's GGUF stands for its folder."""
    from transformers import AutoModelForCausalLM

    folder = Path(folder) if Path(folder).is_dir() else Path(folder).parent
    capped = json.loads((folder / "config.json").read_text()).get("attn_logit_softcapping")
    options = {"attn_implementation": "eager"} if capped else {}  # the others leave a cap out
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).to(device)


def reference_logits(
    folder: Path, tokens: Sequence[int], dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> Tensor:
    """transformers' logits, as float32 [tokens, vocab] on the host."""
    model = reference_model(folder, dtype, device)
    mixed = len({parameter.dtype for parameter in model.parameters()}) > 1  # some models keep their norms in float32
    with torch.no_grad(), torch.autocast(torch.device(device).type, torch.bfloat16, enabled=mixed):
        return model(torch.as_tensor(tokens, device=device)[None], use_cache=False).logits[0].float().cpu()


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return torch.randint(VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def make_tiny(
    folder: Path, config: Any, seed: int, conversion: Conversion | None, shift: Callable[[str], float] = lambda name: 0
) -> Path:
    """Writes safetensors and returns the folder; with a conversion, also writes a GGUF and returns that.

    The safetensors then hold the very values that the GGUF decodes to, so that they remain its reference. `shift` moves
    the mean of a parameter, by its name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    weights, path = random_weights(config, seed, shift), folder
    if conversion:
        path = folder / f"{folder.name}.gguf"
        weights = convert(config, weights, conversion, path)
        if conversion.quant != "BF16" or conversion.quants:
            config.dtype = torch.float32
    config.save_pretrained(folder)
    save_file({name: values.to(config.dtype) for name, values in weights.items()}, folder / "model.safetensors")
    return path


def with_tower(folder: Path, model_type: str, prefix: str, head: str = "lm_head.") -> None:
    """Rewrites a tiny model as the text part of a multimodal one, with `prefix` in place of "model."."""
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    tensors = {"vision_tower.patches.weight": torch.ones(3, 5), "model.multi_modal_projector.weight": torch.ones(5)}
    for name, values in load_file(file).items():
        tensors[re.sub(r"^model\.", prefix, name).replace("lm_head.", head)] = values.clone()
    save_file(tensors, file)
    whole = {"model_type": model_type, "text_config": config, "vision_config": {"hidden_act": "gelu"}}
    (folder / "config.json").write_text(json.dumps(whole))


def unstack_experts(folder: Path) -> None:
    """Rewrites a tiny model's safetensors with a tensor for each projection of each expert, unless they have biases."""
    file, tensors = folder / "model.safetensors", {}
    for name, values in (stored := load_file(file)).items():
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts") or values.ndim != 3 or f"{name}_bias" in stored:
            tensors[name] = values.clone()
            continue
        projections = last.removesuffix("_proj").split("_")
        for projection, stack in zip(projections, values.chunk(len(projections), 1), strict=True):
            tensors |= {f"{module}.{n}.{projection}_proj.weight": expert.clone() for n, expert in enumerate(stack)}
    save_file(tensors, file)


def random_weights(config: Any, seed: int, shift: Callable[[str], float]) -> dict[str, Tensor]:
    """Every parameter is random, and exact in bfloat16. Logits have a deviation near 2."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    saved = {name: buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")}
    parameters = dict(model.named_parameters()) | saved
    head = "model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, parameter in parameters.items():
        values = torch.randn(parameter.shape, generator=generator)
        if re.search(r"(norm(_\d)?\.weight|layer_scalar|router\.\w*scale)$", name):
            values = 0.2 * values + 1
        elif name == head:
            values *= 2 * values.shape[-1] ** -0.5
        elif values.ndim > 1 and "embed_tokens" not in name:
            values *= values.shape[-1] ** -0.5
        weights[name] = (values + shift(name)).bfloat16().float()
    return weights

"""Where a Granite keeps its experts, and their settings."""

from dataclasses import replace

from lanewise.core.model.plain import Config
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import HF_NAMES, hf_renamer
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.core.weights.stacks import DOWNS, FUSED, HF_STACK_NAMES

_MODULE = "block_sparse_moe"
_STACKS = {stack: name.replace("mlp", _MODULE) for stack, name in HF_STACK_NAMES.items()}
_IN_MEMORY = _STACKS | {ROUTER: f"{_MODULE}.router.weight"}  # as trainers save a model's own parameters
_PUBLISHED = _STACKS | {
    ROUTER: f"{_MODULE}.router.layer.weight",
    FUSED: f"{_MODULE}.input_linear.weight",
    DOWNS: f"{_MODULE}.output_linear.weight",
}


def routed_of(checkpoint: Checkpoint, config: Config) -> Routed:
    keys, is_gguf = checkpoint.settings, checkpoint.dialect == "gguf"
    names = ("expert_count", "expert_used_count") if is_gguf else ("num_local_experts", "num_experts_per_tok")
    count, used = map(keys.integer, names)
    return Routed(count, used, config.decoder.ffn_width).checked(keys)


def with_experts(config: Config, checkpoint: Checkpoint) -> Config:
    if checkpoint.dialect == "gguf":
        return config
    names = _IN_MEMORY if f"model.layers.0.{_IN_MEMORY[ROUTER]}" in checkpoint.tensors else _PUBLISHED
    return replace(config, dialect=replace(config.dialect, rename=hf_renamer("model.", HF_NAMES | names)))

"""The language model in a checkpoint, which may hold towers for images and sound beside it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import EMBEDDING, HF_NAMES, HF_OUTPUT, OUTPUT, Dialect, hf_renamer
from lanewise.core.weights.settings import Settings

_TOWERS = ("*vision*", "*audio*", "*multi_modal_projector.*", "*connector.*")


def text_settings(checkpoint: Checkpoint, defaults: Mapping[str, Any] = {}) -> Settings:
    """Its settings. `defaults` are what transformers assumes where a config.json is silent."""
    keys = checkpoint.settings
    if checkpoint.dialect == "gguf":
        return keys
    own = keys.section("text_config") if keys.get("text_config") else keys
    return replace(own, values={**defaults, **own.values})


def text_dialect(checkpoint: Checkpoint, names: Mapping[str, str] = HF_NAMES) -> Dialect:
    """Where safetensors keep its tensors. Versions of transformers put them under different prefixes."""

    def prefix(ending: str, usual: str) -> str:
        return next((name.removesuffix(ending) for name in checkpoint.tensors if name.endswith(ending)), usual)

    rename, head = hf_renamer(prefix(names[EMBEDDING], "model."), names), prefix(HF_OUTPUT, "") + HF_OUTPUT
    towers = _TOWERS if checkpoint.metadata.get("text_config") else ()
    return Dialect(lambda name: head if name == OUTPUT else rename(name), ignored=("*.rotary_emb.inv_freq", *towers))

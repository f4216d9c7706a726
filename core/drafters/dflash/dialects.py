"""The names that each converter gives a DFlash's tensors. The loader is written for llama.cpp's."""

from collections.abc import Mapping

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import HF_NAMES, Dialect, hf_renamer, role

FC, HIDDEN_NORM = "fc.weight", "enc.output_norm.weight"
TRAINED = "lanewise_training"  # the section that `train-drafter` adds to a config


def _gguf(names: Mapping[str, str]) -> Dialect:
    return Dialect(lambda name: name.removesuffix(role(name)) + names.get(role(name), role(name)))


SAFETENSORS = Dialect(hf_renamer("", HF_NAMES | {FC: FC, HIDDEN_NORM: "hidden_norm.weight"}))
_LLAMA_CPP = Dialect()
_LUCEBOX = _gguf({FC: "dflash.fc.weight", HIDDEN_NORM: "dflash.hidden_norm.weight"})
_OLDER_FORKS = _gguf(
    {FC: "dflash_fc.weight", HIDDEN_NORM: "dflash_hidden_norm.weight", "ffn_norm.weight": "post_attention_norm.weight"}
)

# Later designs hold all of DFlash's tensors and more. These words mark them, in a tensor's name or a config's class.
_SUCCESSORS = {"DSpark": ("dspark", "markov"), "DFlash2": ("dflash2", "selector")}


def dialect_of(checkpoint: Checkpoint) -> Dialect | None:
    """By its tensors: a DFlash's config passes for a plain decoder's, and converters disagree on the architecture."""
    for dialect in (_LLAMA_CPP, _LUCEBOX, _OLDER_FORKS) if checkpoint.dialect == "gguf" else (SAFETENSORS,):
        if all(dialect.rename(name) in checkpoint.tensors for name in (FC, HIDDEN_NORM)):
            return dialect
    return None


def is_dflash(checkpoint: Checkpoint) -> bool:
    """Whether it holds a DFlash, or a design that builds on one."""
    return dialect_of(checkpoint) is not None


def design_of(checkpoint: Checkpoint) -> str:
    names = " ".join([*checkpoint.tensors, str(checkpoint.metadata.get("architectures"))]).lower()
    return next((design for design, words in _SUCCESSORS.items() if any(word in names for word in words)), "DFlash")

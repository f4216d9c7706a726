"""The drafter's tensors, and how each container keeps them. The loader's names are those of poolside's GGUF."""

from itertools import count, takewhile

from lanewise.core.drafters.dflash.dialects import FC, HIDDEN_NORM
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.loading import Dialect, hf_renamer, in_blocks
from lanewise.core.weights.splits import split
from lanewise.families.laguna.dialects import GATE, PUBLISHED_NAMES

AUX_NORMS = "enc.aux_norm.weight"  # a row for each tap

_AUX = "enc.aux_norm."
_MOST_TAPS = 256  # a damaged file may claim billions
_MARKS = ("attn_gate", "g_proj", "aux_norm", "aux_hidden_norm")  # in the names of tensors that Qwen's design lacks
_LUCEBOX_NAMES = {FC: "dflash.fc.weight", HIDDEN_NORM: "dflash.hidden_norm.weight"}
_hf_name = hf_renamer("", PUBLISHED_NAMES | {FC: FC, HIDDEN_NORM: "hidden_norm.weight"})

_SAFETENSORS = Dialect(lambda name: name.replace(_AUX, "aux_hidden_norms.") if _AUX in name else _hf_name(name))
_LUCEBOX = Dialect(
    lambda name: _LUCEBOX_NAMES.get(name, name).replace(_AUX, "dflash.aux_hidden_norm."),
    ignored=("dflash.domino.*", "dflash.dspark.*"),  # optional heads
)


def aux_norm(tap: int) -> str:
    return f"{_AUX}{tap}.weight"


def shapes_of(sizes: Sizes) -> dict[str, Shape]:
    norms: dict[str, Shape] = {aux_norm(tap): (sizes.width,) for tap in range(sizes.taps)}
    return sizes.shapes() | norms | in_blocks([{GATE: (sizes.heads, sizes.width)}] * sizes.layers)


def is_lagunas(checkpoint: Checkpoint) -> bool:
    """Of a checkpoint that holds a DFlash of some design."""
    return any(mark in name for name in checkpoint.tensors for mark in _MARKS)


def unfused(checkpoint: Checkpoint) -> tuple[Checkpoint, Dialect]:
    """The checkpoint with a tensor for each projection and each norm, and its names for them."""
    if checkpoint.dialect == "hf":
        modules = (f"layers.{index}.self_attn" for index in count())
        fused = takewhile(lambda module: f"{module}.qkv_proj.weight" in checkpoint.tensors, modules)
        parts = {f"{module}.qkv_proj.weight": _projections(checkpoint, module) for module in fused}
        return split(checkpoint, parts), _SAFETENSORS
    if _LUCEBOX_NAMES[FC] in checkpoint.tensors:
        return checkpoint, _LUCEBOX
    taps = min(checkpoint.info(AUX_NORMS).rows, _MOST_TAPS)
    return split(checkpoint, {AUX_NORMS: {aux_norm(tap): 1 for tap in range(taps)}}), Dialect()


def _projections(checkpoint: Checkpoint, module: str) -> dict[str, int]:
    queries = checkpoint.info(f"{module}.o_proj.weight").columns
    keys = max(checkpoint.info(f"{module}.qkv_proj.weight").rows - queries, 0) // 2
    return {f"{module}.{part}_proj.weight": rows for part, rows in zip("qkv", (queries, keys, keys), strict=True)}

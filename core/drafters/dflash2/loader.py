"""Builds a DFlash2 for a target, or says why the two do not belong together."""

from collections.abc import Iterator
from dataclasses import replace

from lanewise.core.drafters.dflash.config import Defaults
from lanewise.core.drafters.dflash.dialects import design_of, dialect_of
from lanewise.core.drafters.dflash.loader import build_dflash, config_for
from lanewise.core.drafters.dflash.network import DFlash, Layer
from lanewise.core.drafters.dflash2.config import Config, Training
from lanewise.core.drafters.dflash2.network import Convolution, DFlash2
from lanewise.core.drafters.dflash2.selector import Selector
from lanewise.core.drafters.dflash2.sizes import PREDECESSORS, SELECTOR, SUBLAYERS, SUCCESSORS, Sizes
from lanewise.core.drafters.models import DrafterSettings
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Ring
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import Dialect, Weights, hf_renamer, role

_MOST_CANDIDATES = 128  # every pair of them is scored
_HF_NAMES = {
    SELECTOR: "candidate_selector.hidden_projection.weight",
    PREDECESSORS: "candidate_selector.predecessor_codebook",
    SUCCESSORS: "candidate_selector.successor_codebook",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj.weight": "attention_conv.kernel_projection.weight",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj.weight": "mlp_conv.kernel_projection.weight",
}


def load_dflash2(
    checkpoint: Checkpoint, target: Model, settings: DrafterSettings, defaults: Defaults, training: Training
) -> DFlash2 | None:
    """None if the checkpoint holds something else."""
    if (dialect := dialect_of(checkpoint)) is None or design_of(checkpoint) != "DFlash2":
        return None
    dialect = dialect if checkpoint.dialect == "gguf" else _with_own_names(dialect)
    sizes = Sizes.of(checkpoint, dialect)
    stack_config = config_for(checkpoint, sizes.stack, target, settings, defaults)
    config = (Config.from_gguf if checkpoint.dialect == "gguf" else Config.from_hf)(checkpoint, stack_config, training)
    if sizes.vocab != target.vocab:
        raise checkpoint.error(f"this drafter is for a target of {sizes.vocab} tokens, not {target.vocab}")
    if config.candidates > (most := min(_MOST_CANDIDATES, target.vocab)):
        raise checkpoint.error(f"a selector among {config.candidates:,} candidates is not supported, only up to {most}")
    weights = Weights.open(checkpoint, target.ops, sizes.shapes(), dialect)

    stack = build_dflash(weights, sizes.stack, stack_config, target)
    layers = tuple(_as_trained(stack, config))
    return DFlash2(
        **vars(replace(stack, layers=layers, state=tuple(dict.fromkeys(layer.cache for layer in layers)))),
        convolutions=tuple(
            tuple(_convolution(weights.block(index), name) for name in SUBLAYERS) for index in range(len(layers))
        ),
        selector=Selector(
            weights.matrix(SELECTOR),
            weights.floats(PREDECESSORS).bfloat16(),
            weights.floats(SUCCESSORS).bfloat16(),
            config.candidates,
        ),
    )


def _with_own_names(dialect: Dialect) -> Dialect:
    own = hf_renamer("", _HF_NAMES)
    return Dialect(lambda name: own(name) if role(name) in _HF_NAMES else dialect.rename(name))


def _as_trained(stack: DFlash, config: Config) -> Iterator[Layer]:
    """Some layers may lose their rotation, and full ones the positions beyond those that they have seen."""
    limited = [kind for kind in stack.state if isinstance(kind, Pages) and config.context]
    rings: dict[Pages | Ring, Ring] = {pages: Ring(pages.layers, pages.width, config.context) for pages in limited}
    for layer, turns in zip(stack.layers, config.turning, strict=True):
        attention = layer.attention if turns else layer.attention.unturned()
        yield replace(layer, attention=attention, cache=rings.get(layer.cache, layer.cache))


def _convolution(weights: Weights, sublayer: str) -> Convolution:
    return Convolution(weights.floats(f"{sublayer}_conv_base"), weights.matrix(f"{sublayer}_conv_proj.weight"))

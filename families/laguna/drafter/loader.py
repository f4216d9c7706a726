"""Builds a Laguna's drafter, or says why a file is not one."""

from dataclasses import replace

import torch

from lanewise.core.drafters.dflash import Defaults, config_for, is_dflash
from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.dialects import FC, HIDDEN_NORM
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.drafters.models import DrafterSettings, ForeignDrafterError
from lanewise.core.model import Model
from lanewise.core.model.plain import normed_attention
from lanewise.core.state.kinds import caches_for
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.rotary import Rotary
from lanewise.families.laguna.drafter.dialects import aux_norm, is_lagunas, shapes_of, unfused
from lanewise.families.laguna.drafter.network import DFlash
from lanewise.families.laguna.forward import Laguna
from lanewise.families.laguna.loader import load_block, load_dense

_TAPS = {40: (1, 13, 25, 33, 39), 48: (1, 10, 19, 29, 38, 47)}  # of the published drafters, by their target's depth


def load_drafter(checkpoint: Checkpoint, target: Model, settings: DrafterSettings) -> DFlash | None:
    """None if the checkpoint holds no DFlash."""
    assert isinstance(target, Laguna)
    if any("d2t" in name.split(".") for name in checkpoint.tensors):
        design = "a speculator with a vocabulary of its own (d2t), such as Laguna-XS.2-speculator.dflash,"
        raise checkpoint.error(f"{design} is not supported; use the DFlash of XS-2.1 or S-2.1 with its own target")
    if not is_dflash(checkpoint):
        return None
    if not is_lagunas(checkpoint):  # launch scripts often keep one from another target
        raise ForeignDrafterError(f"{checkpoint.name} is a DFlash of Qwen's design, which cannot draft for a Laguna")

    checkpoint, dialect = unfused(checkpoint)
    sizes = Sizes.of(checkpoint, dialect)
    config = config_for(checkpoint, sizes, target, settings, defaults_for(len(target.blocks)))
    weights = Weights.open(checkpoint, target.ops, shapes_of(sizes), dialect)
    stack = _stack(weights, config, sizes, target)
    return DFlash(
        name=checkpoint.name,
        ops=target.ops,
        state=stack.state,
        taps=config.taps,
        feature_width=sizes.taps * sizes.width,
        block_size=config.block_size,
        mask_token=config.mask_token,
        aux_norms=torch.stack([weights.floats(aux_norm(tap)) for tap in range(sizes.taps)]),
        fc=weights.matrix(FC),
        hidden_norm=weights.floats(HIDDEN_NORM)[None],
        context_kv=[weights.block(index).matrix("attn_k.weight", "attn_v.weight") for index in range(sizes.layers)],
        stack=stack,
    )


def defaults_for(depth: int) -> Defaults:
    return Defaults(mask_token=12, rope_base=5e5, taps=_TAPS.get(depth, ()), window=512, causal=True)


def _stack(weights: Weights, config: Config, sizes: Sizes, target: Laguna) -> Laguna:
    caches = caches_for([config.slides(index) for index in range(sizes.layers)], sizes.cache_width, config.window)
    rotary, blocks = Rotary(sizes.head_size, config.rope_base), []
    for index, cache in enumerate(caches):
        own = weights.block(index)
        attention = normed_attention(own, rotary, config.yarn, config.eps, config.is_causal(index))
        blocks.append(load_block(own, attention, cache, load_dense(own)))
    return replace(
        target,
        blocks=tuple(blocks),
        output_norm=weights.floats("output_norm.weight"),
        state=tuple(dict.fromkeys(caches)),
        head_size=sizes.head_size,
        eps=config.eps,
    )

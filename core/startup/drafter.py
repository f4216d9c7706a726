"""Finds out what kind of drafter a target has, and loads its network."""

import logging
from dataclasses import asdict, replace
from typing import Any

from lanewise.core.drafters.blocks import BlockDrafter
from lanewise.core.drafters.chains import ChainDrafter
from lanewise.core.drafters.dflash import load_dflash
from lanewise.core.drafters.dflash.config import NO_DEFAULTS
from lanewise.core.drafters.dflash.dialects import TRAINED
from lanewise.core.drafters.dflash2 import DFlash2, SelectingDrafter
from lanewise.core.drafters.models import (
    BlockNetwork,
    ChainNetwork,
    DrafterSettings,
    DraftNetwork,
    ForeignDrafterError,
    StepNetwork,
)
from lanewise.core.drafters.network_drafter import NetworkDrafter
from lanewise.core.drafters.steps import SmallModel, StepDrafter
from lanewise.core.errors import ModelError, SetupError
from lanewise.core.family import family_of, tokenizer_of
from lanewise.core.model import Model
from lanewise.core.options import Options
from lanewise.core.state.kinds import Pages
from lanewise.core.text.tokenizer import Tokenizer
from lanewise.core.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def load_network(
    options: Options, drafter: Checkpoint | None, checkpoint: Checkpoint, target: Model, tokenizer: Tokenizer | None
) -> DraftNetwork | None:
    """Load the drafter that is named, or else any in the target's own file."""
    family = family_of(checkpoint)
    settings = DrafterSettings(options.drafter_window, options.drafter_rope_base, options.drafter_mask_token)
    source, load = (drafter, family.load_drafter) if drafter else (checkpoint, family.load_built_in_drafter)
    if drafter and TRAINED in drafter.metadata:  # a plain DFlash, whatever design the family has of its own
        load = None
    with target.ops.narrowing(options.drafter_bits):
        try:
            network = load(source, target, settings) if load else None
        except ForeignDrafterError as foreign:
            logger.warning("Warning: %s, so %s is served without it", foreign, checkpoint.name)
            return None
        if drafter and not network:
            network = load_dflash(drafter, target, settings, NO_DEFAULTS) or _small_model(drafter, target, tokenizer)

    overrides = [name for name, value in asdict(settings).items() if value is not None]
    given = overrides + ["bits"] * bool(options.drafter_bits) + ["context"] * bool(options.drafter_context)
    if not network and given:
        raise SetupError(f"--drafter-{given[0].replace('_', '-')} needs a drafter, and none is loaded")
    if isinstance(network, StepNetwork) and overrides:
        raise SetupError(f"--drafter-{overrides[0].replace('_', '-')} does not apply to {network.name}")
    return _held_to(network, options.drafter_context) if network and options.drafter_context else network


def _held_to(network: DraftNetwork, tokens: int) -> DraftNetwork:
    if any(isinstance(kind, Pages) and kind.stride > 1 for kind in network.state):
        raise SetupError(f"--drafter-context does not apply to {network.name}, whose layers compress their context")
    return replace(network, horizon=tokens)


def _small_model(drafter: Checkpoint, target: Model, tokenizer: Tokenizer | None) -> SmallModel:
    model = family_of(drafter).load(drafter, target.ops)
    if model.vocab != target.vocab:
        raise ModelError(f"drafter {drafter.name} has {model.vocab} tokens, but the target has {target.vocab}")
    if tokenizer and (own := tokenizer_of(drafter)):
        for token, (ours, theirs) in enumerate(zip(own.pieces, tokenizer.pieces, strict=False)):
            if ours and theirs and ours != theirs:
                raise ModelError(f"drafter {drafter.name} has another vocabulary: token {token} is not the target's")
    return SmallModel(drafter.name, model.ops, model.state, taps=(), feature_width=0, model=model)


def drafter_type(network: DraftNetwork) -> type[NetworkDrafter[Any]]:
    if isinstance(network, DFlash2):
        return SelectingDrafter
    if isinstance(network, ChainNetwork):
        return ChainDrafter
    return BlockDrafter if isinstance(network, BlockNetwork) else StepDrafter

"""Finds out what kind of drafter a target has, and loads its network."""

from lanewise.core.drafters.blocks import BlockDrafter
from lanewise.core.drafters.follower import Follower
from lanewise.core.drafters.models import BlockNetwork, DrafterSettings, DraftNetwork
from lanewise.core.drafters.steps import SmallModel, StepDrafter
from lanewise.core.errors import ModelError, SetupError
from lanewise.core.family import Family, family_of
from lanewise.core.model import Model
from lanewise.core.text.tokenizer import Tokenizer, load_tokenizer
from lanewise.core.weights.checkpoint import Checkpoint


def load_network(
    drafter: Checkpoint, family: Family, target: Model, tokenizer: Tokenizer | None, settings: DrafterSettings
) -> DraftNetwork:
    """A drafter of the target's family, or else any model with its vocabulary."""
    if family.load_drafter and (network := family.load_drafter(drafter, target, settings)):
        return network
    if settings != DrafterSettings():
        raise SetupError(f"the --drafter-... settings do not apply to {drafter.name}, which is a whole model")
    model = family_of(drafter).load(drafter, target.ops)
    if model.vocab != target.vocab:
        raise ModelError(f"drafter {drafter.name} has {model.vocab} tokens, but the target has {target.vocab}")
    if tokenizer and (own := load_tokenizer(drafter)):
        for token, (ours, theirs) in enumerate(zip(own.pieces, tokenizer.pieces, strict=False)):
            if ours and theirs and ours != theirs:
                raise ModelError(f"drafter {drafter.name} has another vocabulary: token {token} is not the target's")
    return SmallModel(drafter.name, model.ops, model.state, taps=(), feature_width=0, model=model)


def drafter_type(network: DraftNetwork) -> type[Follower]:  # type: ignore[type-arg]
    return BlockDrafter if isinstance(network, BlockNetwork) else StepDrafter

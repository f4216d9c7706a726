"""What a family of models is, and how the right one is found. Nothing in the core names one."""

import importlib
import logging
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points

import torch

from lanewise.core.drafters.dflash import is_dflash
from lanewise.core.drafters.models import DrafterSettings, DraftNetwork
from lanewise.core.errors import ModelError
from lanewise.core.kernels.ops import Ops
from lanewise.core.model import Model
from lanewise.core.model.tower import Tower
from lanewise.core.text.markup import ChooseMarkup, no_markup
from lanewise.core.text.tokenizer import Tokenizer, load_tokenizer
from lanewise.core.text.vocabulary import NO_CONVENTIONS, Conventions
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.settings import refusal
from lanewise.core.weights.synthetic import Blueprint, synthesize

_PACKAGE = "lanewise.families"  # also the name of the entry-point group

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published:
    """A model on the hub, with the drafter that suits it."""

    target: str  # hub names
    drafter: str | None = None


@dataclass(frozen=True, eq=False)
class Family:
    """The models that share a forward. A family's package exposes one as `FAMILY`, without importing any back end."""

    name: str
    architectures: tuple[str, ...]  # values of a GGUF's general.architecture
    model_types: tuple[str, ...]  # values of a config.json's model_type
    load: Callable[[Checkpoint, Ops], Model]
    synthetic: Mapping[str, Callable[[], Blueprint]] = field(default_factory=dict)
    published: Mapping[str, Published] = field(default_factory=dict)  # by short names, in lower case
    markup: ChooseMarkup = no_markup  # how its replies hold reasoning and tool calls
    conventions: Conventions = NO_CONVENTIONS  # of its tokenizers
    scores: bool = False  # its layers need nothing of a round but `Ops.attend`, so it can be a --prefill-drafter
    # In place of `load`, with the caches rounded as they were in training.
    load_rounded: Callable[[Checkpoint, Ops], Model] | None = None
    # Given a drafter's checkpoint and the target. None if it holds no drafter, and so may be a small model.
    load_drafter: Callable[[Checkpoint, Model, DrafterSettings], DraftNetwork | None] | None = None
    # Given the target's own checkpoint. None if there is no drafter inside it.
    load_built_in_drafter: Callable[[Checkpoint, Model, DrafterSettings], DraftNetwork | None] | None = None
    # Given the target's safetensors or an mmproj file, the target, and --image-max-tokens. None if it has no tower.
    load_tower: Callable[[Checkpoint, Model, int | None], Tower | None] | None = None
    splits: bool = False  # its loader declares how its tensors are cut, so it can run under --tensor-parallel


@cache
def families() -> tuple[Family, ...]:
    """The built-in families, then those that other packages name in an entry point."""
    modules = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__, f"{_PACKAGE}.")
    found = [importlib.import_module(module.name).FAMILY for module in modules if module.ispkg]
    for entry in entry_points(group=_PACKAGE):
        try:
            loaded = entry.load()
            found.append(loaded if isinstance(loaded, Family) else loaded.FAMILY)
        except Exception as error:  # one broken package must not take the other families with it
            logger.warning("The family %s (%s) could not be loaded: %s", entry.name, entry.value, error)
    return tuple(found)


def family_of(checkpoint: Checkpoint) -> Family:
    if checkpoint.dialect == "hf" and not checkpoint.architecture:
        raise checkpoint.error("a safetensors model needs a config.json beside its weights")
    return family_named(checkpoint.architecture, checkpoint.dialect, checkpoint.name)


def family_named(architecture: str, dialect: str, model: str) -> Family:
    supported: dict[str, Family] = {}
    for family in families():
        supported |= dict.fromkeys(family.architectures if dialect == "gguf" else family.model_types, family)
    if architecture not in supported:
        names = ", ".join(sorted(supported))
        raise refusal(model, f"the architecture {architecture} is not supported (supported: {names})")
    return supported[architecture]


def target_family_of(checkpoint: Checkpoint) -> Family:
    if is_dflash(checkpoint):
        raise checkpoint.error("it is a DFlash drafter; give it as --drafter, beside the model that it drafts for")
    return family_of(checkpoint)


def scorer_family_of(checkpoint: Checkpoint) -> Family:
    if not (family := family_of(checkpoint)).scores:
        able = ", ".join(sorted(other.name for other in families() if other.scores))
        raise checkpoint.error(f"the {family.name} family cannot be a --prefill-drafter (supported: {able})")
    return family


def tokenizer_of(checkpoint: Checkpoint, chat_template: str | None = None) -> Tokenizer | None:
    """A model's tokenizer, knowing its family's markup. A model of no family is left for its loader to refuse.

    `chat_template` takes the place of the file's, and so chooses the markup too.
    """
    try:
        family = family_of(checkpoint)
    except ModelError:
        return load_tokenizer(checkpoint, chat_template=chat_template)
    return load_tokenizer(checkpoint, family.markup, family.conventions, chat_template)


def synthetic_names() -> set[str]:
    return {name for family in families() for name in family.synthetic}


def open_synthetic(name: str, device: torch.device) -> Checkpoint:
    blueprints = {model: blueprint for family in families() for model, blueprint in family.synthetic.items()}
    if name not in blueprints:
        raise refusal(name, f"no such synthetic model (available: {', '.join(sorted(blueprints))})")
    return synthesize(name, blueprints[name](), device)

"""Finds and loads the target's vision tower."""

from dataclasses import dataclass

import torch

from lanewise.core.errors import ModelError, SetupError
from lanewise.core.family import family_of, open_synthetic, synthetic_names
from lanewise.core.messages.protocol import Report
from lanewise.core.model import Model
from lanewise.core.model.tower import Tower
from lanewise.core.options import Options
from lanewise.core.startup.loading import loading
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.source import mmproj_beside, open_mmproj


@dataclass(frozen=True)
class LoadedTower:
    tower: Tower
    mmproj: Checkpoint | None  # None if it lies in the target's own files

    def identity(self) -> str:
        """All that decides an image's rows, beside its pixels and the target's weights."""
        return f"{self.mmproj.fingerprint() if self.mmproj else 'built in'} {self.tower.settings}"


def load_tower(options: Options, target: Checkpoint, model: Model, report: Report) -> LoadedTower | None:
    """A tower that the options ask for is loaded or refused. One that merely came with the target may be left out."""
    if options.no_mmproj:
        return None
    asked = "--mmproj" if options.mmproj else "--image-max-tokens" if options.image_max_tokens else None
    try:
        loaded = _load(options, target, model, report)
    except torch.OutOfMemoryError:
        raise SetupError(f"the tower of {target.name} does not fit on {model.ops.name}; --no-mmproj skips it") from None
    except ModelError as error:
        if asked:
            raise
        report(f"Taking text only, since the tower cannot be loaded (--no-mmproj skips it): {error}")
        return None
    if asked and not loaded:
        raise SetupError(f"{asked} is for images, and Lanewise has found no tower that it can run for {target.name}")
    return loaded


def mmproj_name(options: Options, target: Checkpoint) -> str | None:
    """The file that the options name, or else any that a GGUF brings for a family that can run it."""
    if options.mmproj or options.no_mmproj:
        return options.mmproj
    brings = target.dialect == "gguf" and family_of(target).load_tower
    return mmproj_beside(options.target) if brings and options.target else None


def _load(options: Options, target: Checkpoint, model: Model, report: Report) -> LoadedTower | None:
    if (load := family_of(target).load_tower) is None:
        return None
    if options.synthetic and options.mmproj in synthetic_names():
        mmproj = open_synthetic(options.mmproj or "", model.ops.device)
    elif name := mmproj_name(options, target):
        mmproj = open_mmproj(name)
    elif target.dialect == "gguf":
        return None
    else:
        tower = load(target, model, options.image_max_tokens)
        return LoadedTower(tower, None) if tower else None
    with loading(mmproj, "tower", model.ops, report):
        tower = load(mmproj, model, options.image_max_tokens)
    return LoadedTower(tower, mmproj) if tower else None

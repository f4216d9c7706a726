"""Tells apart all that could give a token other state, so that a prefix on disk is resumed only by its like."""

import inspect
from collections.abc import Callable
from pathlib import Path

import torch

from lanewise.core.build import build_name, hardware_name, source_hash
from lanewise.core.weights.checkpoint import Checkpoint


def identity_of(checkpoint: Checkpoint, loader: Callable[..., object], device: torch.device) -> str:
    """The loader's source counts apart from the build's, since its family may come from another package."""
    file = Path(inspect.getfile(inspect.getmodule(loader) or loader))
    sources = sorted(file.parent.rglob("*.py")) if (file.parent / "__init__.py").exists() else [file]
    return "\n".join((checkpoint.fingerprint(), source_hash(tuple(sources)), build_name(device), hardware_name(device)))

"""Tells apart all that could give a token other state, so that a prefix on disk is resumed only by its like."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

from lanewise.core.model import Stage
from lanewise.core.version import build_name, source_hash, sources_in
from lanewise.core.weights.checkpoint import Checkpoint


def identity_of(checkpoint: Checkpoint, loader: Callable[..., object], stages: Sequence[Stage]) -> str:
    """A text that differs wherever a token's state could."""
    steered = (f"layer {n}: {stage.steering[n].fingerprint()}" for stage in stages for n in sorted(stage.steering))
    return "\n".join((checkpoint.fingerprint(), loader_hash(loader), arithmetic_of(stages), *steered))


def loader_hash(loader: Callable[..., object]) -> str:
    """A loader's source counts apart from the build's, since its family may come from another package."""
    file = Path(inspect.getfile(inspect.getmodule(loader) or loader))
    return source_hash(tuple(sources_in(file.parent) if (file.parent / "__init__.py").exists() else [file]))


def arithmetic_of(stages: Sequence[Stage]) -> str:
    """The build and the hardware. Where layers are split counts only between different kinds of device."""
    names = [f"{build_name(stage.model.ops.compilers)} on {stage.model.ops.hardware}" for stage in stages]
    if len(set(names)) == 1:
        return names[0]
    return "; ".join(f"from layer {stage.layers.start}, {name}" for stage, name in zip(stages, names, strict=True))

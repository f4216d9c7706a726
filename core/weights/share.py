"""The part of a model that one device holds."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field

from lanewise.core.kernels.ops import Matrix


@dataclass(frozen=True)
class Share:
    """Other layers and tables keep only their shapes. The small tensors outside the layers are in every share."""

    layers: range = range(0)
    embedding: bool = False
    head: bool = False
    tables: MutableMapping[str, Matrix] = field(default_factory=dict)  # that are on the device already, by name

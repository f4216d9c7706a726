"""Shows a checkpoint's fused tensors as the parts that a loader knows."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.weights.checkpoint import Checkpoint, TensorInfo


def split(checkpoint: Checkpoint, fused: Mapping[str, Mapping[str, int]]) -> Checkpoint:
    """`fused` gives the name and the rows of each part of a tensor, in order."""
    tensors, places = dict(checkpoint.tensors), {}
    for name, parts in fused.items():
        info, first = checkpoint.check(name, sum(parts.values()), checkpoint.info(name).columns), 0
        del tensors[name]
        for part, rows in parts.items():
            tensors[part], places[part] = TensorInfo(info.format, (rows, info.columns)), (name, first)
            first += rows
    header = checkpoint.name, checkpoint.dialect, checkpoint.architecture, checkpoint.metadata
    return _Split(*header, tensors, checkpoint.folder, checkpoint, places, share=checkpoint.share, rank=checkpoint.rank)


@dataclass(frozen=True, eq=False, repr=False)
class _Split(Checkpoint):
    source: Checkpoint
    places: Mapping[str, tuple[str, int]]  # of each part: the fused tensor, and its first row there

    def _scale(self, name: str) -> float | Tensor:
        return self.source._scale(self.places[name][0] if name in self.places else name)

    def _read(self, name: str) -> Tensor:
        whole, first = self.places.get(name, (name, 0))
        rows = self.source._read(whole).view(self.source.tensors[whole].rows, -1)
        return rows[first : first + self.tensors[name].rows]

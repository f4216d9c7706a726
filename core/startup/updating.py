"""Writes new weights over a loaded target's, in place, so that its kernels and recordings stay as they are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lanewise.core.errors import ModelError, RequestError
from lanewise.core.family import family_of
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.kernels.spill import Spill
from lanewise.core.lanes.runner import Runner
from lanewise.core.model import Model, Stage, weight_bytes
from lanewise.core.options import Options
from lanewise.core.ranks.group import Ranks
from lanewise.core.startup.cache_options import loader_for
from lanewise.core.weights.checkpoint import Checkpoint, Share
from lanewise.core.weights.updates import UpdatedCheckpoint


class WeightUpdater:
    """Runs the family's own loader on the updated checkpoint, so the weights are those that a fresh start would have.

    It loads a share at a time, about as large as the embedding, since a device has no room for a second model.
    """

    def __init__(self, checkpoint: Checkpoint, options: Options, runner: Runner, holds_tower: bool = False) -> None:
        self._load_tower = family_of(checkpoint).load_tower if holds_tower else None
        self._checkpoint, self._runner = UpdatedCheckpoint.of(checkpoint, options.target), runner
        self._load, self._on_disk = loader_for(family_of(checkpoint), checkpoint, options), options.kv_cache_dir

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        """A `RequestError` means that nothing has changed. After any other, the model is unusable."""
        if self._on_disk:
            cause = "the prefixes there are named by the weights in the model's files"
            raise RequestError("named_tensors", f"update_weights cannot be combined with kv_cache_dir: {cause}")
        self._take(self._checkpoint.updated(tensors), tensors)

    def _take(self, updated: UpdatedCheckpoint, tensors: Mapping[str, Tensor]) -> None:
        rescaled = False
        for stage in self._runner.stages:
            try:
                for share in _shares(stage):
                    rescaled |= self._write(stage.model, updated, share)
            except ModelError:  # the family refuses to load some layers without the others
                rescaled |= self._write(stage.model, updated, Share(stage.layers, stage.first, stage.last))
        if self._load_tower:
            with _without_spilling((model := self._runner.stages[0].model).ops):
                _overwrite(self._runner.tower, self._load_tower(updated, model, None))
        self._checkpoint = replace(updated, files=None)
        if rescaled:
            self._runner.record_again()

    def _write(self, model: Model, checkpoint: Checkpoint, share: Share) -> bool:
        with _without_spilling(model.ops):
            fresh = self._load(replace(checkpoint, share=share), model.ops)
        outer = [field.name for field in fields(model) if field.name != "blocks"]
        changed = [_overwrite(model.blocks[layer], fresh.blocks[layer]) for layer in share.layers]
        return _overwrite_fields(model, fresh, outer) or any(changed)


class SplitUpdater(WeightUpdater):
    """A rank's updater. The leader sends the followers the tensors that it has accepted, and each takes its rows."""

    def __init__(
        self, ranks: Ranks, checkpoint: Checkpoint, options: Options, runner: Runner, holds_tower: bool = False
    ) -> None:
        super().__init__(replace(checkpoint, rank=ranks.rank), options, runner, holds_tower)
        self._ranks, ranks.duties["weights"] = ranks, self._receive

    def _take(self, updated: UpdatedCheckpoint, tensors: Mapping[str, Tensor]) -> None:
        outlines = {name: (str(each.dtype).removeprefix("torch."), each.shape) for name, each in tensors.items()}
        with self._ranks.together("weights", outlines), self._ranks.loading():
            for tensor in tensors.values():
                self._ranks.broadcast(tensor.detach().cpu().contiguous())
            super()._take(updated, tensors)

    def _receive(self, outlines: Mapping[str, tuple[str, Sequence[int]]]) -> None:
        tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in outlines.items()}
        with self._ranks.loading():
            for tensor in tensors.values():
                self._ranks.broadcast(tensor)
            super()._take(self._checkpoint.updated(tensors), tensors)


def _shares(stage: Stage) -> Iterator[Share]:
    model = stage.model
    table_bytes = model.embedding.rows * model.embedding.columns * 2
    count = max(table_bytes * len(stage.layers) // weight_bytes(stage.blocks), 1)
    tied = all(
        ours.tensors is theirs.tensors for ours, theirs in zip(model.embedding.parts, model.output.parts, strict=False)
    )
    yield from (Share(stage.layers[first : first + count]) for first in range(0, len(stage.layers), count))
    if _is_held(model.embedding):
        yield Share(embedding=True)
    if _is_held(model.output) and not tied:
        yield Share(head=True)


@contextmanager
def _without_spilling(ops: Ops) -> Iterator[None]:
    """A shortage must not move the live weights to the host: recordings hold their addresses."""
    spill, ops.spill = ops.spill, Spill()
    try:
        yield
    finally:
        ops.spill = spill


def _is_held(matrix: Matrix) -> bool:
    return any(part.tensors for part in matrix.parts)


def _overwrite(live: Any, fresh: Any) -> bool:
    """Copy all tensors into their counterparts. True if a number changed too, such as a matrix's scale on a GPU."""
    if isinstance(live, Tensor):
        live.copy_(fresh)
    elif isinstance(live, Matrix) and not (_is_held(live) and _is_held(fresh)):
        pass
    elif isinstance(live, list | tuple) and fresh:  # a share may have none of them
        return sum(_overwrite(*pair) for pair in zip(live, fresh, strict=True)) > 0
    elif is_dataclass(live):
        return _overwrite_fields(live, fresh, [field.name for field in fields(live)])
    return False


def _overwrite_fields(live: Any, fresh: Any, names: Sequence[str]) -> bool:
    changed = False
    for name in names:
        ours, theirs = getattr(live, name), getattr(fresh, name)
        if isinstance(ours, float) and ours != theirs:
            object.__setattr__(live, name, theirs)  # it is frozen, but whoever holds it must see the change
            changed = True
        changed |= _overwrite(ours, theirs)
    return changed

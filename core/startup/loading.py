"""Loads each stage's share of the target on its device, through the family's one loader."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

import torch

from lanewise.core.errors import SetupError
from lanewise.core.family import open_synthetic, target_family_of
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.memory.plan import gib
from lanewise.core.messages.protocol import Report
from lanewise.core.model import Model, Stage
from lanewise.core.model.steering import Steering
from lanewise.core.options import Options
from lanewise.core.startup.cache_options import cache_format, loader_for
from lanewise.core.startup.placement import Placement
from lanewise.core.startup.steering import placed, steering_for
from lanewise.core.startup.steering_options import SteeringOptions
from lanewise.core.weights.checkpoint import Checkpoint, Share
from lanewise.core.weights.source import open_checkpoint


class TargetLoader:
    """Loads the target's stages. A device holds a table only once, whoever on it needs that."""

    def __init__(self, checkpoint: Checkpoint, options: Options, report: Report) -> None:
        self.family = target_family_of(checkpoint)
        self.checkpoint, self._options, self._report = checkpoint, options, report
        self._load = loader_for(self.family, checkpoint, options)
        self._tables: dict[Ops, WeakValueDictionary[str, Matrix]] = defaultdict(WeakValueDictionary)

    def stages(self, placement: Placement) -> list[Stage]:
        family, (first, *others) = self.family.name, placement.stages
        steering = self.steering(first)
        if first.exchange:
            rank, sharing = first.exchange.rank, first.exchange.peers.sharing
            role = f"{family}, {'the first' if sharing == 1 else sharing} of {rank.of} ranks"
            with loading(self.checkpoint, role, first, self._report, sharing / rank.of):
                model = self._load(replace(self.checkpoint, rank=rank), first)
            return [self._stage(model, range(len(model.blocks)), steering)]
        if not others:
            with loading(self.checkpoint, family, first, self._report):
                model = self._load(self.checkpoint, first)
            return [self._stage(model, range(len(model.blocks)), steering)]
        depth, stages = len(self.shapes(first).blocks), []
        for ops, layers in zip(placement.stages, placement.ranges(depth), strict=True):
            role = f"{family}, layers {layers[0]} to {layers[-1]}"
            with loading(self.checkpoint, role, ops, self._report, len(layers) / depth):
                model = self._share(ops, Share(layers, layers.start == 0, layers.stop == depth))
            stages.append(self._stage(model, layers, steering))
        return stages

    def lender(self, stages: Sequence[Stage], ops: Ops) -> Model:
        """The target with both its tables on a drafter's device. What the drafter does not borrow dies with this."""
        if len(stages) == 1 and stages[0].model.ops is ops and not ops.exchange:
            return stages[0].model
        return self._share(ops, Share(embedding=True, head=True))

    def shapes(self, ops: Ops) -> Model:
        """The target without any weights."""
        return self._share(ops, Share())

    def steering(self, ops: Ops) -> dict[int, Steering]:
        """From the shapes alone, so that a wrong file is refused before any weights are read."""
        given = SteeringOptions.of(self._options)
        return steering_for(self.shapes(ops), self.family.name, given) if given.steers else {}

    def _stage(self, model: Model, layers: range, steering: Mapping[int, Steering]) -> Stage:
        own = model.ops.with_room(lambda: placed(steering, layers, model.ops.device))
        return Stage(model, layers, cache_format(model, self.checkpoint.name, self._options), own)

    def _share(self, ops: Ops, share: Share) -> Model:
        return self._load(replace(self.checkpoint, share=replace(share, tables=self._tables[ops])), ops)


def open_model(name: str | None, synthetic: str | None, device: torch.device) -> Checkpoint:
    return open_checkpoint(name) if name else open_synthetic(synthetic or "", device)


@contextmanager
def loading(checkpoint: Checkpoint, role: str, ops: Ops, report: Report, part: float = 1) -> Iterator[None]:
    """Announces so much of a checkpoint, and refuses it if it does not fit."""
    free, nbytes = ops.free_bytes(), int(part * checkpoint.nbytes)
    refusal = SetupError(
        f"{checkpoint.name} has {gib(nbytes)} of weights, which do not fit in the {gib(free)} free on "
        f"{ops.name}; a file of at most {gib(int(free * 0.8 / part))} would leave room to run"
    )
    if nbytes > ops.loadable_bytes():
        raise refusal
    report(f"Loading {checkpoint.name} ({role}, {gib(nbytes)}) on {ops.name}")
    try:
        yield
    except torch.OutOfMemoryError:
        raise refusal from None

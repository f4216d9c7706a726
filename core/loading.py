"""Loads each stage's share of the target on its device, through the family's one loader."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

import torch

from lanewise.core.errors import SetupError
from lanewise.core.kernels.ops import Matrix, Ops
from lanewise.core.kernels.spill import host_bytes
from lanewise.core.lanes.host import Report
from lanewise.core.model import Model, Stage
from lanewise.core.placement import Placement
from lanewise.core.state.plan import gib
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.share import Share


class TargetLoader:
    """A device holds a table only once, whoever on it needs that."""

    def __init__(self, checkpoint: Checkpoint, load: Callable[[Checkpoint, Ops], Model], report: Report) -> None:
        self._checkpoint, self._load, self._report = checkpoint, load, report
        self._tables: dict[Ops, WeakValueDictionary[str, Matrix]] = defaultdict(WeakValueDictionary)

    def stages(self, placement: Placement, family: str) -> list[Stage]:
        first, *others = placement.stages
        if not others:
            with loading(self._checkpoint, family, first, self._report):
                return [Stage.whole(self._load(self._checkpoint, first))]
        depth, stages = len(self._share(first, Share()).blocks), []
        for ops, layers in zip(placement.stages, placement.ranges(depth), strict=True):
            role = f"{family}, layers {layers[0]} to {layers[-1]}"
            with loading(self._checkpoint, role, ops, self._report, len(layers) / depth):
                stages.append(Stage(self._share(ops, Share(layers, layers.start == 0, layers.stop == depth)), layers))
        return stages

    def lender(self, stages: Sequence[Stage], ops: Ops) -> Model:
        """The target with both its tables on a drafter's device. What the drafter does not borrow dies with this."""
        if len(stages) == 1 and stages[0].model.ops is ops:
            return stages[0].model
        return self._share(ops, Share(embedding=True, head=True))

    def _share(self, ops: Ops, share: Share) -> Model:
        return self._load(replace(self._checkpoint, share=replace(share, tables=self._tables[ops])), ops)


@contextmanager
def loading(checkpoint: Checkpoint, role: str, ops: Ops, report: Report, part: float = 1) -> Iterator[None]:
    """Announces so much of a checkpoint, and refuses it if it does not fit."""
    free, nbytes = ops.free_bytes(), int(part * checkpoint.nbytes)
    refusal = SetupError(
        f"{checkpoint.name} has {gib(nbytes)} of weights, which do not fit in the {gib(free)} free on "
        f"{ops.name}; a file of at most {gib(int(free * 0.8 / part))} would leave room to run"
    )
    most = free if ops.kind == "cpu" else host_bytes() + (0 if ops.in_host_memory else free)
    if nbytes > most:  # the system would kill the process, not refuse it
        raise refusal
    report(f"Loading {checkpoint.name} ({role}, {gib(nbytes)}) on {ops.name}")
    try:
        yield
    except torch.OutOfMemoryError:
        raise refusal from None

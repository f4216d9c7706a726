"""Runs work over a round's windows: as a recording if they fit a bucket, and otherwise as they come."""

from collections.abc import Callable, Sequence
from typing import Generic

from lanewise.core.errors import stop_if_abandoned
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops, T
from lanewise.core.lanes.batch import Batch, RowMap
from lanewise.core.lanes.window import Window
from lanewise.core.state.limits import WIDE_OUTPUTS, Limits


class GraphRunner(Generic[T]):
    """Records `work` for each bucket of rows, as a CUDA graph or a table of CPU launches, and replays it."""

    def __init__(
        self,
        ops: Ops,
        limits: Limits,
        reach: int,
        work: Callable[[Layout], T],
        images: bool = False,
        wide: Sequence[int] = (),
    ) -> None:
        """The `wide` buckets follow the back end's own, and take only rounds with few outputs."""
        self._ops, self._limits, self._reach, self._work = ops, limits, reach, work
        self._images, self._wide = images, wide
        self.buckets = limits.recorded_of(ops.buckets)
        self._recorded: dict[int, tuple[Batch, T, Callable[[], None]]] = {}

    def warm_up(self) -> None:
        """Compile and record ahead of the first request. Padding alone touches no stream's state."""
        with self._ops.compiling():
            for rows in self._ops.warm_rows:
                stop_if_abandoned()
                if rows <= self._limits.rows:
                    self._work(self._batch(rows, min(rows, self._limits.outputs)).layout)
        for rows in reversed([*self.buckets, *self._wide]):  # widest first, so that the others fit in its memory
            stop_if_abandoned()
            self._record(rows)

    def forget(self) -> None:
        """Drop the recordings, which hold the numbers that their kernels were given."""
        self._recorded.clear()

    def run(
        self, windows: Sequence[Window], last: bool = True, amend: Callable[[Layout], None] | None = None
    ) -> tuple[RowMap, T]:
        """Run the work over these windows. The result may be overwritten by whatever is run next.

        After a round's `last` work, no slot is behind. `amend` may change the layout on the device first.
        """
        rows = self._ops.padded(sum(len(window.tokens) for window in windows))
        outputs = max(sum(window.outputs for window in windows), 1)
        if bucket := rows if rows in self.buckets else self._wide_bucket(rows, outputs):
            batch, result, replay = self._record(bucket)
            row_map = batch.fill(windows)
            if amend:
                amend(batch.layout)
            replay()
        else:
            batch = self._batch(rows, outputs)
            row_map = batch.fill(windows)
            if amend:
                amend(batch.layout)
            result = self._work(batch.layout)
        for window in windows if last else ():
            window.allocation.behind = 0
        return row_map, result

    def _wide_bucket(self, rows: int, outputs: int) -> int | None:
        return next((bucket for bucket in self._wide if bucket >= rows and outputs <= WIDE_OUTPUTS), None)

    def _batch(self, rows: int, outputs: int) -> Batch:
        return Batch(rows, outputs, self._limits, self._reach, self._ops.device, self._images)

    def _record(self, rows: int) -> tuple[Batch, T, Callable[[], None]]:
        if rows not in self._recorded:
            batch = self._batch(rows, WIDE_OUTPUTS if rows in self._wide else rows)
            self._recorded[rows] = batch, *self._ops.record(lambda: self._work(batch.layout))
        return self._recorded[rows]

"""Runs work over a round's windows: as a recording if they fit a bucket, and otherwise as they come."""

from collections.abc import Callable, Sequence
from typing import Generic

from lanewise.core.errors import stop_if_abandoned
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Ops, T
from lanewise.core.lanes.batch import Batch, RowMap
from lanewise.core.lanes.tree_rows import Choice
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import Allocation
from lanewise.core.state.limits import WIDE_OUTPUTS, Limits

Started = Callable[[Sequence[Window]], tuple[RowMap, T]]  # takes the windows of work that is already under way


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
        self._recorded: dict[int, tuple[Batch, Callable[[], T]]] = {}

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

        After a round's `last` work, no window is behind. `amend` may change the layout on the device first.
        """
        rows = self._ops.padded(sum(len(window.tokens) for window in windows))
        batch, launch = self._prepare(rows, max(sum(window.outputs for window in windows), 1))
        row_map = batch.fill(windows)
        if amend:
            amend(batch.layout)
        result = self._launch(batch, launch)
        for window in windows if last else ():
            window.allocation.behind = 0
        return row_map, result

    def lay_out(self, roots: Sequence[Window], choice: Choice) -> Callable[[], Started[T]]:
        """Have the device add drafts to windows of one row, within a bucket. Returns what launches their round."""
        batch, launch = self._record(self._ops.padded(len(roots) + choice.drafts))
        batch.fill_on_device(self._ops, roots, choice)

        def start() -> Started[T]:
            result = self._launch(batch, launch)
            for root in roots:
                root.allocation.behind = 0
            return lambda windows: (batch.row_map(windows), result)

        return start

    def warm_up_lay_out(self) -> None:
        """Compile the kernel that `lay_out` launches."""
        trees = self._ops.empty(1, 3, 1).zero_()
        self._batch(2, 2).fill_on_device(self._ops, [Window(Allocation(0, 0), [0])], Choice(trees, 0))

    def _prepare(self, rows: int, outputs: int) -> tuple[Batch, Callable[[], T]]:
        """A batch to fill, and the call that then runs the work on it."""
        if rows in self.buckets:
            return self._record(rows)
        if outputs <= WIDE_OUTPUTS and (wider := [bucket for bucket in self._wide if bucket >= rows]):
            return self._record(wider[0])
        batch = self._batch(rows, outputs)
        return batch, lambda: self._work(batch.layout)

    def _launch(self, batch: Batch, launch: Callable[[], T]) -> T:
        return launch()

    def _batch(self, rows: int, outputs: int) -> Batch:
        return Batch(rows, outputs, self._limits, self._reach, self._ops.device, self._images)

    def _record(self, rows: int) -> tuple[Batch, Callable[[], T]]:
        if rows not in self._recorded:
            batch = self._batch(rows, WIDE_OUTPUTS if rows in self._wide else rows)
            result, replay = self._ops.record(lambda: self._work(batch.layout))

            def launch() -> T:
                replay()
                return result

            self._recorded[rows] = batch, launch
        return self._recorded[rows]

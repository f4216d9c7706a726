"""Takes the taps of a round loop's streams, by the very path on which a drafter gets them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lanewise.core.drafters.dflash.network import mean_of_copies
from lanewise.core.drafters.training.recipe import Recipe
from lanewise.core.drafters.training.samples import SampleStore
from lanewise.core.lanes.drafts import Drafter, Node, Prices
from lanewise.core.lanes.stream import Stream
from lanewise.core.memory.pool import AcceptedPath


class TapRecorder(Drafter):
    """A drafter that proposes nothing, and makes a sample of each drafting stream.

    A request must not resume from the prefix cache within `reach` tokens of its prompt's end.
    """

    name = "recorder"

    def __init__(self, store: SampleStore, recipe: Recipe) -> None:
        self.taps, self._store, self._reach, self._width = recipe.config.taps, store, recipe.reach, recipe.sizes.width
        self._open: dict[int, tuple[Stream, list[int]]] = {}  # by id, with the store's rows; paused streams stay

    def open(self, stream: Stream) -> None:
        self._open.setdefault(stream.id, (stream, []))

    def absorb(self, paths: Mapping[Stream, AcceptedPath], taps: Mapping[int, Tensor]) -> None:
        wanted: list[int] = []
        counts = []
        for stream, kept in paths.items():
            rows = self._open[stream.id][1]
            missing = stream.allocation.length - self._start(stream) - len(rows)  # a paused stream reads some again
            if missing > 0:
                assert missing <= len(kept.rows)
                wanted += kept.rows[-missing:]
                counts.append((rows, missing))
        if not wanted:
            return
        tapped = torch.cat([taps[layer] for layer in self.taps], 1)[self._store.upload(np.array(wanted, np.int64))]
        written, first = self._store.write(mean_of_copies(tapped, len(self.taps), self._width)), 0
        for rows, count in counts:
            rows += written[first : (first := first + count)]

    def finish(self, stream_id: int) -> None:
        """Make a sample of a stream that has ended or was cancelled."""
        if stream_id in self._open:
            stream, rows = self._open.pop(stream_id)
            start = self._start(stream)
            self._store.add(stream.tokens[start : start + len(rows) + 1], rows, len(stream.prompt) - start)

    def propose(self, depths: Mapping[Stream, int], prices: Prices) -> dict[Stream, list[Node]]:
        return {}

    def _start(self, stream: Stream) -> int:
        return max(len(stream.prompt) - self._reach, 0)

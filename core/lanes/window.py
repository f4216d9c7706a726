"""One stream's rows in a round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lanewise.core.memory.pool import Allocation


class Shape(NamedTuple):
    """A window without its stream and its tokens."""

    certain: int
    draft_parents: tuple[int, ...]
    outputs: int

    @property
    def size(self) -> int:
        return self.certain + len(self.draft_parents)

    def path(self, row: int) -> list[int]:
        """The rows from the window's first down to this one."""
        certain, drafts = self.certain, []
        while row >= certain:
            drafts.append(row)
            row = self.draft_parents[row - certain]
        return [*range(row + 1), *reversed(drafts)]


class Targets(NamedTuple):
    """The prompt tokens that a window scores. Each comes after one of its rows."""

    tokens: Sequence[int] = ()
    row: int = 0  # that the first comes after
    top: int = 0  # how many of the likeliest tokens are wanted with each


_NO_TARGETS = Targets()


@dataclass(frozen=True, eq=False)
class Window:
    """Tokens that are certain to be the stream's next, then drafts that hang from the last of them.

    A prompt chunk is all certain; plain decoding is one certain row. Only a window of at most one certain row branches.
    """

    allocation: Allocation
    tokens: Sequence[int]
    draft_parents: Sequence[int] = ()  # the row that each draft follows; parents come first
    outputs: int = 0  # how many of the last rows need logits
    targets: Targets = _NO_TARGETS
    images: Sequence[tuple[int, Tensor]] = ()  # rows from a tower, each with the first of its own that they replace
    offsets: NDArray[np.int32] | None = None  # [n, 3], as a layout's, by position; the last holds for all beyond

    @property
    def certain(self) -> int:
        return len(self.tokens) - len(self.draft_parents)

    @property
    def shape(self) -> Shape:
        return Shape(self.certain, tuple(self.draft_parents), self.outputs)

    def path(self, row: int) -> list[int]:
        return self.shape.path(row)

    def verify(self, draws: Sequence[int]) -> Iterator[int]:
        """The last certain row, then each draft that equals its parent's draw. `draws` covers just these outputs.

        A row's draw is read only after the row has been yielded, so the caller may still change it.
        """
        root = last = self.certain - 1
        yield root
        for row, parent in enumerate(self.draft_parents, self.certain):
            if parent == last and self.tokens[row] == draws[parent - root]:
                yield (last := row)

"""One stream's rows in a round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lanewise.core.state.store import Seat


@dataclass(frozen=True, eq=False)
class Window:
    """Tokens that are certain to be the stream's next, then drafts that hang from the last of them.

    A prompt chunk is all certain; plain decoding is one certain row. Only a window of at most one certain row branches.
    """

    seat: Seat
    tokens: Sequence[int]
    draft_parents: Sequence[int] = ()  # the row that each draft follows; parents come first
    outputs: int = 0  # how many of the last rows need logits

    @property
    def certain(self) -> int:
        return len(self.tokens) - len(self.draft_parents)

    def parent(self, row: int) -> int:
        return row - 1 if row < self.certain else self.draft_parents[row - self.certain]

    def path(self, row: int) -> list[int]:
        """The rows from the window's first down to this one."""
        drafts = []
        while row >= self.certain:
            drafts.append(row)
            row = self.parent(row)
        return [*range(row + 1), *reversed(drafts)]

    def verify(self, draws: Sequence[int]) -> Iterator[int]:
        """The last certain row, then each draft that equals its parent's draw. `draws` covers just these outputs.

        A row's draw is read only after the row has been yielded, so the caller may still change it.
        """
        root = last = self.certain - 1
        yield root
        for row, parent in enumerate(self.draft_parents, self.certain):
            if parent == last and self.tokens[row] == draws[parent - root]:
                yield (last := row)

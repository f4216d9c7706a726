"""What the round loop asks of a drafter, and the trees that drafts form."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lanewise.core.lanes.stream import Stream
from lanewise.core.state.store import Kept


@dataclass(eq=False)
class Node:
    """A drafted token, with the chance that the reply takes the whole path to it: never more than its parent's."""

    token: int
    chance: float
    children: list["Node"] = field(default_factory=list)


def chain(tokens: Sequence[int], rate: float) -> list[Node]:
    """A forest of one path, on which each token is right at this rate if those before it were."""
    forest: list[Node] = []
    for depth in range(len(tokens), 0, -1):
        forest = [Node(tokens[depth - 1], rate**depth, forest)]
    return forest


def merge(nodes: Iterable[Node], depth: int) -> list[Node]:
    """One forest of at most this depth, in which equal siblings are one node and the likeliest comes first."""
    if depth < 1:
        return []
    alike: dict[int, list[Node]] = {}
    for node in nodes:
        alike.setdefault(node.token, []).append(node)
    merged = [
        Node(token, max(node.chance for node in same), merge((c for node in same for c in node.children), depth - 1))
        for token, same in alike.items()
    ]
    return sorted(merged, key=lambda node: -node.chance)


def walk(forest: Iterable[Node], parent: Node | None = None) -> Iterator[tuple[Node, Node | None]]:
    """Each node with its parent, depth first, which makes runs as long as they can be."""
    for node in forest:
        yield node, parent
        yield from walk(node.children, node)


class Drafter(ABC):
    """Guesses how replies go on. A wrong guess costs time and nothing else."""

    name: str
    taps: tuple[int, ...] = ()  # the target's layers whose residuals it reads

    @abstractmethod
    def open(self, stream: Stream) -> None: ...

    @abstractmethod
    def close(self, stream: Stream) -> None: ...

    @abstractmethod
    def absorb(self, paths: Mapping[Stream, Kept], taps: Sequence[Tensor]) -> None:
        """Learn what the last round kept. The rows of each path index the taps."""

    @abstractmethod
    def propose(self, depths: Mapping[Stream, int]) -> Mapping[Stream, list[Node]]:
        """For any of these streams, what may follow its pending token, to at most the given depth."""
